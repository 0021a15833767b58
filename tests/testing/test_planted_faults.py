"""The checks can fail: each planted fault is caught under its law's name, and sound steps pass."""

import itertools
import random
from contextlib import nullcontext
from types import SimpleNamespace
from unittest import mock

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from hypothesis import find, given, settings
from hypothesis import strategies as st
from torch import nn
from torch.utils._pytree import tree_map

import stepfn as sf
import test_terms
from stepfn import optim, testing
from stepfn.compiler import compile as compiling
from stepfn.testing import _autocast
from support import EXHAUSTIVE, mse, on, t
from zoo import ZOO, mlp, pairs


def tokens():
    labels = torch.randint(3, (5, 4)).masked_fill(
        torch.arange(4) >= t(4, 1, 3, 2, 4)[:, None], -100
    )
    return {"x": torch.randn(5, 4, 2), "y": labels}


def summed(model, batch, **metrics):
    total = F.cross_entropy(model(batch["x"]).mT, batch["y"], reduction="sum")
    return sf.Loss(total, (batch["y"] != -100).sum(), metrics)


def sound(loss_fn=summed, inner=None, optimizer=None):
    grads = sf.grad(loss_fn) if inner is None else sf.wrap(sf.grad(loss_fn), inner)
    grads = sf.all_reduce(sf.accumulate(grads, 2))
    return sf.skip_nonfinite(sf.optimize(grads, optimizer or optim.adam(0.1)))


def after(change, init=None):
    """A sound step, and then `change(old state, new state, metrics)`."""

    def fn(inner, state, batch):
        new, metrics = inner(state, batch)
        return change(state, new, metrics), metrics

    return sf.wrap(sound(), fn, init)


def with_params(state, fn, *others):
    return state.replace(params=tree_map(fn, state.params, *others))


def mean_of_means(inner, state, batch):
    parts = [
        inner(state, {k: v[rows] for k, v in batch.items()}) for rows in (slice(1), slice(1, None))
    ]
    weight = parts[0].weight + parts[1].weight
    sums = tree_map(lambda a, b: (a + b) / 2 * weight, parts[0].mean(), parts[1].mean())
    return parts[0].replace(sums=sums, total=parts[0].total + parts[1].total, weight=weight)


def clip_each(inner, state, batch):
    grads = inner(state, batch)
    return grads.replace(sums=tree_map(lambda g: g.clamp(-0.01, 0.01), grads.sums))


def divide_by_nothing(inner, state, batch):
    grads = inner(state, batch)
    return grads.replace(
        sums=tree_map(lambda g: g / grads.weight * grads.weight, grads.sums),
        weight=grads.weight + (grads.weight == 0),
    )


def mutate_batch(inner, state, batch):
    batch["x"] *= 2
    return inner(state, batch)


def jitter(inner, state, batch):
    return inner(state, {**batch, "x": batch["x"] + torch.randn_like(batch["x"])})


def reseeded(model, batch):
    torch.manual_seed(0)
    return summed(model, {**batch, "x": F.dropout(batch["x"])})


def reseeded_numpy(model, batch):
    np.random.seed(0)
    return summed(
        model, {**batch, "x": batch["x"] + t(*np.random.rand(len(batch["x"])))[:, None, None]}
    )


def average_always(old, new, metrics):
    return new.with_extra("mean", old.extras["mean"].lerp(new.params["weight"], 0.1))


def counting(calls):
    return lambda count: 0.1 / (1 + next(calls))


def anomaly_left_on(inner, state, batch):
    torch.set_anomaly_enabled(True, check_nan=True)
    return inner(state, batch)


def rate_by_steps(inner, state, batch):
    return inner(state.with_lr_scale(1 / (1 + state.counters.steps)), batch)


def zero_times_nan(old, new, metrics):
    return new.with_extra("mean", old.extras["mean"] + metrics["applied"] * metrics["grad_norm"])


class Counting(nn.Linear):
    calls = 0

    def forward(self, x):
        self.calls += 1
        return super().forward(x) * self.calls


