"""`add_noise` on an empty batch, which Poisson sampling gives."""

import pytest
import torch

import stepfn as sf
from stepfn import optim
from support import assert_near, assert_same, dot, on, t, weight


def private(grads):
    return sf.skip_nonfinite(sf.optimize(grads, optim.sgd(0.5)))


NOISY = sf.add_noise(sf.all_reduce(sf.accumulate(sf.clip_per_example(sf.grad(dot), 1.0), 2)), 3.0)


@on("eager", "blind", "aot_eager")
@pytest.mark.parametrize("empty", [None, t()], ids=["None", "no rows"])
def test_an_empty_batch_updates_as_one_example_without_a_gradient(backend, empty):
    step = sf.compile(sf.report_norms(private(NOISY)), backend)
    state = step.init({**weight(), "other": torch.zeros(10_000)})
    new, metrics = step(state, empty)
    assert new.params["other"].std().item() == pytest.approx(0.5 * 3, rel=0.03)
    assert_near(new, step(state, t(0))[0])
    assert metrics["applied"] and metrics["weight"] == metrics["loss"] == 0
    for name in ("grad_norm", "grad_norm/other"):
        assert metrics[name].item() == pytest.approx(3 * 100, rel=0.03)


@pytest.mark.parametrize(
    ("grads", "batch"),
    [
        (sf.add_noise(sf.drop_nonfinite(sf.grad(dot)), 1.0), t(torch.nan)),
        (sf.wrap(NOISY, lambda inner, state, x: inner(state, x).replace(weight=0)), t(1)),
    ],
)
def test_data_that_was_thrown_out_is_still_a_skip(grads, batch):
    state = private(grads).init(weight())
    new, metrics = private(grads)(state, batch)
    assert metrics["skipped"]
    assert_same(new.params, state.params)


def test_fit_and_vmap_count_the_update():
    step = private(NOISY)
    state, history = sf.fit(
        step, step.init(weight()), [t(), t(1), t()], max_epochs=1, progress=False
    )
    assert state.counters.updates == 3 and not history.skips
    stacked, _ = sf.vmap(step)(sf.stack([state] * 2), t())
    assert stacked.counters.updates.tolist() == [4, 4]
