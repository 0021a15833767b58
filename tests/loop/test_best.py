"""What validation sees, and which state is the best."""

import shutil
from functools import partial

import pytest
import torch

import stepfn as sf
from stepfn import loop, optim
from support import assert_same, dot, library, t, weight

STEP = sf.make_step(dot, optim.sgd(1.0))
fit = partial(sf.fit, progress=False)


def train(validation, step=STEP, **options):
    return fit(step, step.init(weight()), [t(1)] * 10, validation=validation, **options)


def distance(target, every=None, **options):
    """It is least after `target` updates."""
    scores = lambda state: {"loss": abs(state.params["w"].item() + target)}  # noqa: E731
    return loop.Validation(scores, every, **options)


def test_only_a_loss_needs_no_direction():
    for name in ("accuracy", "f1", "lossless", "glossary_hits"):
        with pytest.raises(sf.ArgumentError, match="maximize=True"):
            loop.Validation([t(1)], monitor=name)
    for name in ("val_loss", "critic/loss", "loss/nll", "CTCLoss"):
        validation = loop.Validation(lambda s, n=name: {n: s.params["w"]}, 1, monitor=name)
        assert train(validation, max_updates=3)[1].best["updates"] == 3


@pytest.mark.parametrize(("target", "limits"), [(99, [8, 25]), (24, [25, 40]), (11, [25, 25, 30])])
@pytest.mark.parametrize("background", [False, True])
def test_the_three_bests_are_one_state(target, limits, background, tmp_path):
    options = {"checkpoint_dir": tmp_path, "keep": 1, "background": background}
    for done, limit in enumerate(limits, start=1):
        state, history = train(distance(target, restore_best=True), max_updates=limit, **options)
        validated = [*range(10, limit, 10), *limits[:done]]
        best = min(validated, key=lambda updates: abs(updates - target))
        assert (history.best["updates"], state.params["w"]) == (best, -best)
        assert_same(loop.Checkpoints(tmp_path).best(state), state)


def test_the_validation_at_a_runs_end_does_not_move_a_longer_runs_plateau(tmp_path):
    validation = distance(7, every=4, lr_patience=1, lr_factor=0.5, min_delta=0.1)
    train(validation, max_updates=7, checkpoint_dir=tmp_path)
    resumed, history = train(validation, max_updates=14, checkpoint_dir=tmp_path)
    assert (resumed.params["w"], history.best["updates"]) == (-12 - 2 * 0.5, 7)


def test_a_best_is_saved_though_its_hook_raises(tmp_path):
    with pytest.raises(ZeroDivisionError) as caught:
        hook = loop.every("validation", lambda *_: 1 / 0)
        train(distance(3, 3), max_updates=9, hooks=hook, checkpoint_dir=tmp_path)
    assert loop.Checkpoints(tmp_path).best(caught.value.state).params["w"] == -3


def test_a_best_that_is_gone_is_not_replaced_in_silence(tmp_path):
    train(distance(2, 2), max_updates=6, checkpoint_dir=tmp_path)
    shutil.rmtree(tmp_path / "step-00000002")
    with pytest.raises(sf.CheckpointError, match=r"from update 2.*restore_best=False"):
        train(distance(2, 2, patience=9), max_updates=10, checkpoint_dir=tmp_path)
    state, history = train(distance(2, 2), max_updates=10, checkpoint_dir=tmp_path)
    assert history.best["updates"] == loop.Checkpoints(tmp_path).best(state).counters.updates == 8


def test_another_direction_starts_the_comparison_again(tmp_path):
    train(distance(0, 1, patience=2), max_updates=9, checkpoint_dir=tmp_path)
    state, _ = train(
        distance(0, 1, patience=2, maximize=True), max_updates=9, checkpoint_dir=tmp_path
    )
    assert state.params["w"] == -9


def halve(inner, state, batch):
    return inner(state, batch / 2)


def halve_in_training(inner, state, batch):
    return inner(state, batch / 2 if state.training else batch)


def from_a_dict(inner, state, batch):
    return inner(state, batch["x"])


@pytest.mark.parametrize("around", [lambda x: sf.ema(x, 0.5), lambda x: sf.sequence(a=x)])
def test_a_wrap_that_changes_the_batch_is_not_left_out(around):
    with pytest.raises(sf.CompositionError, match="validation would leave that out") as caught:
        train([t(4)], around(sf.wrap(STEP, halve)), max_updates=2)
    assert caught.value.history.updates == 0


def test_wraps_that_validation_can_do_without_or_is_given():
    own = loop.Validation([t(4)], step=sf.wrap(sf.eval_step(STEP.grads), halve))
    assert train(own, sf.wrap(STEP, halve), max_updates=2)[1].best["loss"] == -2
    assert train([t(4)], sf.wrap(STEP, halve_in_training), max_updates=2)[1].best["loss"] == -4
    step, options = sf.wrap(STEP, from_a_dict), {"validation": [t(4)], "max_updates": 2}
    assert fit(step, step.init(weight()), [{"x": t(1)}], **options)[1].best["loss"] == -8


def test_a_schedule_free_optimizer_is_judged_by_its_averaged_weights():
    def loss_fn(w, x):
        return (w - x).square().mean()

    cls, x = library("schedulefree").AdamWScheduleFree, t(1, 1)
    optimizer = cls([w := torch.zeros(1, requires_grad=True)], lr=0.05)
    optimizer.train()
    for _ in range(9):
        optimizer.zero_grad(), loss_fn(w, x).backward(), optimizer.step()
    trained = w.item()
    optimizer.eval()
    step = sf.make_step(loss_fn, optim.from_torch(cls, lr=0.05))
    for data in (
        [x],
        lambda state: {"loss": loss_fn(state.params, x)},
        lambda state: {"loss": loss_fn(sf.averaged(state).params, x)},
    ):
        validation = loop.Validation(data, 3)
        state, history = fit(step, step.init(t(0)), [x], max_updates=9, validation=validation)
        assert history.best["loss"] == pytest.approx(loss_fn(w, x).item())
        assert state.params.item() == pytest.approx(trained)


def test_only_the_last_and_the_best_result_keep_their_predictions():
    def scores(state):
        loss = abs(state.params["w"] + 3)
        return {"loss": loss, "rows": torch.zeros(600, 2), "by_class": t(1, 2)}

    _, history = train(loop.Validation(scores, 1), max_updates=6)
    assert [x["updates"] for x in history.validations if "rows" in x] == [3, 6]
    assert [x["by_class"] for x in history.validations] == [[1, 2]] * 6