FAULTS = {
    "a mean over tokens": (
        "split_invariant",
        "return Loss",
        lambda: sound(lambda m, b: (loss := summed(m, b)).total / loss.weight),
    ),
    "a mean as the total": (
        "split_invariant",
        "must be a sum",
        lambda: sound(lambda m, b: sf.Loss(F.cross_entropy(m(b["x"]).mT, b["y"]), 4 * len(b["x"]))),
    ),
    "a weight of one": (
        "split_invariant",
        "not a sum over",
        lambda: sound(lambda m, b: sf.Loss(summed(m, b).total, 1)),
    ),
    "mean of means": (
        "split_invariant",
        "mean of means",
        lambda: sf.wrap(sf.grad(summed), mean_of_means),
    ),
    "clipping each microbatch": (
        "split_invariant",
        "Move it outside",
        lambda: sound(inner=clip_each),
    ),
    "0 / 0 when empty": (
        "split_invariant",
        "weight of zero",
        lambda: sound(inner=divide_by_nothing),
    ),
    "a count as a mean": (
        "split_invariant",
        "Use Sum",
        lambda: sound(lambda m, b: summed(m, b, rows=len(b["x"]))),
    ),
    "a mutated batch": ("pure", r"batch\['x'\]", lambda: sf.wrap(sound(), mutate_batch)),
    "a mutated state": (
        "pure",
        r"state\.params\['",
        lambda: after(lambda old, new, _: with_params(old, lambda p: p.mul_(0.5)) and new),
    ),
    "a global draw": ("pure", "torch's global generator", lambda: sf.wrap(sound(), jitter)),
    "a draw from random": (
        "pure",
        "`random`",
        lambda: sound(optimizer=optim.sgd(lambda _: random.random())),
    ),
    "a counter in Python": (
        "pure",
        "same inputs again",
        lambda: sound(optimizer=optim.sgd(counting(itertools.count()))),
    ),
    "anomaly mode left on": (
        "pure",
        "is_anomaly_enabled",
        lambda: sf.wrap(sound(), anomaly_left_on),
    ),
    "dtype drift": (
        "stable",
        "float64",
        lambda: after(lambda _, new, m: with_params(new, torch.Tensor.double)),
    ),
    "a slot that appears": (
        "stable",
        r"extras\['late'\] is new",
        lambda: after(lambda _, new, m: new.with_extra("late", m["loss"])),
    ),
    "a schedule that moves on a skip": (
        "skip",
        "A schedule advances|lr_scale",
        lambda: sf.wrap(sound(), rate_by_steps, lambda s: s.with_lr_scale(1)),
    ),
    "pruning on a skip": (
        "skip",
        r"state\.params",
        lambda: after(lambda _, new, m: with_params(new, lambda p: F.softshrink(p, 0.01))),
    ),
    "0 * NaN": (
        "skip",
        "stops being finite",
        lambda: after(zero_times_nan, lambda s: s.with_extra("mean", t(0)[0])),
    ),
    "a fixed seed": ("randomness", "the same for every seed", lambda: sound(reseeded)),
    "a fixed seed for NumPy": ("randomness", "NumPy's", lambda: sound(reseeded_numpy)),
    "an average that moves on a skip": (
        "skip",
        r"extras\['mean'\]",
        lambda: after(average_always, lambda s: s.with_extra("mean", torch.zeros(3, 2))),
    ),
}


@pytest.mark.parametrize("name", FAULTS)
@pytest.mark.slow
def test_a_planted_fault_is_caught(name):
    law, message, build = FAULTS[name]
    batches = testing.batches_like(tokens(), min_size=2) if "mean over" in name else [tokens()]
    with pytest.raises(AssertionError, match=message) as caught:
        testing.check_step(build(), nn.Linear(2, 3), batches)
    assert caught.value.law == law and f"({law})" in str(caught.value)
    assert not torch.is_anomaly_enabled()


def every_fifth(act, clock, init=None):
    """A sound step, after which `act(new state, batch, metrics)` now and then gives the state."""
    calls = itertools.count(1)

    def fn(inner, state, batch):
        new, metrics = inner(state, batch)
        counts = {"before": state.counters.updates, "after": new.counters.updates}
        count = next(calls) if clock == "Python" else counts[clock]
        return (act(new, batch, metrics) if count and count % 5 == 0 else new), metrics

    return sf.wrap(sound(), fn, init)


def write_in_place(new, batch, metrics):
    batch["x"].mul_(2)
    return new


def shake(new, batch, metrics):
    return with_params(new, lambda p: p + 0.01 * metrics["applied"] * torch.randn_like(p))


def hidden_lookahead():
    slow = {}

    def act(new, batch, metrics):
        slow.update({name: (p + slow.get(name, 0)) / 2 for name, p in new.params.items()})
        return new.replace(params=dict(slow))

    return act


RARE_FAULTS = {
    "a write in place": ("pure", r"batch\['x'\]", lambda: write_in_place),
    "a global draw": ("pure", "torch's global generator", lambda: shake),
    "a global draw that counts": ("randomness", "other global generators", lambda: shake),
    "dtype drift": (
        "stable",
        "float64",
        lambda: lambda new, *_: with_params(new, torch.Tensor.double),
    ),
    "decay on a skip": (
        "skip",
        r"state\.params",
        lambda: lambda new, *_: with_params(new, lambda p: 0.9 * p),
    ),
    "slow weights in a closure": ("resumable", "after save and load", hidden_lookahead),
}


@pytest.mark.parametrize("clock", ["before", "after", "Python"])
@pytest.mark.parametrize("name", RARE_FAULTS)
@pytest.mark.slow
def test_a_fault_on_every_fifth_update_is_caught(name, clock):
    law, message, build = RARE_FAULTS[name]
    model, batch = nn.Linear(2, 3), tokens()
    batches = [{**batch, "y": torch.full_like(batch["y"], -100)}, batch]  # The first is skipped.
    with pytest.raises(testing.LawError, match=message):
        getattr(testing, f"check_{law}")(every_fifth(build(), clock), model, batches)
    with pytest.raises(testing.LawError) as caught:
        testing.check_step(every_fifth(build(), clock), model, batches)
    assert caught.value.law in (law, "pure")


def test_a_hidden_copy_that_is_renewed_on_every_fifth_update():
    anchor = {}

    def pull(inner, state, batch):
        new, metrics = inner(state, batch)
        if new.counters.updates % 5 == 0:
            anchor.update(new.params)
        elif new.counters.updates > 5 and metrics["applied"]:
            new = with_params(new, lambda p, old: p.lerp(old, 0.1), anchor)
        return new, metrics

    with pytest.raises(testing.LawError, match="after save and load"):
        testing.check_resumable(sf.wrap(sound(), pull), nn.Linear(2, 3), [tokens()])


def test_a_sound_wrap_on_every_fifth_update_passes():
    def lookahead(new, batch, metrics):
        if not metrics["applied"]:
            return new
        new = with_params(new, lambda p, slow: (p + slow) / 2, new.extras["slow"])
        return new.with_extra("slow", tree_map(torch.clone, new.params))

    step = every_fifth(
        lookahead, "after", lambda s: s.with_extra("slow", tree_map(torch.clone, s.params))
    )
    assert list(testing.check_step(step, nn.Linear(2, 3), [tokens()])) == ["backends_agree"]


def test_a_failure_shrinks_and_names_the_leaf_and_the_size():
    step = FAULTS["a mean over tokens"][2]()
    with pytest.raises(testing.LawError, match=r"params\['weight'\] differs by 0\.\d+") as caught:
        testing.check_split_invariant(step, nn.Linear(2, 3), testing.batches_like(tokens()))
    assert len(caught.value.batch["x"]) == 2


def test_hidden_state_breaks_the_other_laws_too():
    step = FAULTS["a counter in Python"][2]()
    for check in (testing.check_resumable, testing.check_randomness):
        with pytest.raises(testing.LawError, match="differs by"):
            check(step, nn.Linear(2, 3), [tokens()])
    with pytest.raises(sf.ModelError, match=r"'calls'.*buffer"):
        testing.check_step(sound(), Counting(2, 3), [tokens()])


@on("aot_eager")
def test_a_loss_that_differs_or_recompiles_when_compiled(backend):
    calls = SimpleNamespace(count=0)

    def different(model, batch):
        return summed(model, {**batch, "x": batch["x"] * (1 + torch.compiler.is_compiling())})

    def relabel(inner, state, batch):
        calls.count += 1
        return inner(state, {**batch, "name": "a" * calls.count})

    for step, message in [
        (sound(different), "against 'eager'"),
        (
            sf.wrap(sound(lambda m, b: summed(m, b, n=len(b["name"]))), relabel),
            "compiled again.*name",
        ),
    ]:
        with pytest.raises(testing.LawError, match=message):
            testing.check_backends_agree(step, nn.Linear(2, 3), [tokens()], backend=backend)


@pytest.mark.ranks
def test_replicas_that_drift_on_real_ranks():
    def by_own_batch(inner, state, batch):
        new, metrics = inner(state, batch)
        shift = torch.where(metrics["applied"], batch["x"].mean(), 0)
        return with_params(new, lambda p: p + shift), metrics

    grads = sf.shard(sf.grad(lambda model, x: model(x).square().mean()), "params")
    step = sf.optimize(grads, optim.groups({"bias": optim.sgd(0.1)}, optim.adam(lambda n: 0.1)))
    testing.check_step(sf.skip_nonfinite(step), nn.Linear(2, 3), [torch.randn(4, 2)], ranks=2)
    if EXHAUSTIVE:
        testing.check_step(sound(), nn.Linear(2, 3), [tokens()], ranks=2)
    with pytest.raises(testing.LawError, match="states differ after a step"):
        testing.check_step(sf.wrap(sound(), by_own_batch), nn.Linear(2, 3), [tokens()], ranks=2)


# These take targets from other examples, branch on the whole batch, or clip in the backward pass.
COUPLED = ("graph_break", "custom_function", "hook_on_an_activation")
MOVING = ("reassigned_buffer", "buffer_written_in_backward")


@pytest.mark.parametrize("name", ZOO)
@pytest.mark.slow
def test_no_model_of_the_zoo_fails(name):
    model, loss_fn, make_batch = ZOO[name]()
    step = sf.make_step(loss_fn, optim.adamw(0.01), clip=1.0)
    coupled = name in COUPLED
    moving = pytest.warns(sf.StepfnWarning, match="split_invariant: buffers change")
    with moving if name in MOVING else nullcontext():
        testing.check_step(
            step, model, [batch := make_batch()], exempt=["split_invariant"] * coupled
        )
    if coupled:
        with pytest.raises(testing.LawError):
            testing.check_split_invariant(step, model, [batch])


@pytest.mark.slow
def test_sound_steps_of_other_kinds_pass():
    def sharpness_aware(inner, state, batch):
        slope = inner(state, batch).mean()
        return inner(with_params(state, lambda p, g: p + 0.05 * g.sign(), slope), batch)

    def remember(model, batch, context):
        return sf.Loss(mse(model, batch) * (1 + context.carry), 1, carry=batch[0].mean().cos())

    def count_calls(inner, state, batch):
        return inner(state.with_extra("calls", state.extras["calls"] + 1), batch)

    batches, options = testing.batches_like(pairs()), {"max_examples": 3}
    half = sf.make_step(mse, optim.adam(), precision="fp16", microbatches=2)
    testing.check_step(
        sf.compile(half, donate=True), mlp(nn.BatchNorm1d(5), nn.Dropout()), batches, **options
    )
    testing.check_step(sf.wrap(sf.grad(mse), sharpness_aware), mlp(), batches, **options)
    with pytest.warns(sf.StepfnWarning, match="split_invariant: the state has a carry"):
        testing.check_step(
            sf.accumulate(sf.grad(remember), 2), mlp(), batches, carry=t(0)[0], **options
        )
    counted = sf.wrap(half, count_calls, lambda state: state.with_extra("calls", t(0)))
    unpacking = sf.wrap(half, lambda inner, state, batch: inner(state, batch["pair"]))
    testing.check_step(unpacking, mlp(), [{"pair": pairs()}])
    testing.check_step(counted, mlp(), [pairs()])
    testing.check_step(test_terms.build(microbatches=2), test_terms.MODEL, [test_terms.sentences()])


@pytest.mark.parametrize("chance", [0.02, 0.05, 0.1, 0.2])
def test_a_rare_random_branch_is_no_fault(chance):
    def sometimes(model, batch):
        return summed(model, {**batch, "x": batch["x"] * (1 + (torch.rand(()) < chance))})

    left_out = testing.check_step(sound(sometimes), nn.Linear(2, 3), [tokens()])
    assert list(left_out) == ["backends_agree"]


def test_a_batch_that_is_dropped_for_the_first_loss_scale_is_tried():
    grads = sf.precision(sf.grad(lambda m, b: 100 * mse(m, b)), "fp16")
    step = sf.skip_nonfinite(sf.optimize(sf.accumulate(sf.drop_nonfinite(grads)), optim.sgd(1e-4)))
    model, batch = mlp(), pairs()
    assert step(step.init(model), batch)[1]["dropped"]
    assert list(testing.check_step(step, model, [batch])) == ["backends_agree"]


def test_the_tolerance_follows_the_narrowest_dtype_in_the_loss():
    def narrow(model, batch):
        return F.mse_loss(model(batch[0].double()).bfloat16().mean(1).double(), batch[1][:, 0])

    batch = tuple(x.double() for x in pairs())
    assert "split_invariant" not in testing.check_step(sound(narrow), mlp().double(), [batch])


def test_what_could_not_be_tried_is_told():
    def noisy(model, batch):
        return summed(model, {**batch, "x": batch["x"] * random.random()})

    def squeezing(model, batch):
        mean = F.cross_entropy(model(batch["x"][:, 0]).squeeze(), batch["y"][:, 0])
        return sf.Loss.from_mean(mean, len(batch["x"]))

    model, batches = nn.Linear(2, 3), [tokens()]
    assert list(testing.check_step(sound(), model, batches)) == ["backends_agree"]
    for check in (testing.check_step, testing.check_split_invariant):
        with pytest.warns(sf.StepfnWarning, match=r"exempt=\['split_invariant'\]") as caught:
            reason = check(sound(noisy), model, batches * 2)["split_invariant"]
        (warning,) = caught
        assert "random" in reason and f"split_invariant: {reason}" in str(warning.message)
        assert warning.filename == __file__
    testing.check_step(sound(noisy), model, batches, exempt=["split_invariant"])
    assert list(testing.check_backends_agree(sound(), model, batches)) == ["backends_agree"]
    with pytest.warns(sf.StepfnWarning, match="raises on a part") as caught:
        testing.check_split_invariant(sound(squeezing), model, batches * 2)
    assert len(caught) == 1
    with pytest.raises(sf.ArgumentError, match=r"No batch gives a finite.*forward pass"):
        testing.check_step(sound(lambda m, b: (-summed(m, b).total).log()), model, batches)


@on("aot_eager")
def test_one_warning_names_every_law_that_is_left_out(backend):
    step = sound(lambda m, b: summed(m, {**b, "x": b["x"][torch.randperm(len(b["x"]))]}))
    named = r"split_invariant: .*randperm.*\n.*backends_agree: .*\n.*'split_invariant', 'backends_"
    with pytest.warns(sf.StepfnWarning, match=named) as caught:
        testing.check_step(step, nn.Linear(2, 3), [tokens()], backend=backend)
    assert [x.category for x in caught].count(sf.StepfnWarning) == 1


def test_a_coupled_loss_is_declared():
    step = sf.make_step(
        lambda m, b: F.cross_entropy(m(b[0]) @ b[1].T, torch.arange(len(b[0]))), optim.sgd()
    )
    with pytest.raises(testing.LawError, match=r"exempt=\['split_invariant'\]"):
        testing.check_step(step, mlp(), [pairs()])
    testing.check_step(step, mlp(), [pairs()], exempt=["split_invariant"])


def test_bad_calls():
    with pytest.raises(sf.ArgumentError, match="batches_like"):
        testing.check_step(sound(), nn.Linear(2, 3), tokens())
    with pytest.raises(sf.ArgumentError, match="'purity'"):
        testing.check_step(sound(), nn.Linear(2, 3), [tokens()], exempt=["purity"])
    with pytest.raises(RuntimeError, match="cannot be multiplied"):
        testing.check_step(sound(), nn.Linear(7, 3), testing.batches_like(tokens()))


def optimizer(update, init=lambda params: tree_map(torch.zeros_like, params)):
    return SimpleNamespace(init=init, update=update)


@pytest.mark.parametrize(
    ("law", "faulty"),
    [
        ("pure", optimizer(lambda g, s, p, n: (tree_map(torch.Tensor.neg_, g), s))),
        ("pure", optimizer(lambda g, s, p, n: (tree_map(lambda x: x * torch.rand(()), g), s))),
        ("stable", optimizer(lambda g, s, p, n: (g, tree_map(torch.Tensor.double, s)))),
        ("stable", optimizer(lambda g, s, p, n: (tree_map(lambda x: x / x.norm(), g), s))),
    ],
)
def test_a_faulty_optimizer(law, faulty):
    with pytest.raises(testing.LawError) as caught:
        testing.check_optimizer(faulty)
    assert caught.value.law == law


def test_a_faulty_backend():
    class Stale(sf.Backend):
        def call(self, step, state, batch):
            return step(state.replace(rng=state.rng * 0), batch)

    real = compiling._load
    plugged = mock.patch.multiple(
        compiling,
        _installed=lambda: {"stale", "eager"},
        _load=lambda n: Stale if n == "stale" else real(n),
    )
    with plugged, pytest.raises(testing.LawError, match="numbers are the same for every seed"):
        testing.check_backend("stale")


@settings(max_examples=40)
@given(st.data())
def test_drawn_batches_are_like_the_example(data):
    example = {
        **tokens(),
        "text": list("abcde"),
        "mask": sf.Shared(torch.ones(4, 4)),
        "scale": t(2)[0],
    }
    batch = data.draw(testing.batches_like(example, min_size=2, max_size=7))
    assert 2 <= len(batch["x"]) == len(batch["y"]) == len(batch["text"]) <= 7
    assert example["x"].min() <= batch["x"].min() and batch["x"].max() <= example["x"].max()
    assert (
        set(batch["y"].flatten().tolist()) <= {-100, 0, 1, 2} and batch["mask"] is example["mask"]
    )

    parts = [part for part in data.draw(testing.splits(batch)).parts if part is not None]
    assert torch.cat([part["x"] for part in parts]).equal(batch["x"])
    spoilt = data.draw(testing.poisoned(batch))
    assert sum(int((~spoilt[key].isfinite()).sum()) for key in ("x", "scale")) == 1
    assert batch["x"].isfinite().all()


def test_strategies_reach_new_values_and_empty_rows():
    example = tokens()
    assert find(testing.batches_like(example), lambda b: not torch.isin(b["x"], example["x"]).all())
    assert find(testing.masks(2, 3), lambda mask: mask[0].all()).tolist() == [
        [True] * 3,
        [False] * 3,
    ]


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_autocast_conforms(device, dtype):
    testing.check_autocast(device, dtype)


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_the_operators_for_cuda_take_their_arguments():
    for name in itertools.chain(*_autocast.CUDA_POLICIES.values()):
        results = [call(*_autocast.ARGUMENTS[name]()) for call in _autocast.forms(name).values()]
        assert results, name


def test_autocast_faults_are_listed():
    def pair(x):
        return x @ x, [x.exp()]  # The second is not cast.

    def nan(x):
        return (x @ x) * torch.nan

    x = (torch.rand(2, 2),)
    with pytest.raises(AssertionError) as caught:
        testing.check_autocast(operators={"lower": ["exp", (pair, x), (nan, x)], "fp32": ["mm"]})
    assert [line.split()[0] for line in str(caught.value).splitlines()[1:]] == ["exp", "pair", "mm"]
    assert "result[1][0]" in str(caught.value)
