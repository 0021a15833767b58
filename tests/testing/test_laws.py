"""The laws, over generated models, batches, splits and stacks.

They are those of `stepfn.testing`. Where plain PyTorch can say what the result is, it is asked too.
"""

import copy
import tempfile

import pytest
import torch
import torch.nn.functional as F
from hypothesis import Phase, assume, given, settings
from hypothesis import strategies as st

import stepfn as sf
from stepfn import optim, testing
from strategies import (
    GRAD_LAYERS,
    OPTIMIZERS,
    STEP_LAYERS,
    Net,
    Stack,
    batches,
    loss_fn,
    models,
    poisoned,
    splits,
    stacks,
)
from support import (
    EXHAUSTIVE,
    assert_holds,
    assert_near,
    assert_same,
    graphs_compiled,
    if_exhaustive,
    on,
    plain_loop,
    run,
    running_on,
    values,
)

EXAMPLES = {"eager": 12, "blind": 6, "aot_eager": 2, "staged": 1, "recorded": 2, "inductor": 2}
if EXHAUSTIVE:
    EXAMPLES.update(eager=25, blind=12)


def law(*compiled, **strategies):
    """Run a test uncompiled, and with fewer examples in stages and on these compiling backends."""
    names = dict.fromkeys(["eager", "blind", "staged", *compiled, *if_exhaustive(*EXAMPLES)])

    def decorate(test):
        @pytest.mark.parametrize("name", names)
        def on_backend(name):
            shrink = [Phase.shrink] if name in ("eager", "blind") else []

            @settings(max_examples=EXAMPLES[name], phases=[Phase.generate, *shrink])
            @given(data=st.data())
            def example(data):
                drawn = {key: data.draw(value, label=key) for key, value in strategies.items()}
                assume("stack" not in drawn or drawn["stack"].suits(drawn["model"]))
                with running_on(name) as backend:
                    test(backend, data, **drawn)

            example()

        return on_backend

    return decorate


@pytest.mark.slow
@law(model=models(), stack=stacks(), batch=batches())
def test_pure_stable_and_resumable(backend, data, model, stack, batch):
    exempt = ["split_invariant", "skip", "randomness", "backends_agree", "donation", "faithful"]
    assert testing.check_step(stack.build(), model, [batch], backend=backend, exempt=exempt) == {}


def bare_loss(model, batch):
    labels = batch["y"].argmax(-1).masked_fill(~batch["mask"], -100)
    logits = model(batch["x"] + torch.randn_like(batch["x"]) / 10)
    return F.cross_entropy(logits.mT, labels) + model.last.weight.square().mean()


@law("recorded", model=models(), stack=stacks(), batch=batches(sizes=(2, 7), may_be_empty=False))
def test_no_trial_raises_a_false_alarm(backend, data, model, stack, batch):
    """On a named backend any alarm is an error. The last step comes after the later trials."""
    layers = [name for name in stack.step_layers if name not in ("derive", "skip_if")]
    step = sf.compile(stack._replace(step_layers=layers).build(bare_loss), backend, donate=True)
    state, _ = run(step, step.init(model, seed=0), [batch] * 22)
    assert state.counters.steps == 22 and state.counters.updates > 0


@settings(max_examples=EXAMPLES["eager"])
@given(model=models(), stack=stacks(), batch=batches(may_be_empty=False))
@pytest.mark.slow
def test_the_other_laws_as_users_check_them(model, stack, batch):
    assume(stack.suits(model))
    exempt = ["pure", "stable", "resumable", "backends_agree"]
    assert testing.check_step(stack.build(), model, [batch], exempt=exempt) == {}


@on("inductor", seldom=["aot_eager"])
def test_all_layers_at_once_obey_every_law(backend):
    """Generated stacks are few where each must be compiled, so this one has them all."""
    grad_layers = [name for name in GRAD_LAYERS if name not in ("add_noise", "clip_per_example")]
    step_layers = [name for name in STEP_LAYERS if name != "accumulate_calls"]
    stack = Stack(grad_layers, step_layers, "adamw", "warmup", 0.5, "fp32", 8.0, 2, True, False)
    batch = {"x": torch.randn(4, 4, 3), "y": torch.randn(4, 4, 3), "mask": torch.rand(4, 4) < 0.8}
    model = Net(3, ["tanh"], frozen=True, tied=True)
    assert testing.check_step(stack.build(), model, [batch], backend=backend) == {}


def assert_loads_alone_and_stacked(stack, model, batch):
    """Also into the same stack with its clip added or removed."""
    step, other = stack.build(), stack._replace(clip=None if stack.clip else 0.5).build()
    states = [run(step, step.init(model, seed), [batch] * (seed + 1))[0] for seed in range(2)]
    for form in (lambda states: states[1], sf.stack):
        with tempfile.TemporaryDirectory() as first, tempfile.TemporaryDirectory() as second:
            sf.save(form(states), first)
            sf.save(sf.load(first, form([other.init(model, 9)] * 2)), second)
            loaded = sf.load(second, form([step.init(model, 9)] * 2))
        assert_same(loaded, form(states))
    assert_same(step(sf.unstack(loaded)[1], batch), step(states[1], batch))


@settings(max_examples=10)
@given(model=models(), stack=stacks(), batch=batches())
def test_every_stack_is_saved_and_loaded(model, stack, batch):
    assume(stack.suits(model))
    assert_loads_alone_and_stacked(stack, model, batch)


@pytest.mark.parametrize("name", OPTIMIZERS)
def test_each_optimizer_is_saved_and_loaded(name):
    stack = Stack([], list(STEP_LAYERS), name, "constant", None, "fp32", None, 1, True, False)
    batch = {"x": torch.randn(2, 4, 3), "y": torch.randn(2, 4, 3), "mask": torch.ones(2, 4) > 0}
    assert_loads_alone_and_stacked(stack, Net(17, [], frozen=True, tied=True), batch)


@pytest.mark.parametrize("name", OPTIMIZERS)
@pytest.mark.slow
def test_each_optimizer_passes_its_check(name):
    ours, _, options = OPTIMIZERS[name]
    testing.check_optimizer(ours(**options), Net(3, [], frozen=False, tied=False))


@pytest.mark.parametrize(
    "optimizer",
    [optim.from_torch(torch.optim.NAdam), optim.clip_by_value(0.1), optim.muon()],
    ids=repr,
)
def test_the_other_transforms_pass_it(optimizer):
    testing.check_optimizer(optimizer)


@on("eager", "blind", "staged")
def test_each_backend_passes_its_check(backend):
    testing.check_backend(backend)


@law(
    "aot_eager",
    model=models(dropout=False, batch_norm=False, dtype=torch.float64),
    stack=stacks(policy="fp32", schedule="constant", active=False, noisy=False),
    batch=batches(dtype=torch.float64, may_be_empty=False),
)
def test_split_invariant(backend, data, model, stack, batch):
    reference = copy.deepcopy(model)
    loss = loss_fn(reference, batch)
    (loss.total / loss.weight).backward()
    gradients = {n: p.grad for n, p in reference.named_parameters() if p.grad is not None}
    expected, _ = plain_loop(model, loss_fn, [batch], torch_optimizer(stack), clip=stack.clip)

    step = sf.compile(stack.build(), backend)
    state = step.init(model)
    garbage = {**batch, "x": batch["x"] * torch.nan, "mask": batch["mask"] & False}
    for form in (batch, sf.Microbatches([garbage, *data.draw(splits(batch)).parts])):
        grads = step.grads(state, form)
        assert_near({n: g for n, g in grads.mean().items() if grads.used[n]}, gradients)
        new, metrics = step(state, form)
        assert_holds(new, expected)
        assert metrics["weight"] == metrics["positions"] == loss.weight
        assert grads.weight.dtype == metrics["positions"].dtype == torch.int64
        assert metrics["worst"].item() == pytest.approx(loss.metrics["worst"].value.item())
        assert metrics["loss"].item() == pytest.approx((loss.total / loss.weight).item())
        assert metrics["small"].item() == pytest.approx(loss.metrics["small"].item())


@law(
    "recorded",
    model=models(),
    stack=stacks(),
    batch=batches(may_be_empty=False),
    poison=st.sampled_from([torch.nan, torch.inf, None]),
    donate=st.booleans(),
)
def test_a_skip_is_total(backend, data, model, stack, batch, poison, donate):
    def fixed(state):
        trained = state.params, state.opt_state, state.buffers
        return values((trained, state.extras, state.counters.updates))

    step = sf.compile(stack.build(), backend, donate=donate)
    state, _ = run(step, step.init(model), [batch] * 4)
    before, counts = fixed(state), [n.item() for n in state.counters]
    before_buffers = values(state.buffers)
    bad = {**batch, "mask": batch["mask"] & False} if poison is None else poisoned(batch, poison)
    state, (*_, metrics) = run(step, state, [bad] * stack.calls)
    if poison is None and "add_noise" in stack.grad_layers:  # an update by the noise alone
        assert metrics["finite"] and metrics["weight"] == metrics["loss"] == 0
        assert metrics["applied"] != metrics.get("spike", False)
        assert_same(values(state.buffers), before_buffers)
        if metrics["applied"]:
            assert state.counters.updates == counts[1] + 1
            return
    assert metrics["skipped"] and not metrics["applied"]
    assert_same(fixed(state), before)
    assert [n.item() for n in state.counters] == [counts[0] + stack.calls, counts[1], counts[2] + 1]


@law("aot_eager", seed=st.integers(-(2**63), 2**64), count=st.integers(2, 4))
def test_randomness_is_state(backend, data, seed, count):
    def draws(model, slot):
        """The gradient shows what each microbatch drew."""
        return sf.Loss((model * slot.T * torch.rand(16)).sum(), 1)

    def drawn(seed):
        state, rows = step.init(torch.zeros(count, 16), seed), []
        for _ in range(4):
            state, _ = step(state.replace(params=torch.zeros(count, 16)), torch.eye(count))
            rows += state.params.tolist()
        return rows

    step = sf.compile(sf.make_step(draws, optim.sgd(1.0), microbatches=count), backend)
    rows = drawn(seed)
    torch.manual_seed(1)
    assert drawn(seed) == rows
    assert len({tuple(row) for row in rows + drawn(seed + 1)}) == 8 * count


@law(
    model=models(dropout=False, dtype=torch.float64),
    stack=stacks(policy="fp32", noisy=False),
    data_=st.lists(batches(sizes=(5, 5), dtype=torch.float64), min_size=5, max_size=5),
    donate=st.booleans(),
)
def test_backends_agree(backend, data, model, stack, data_, donate):
    data_[3] = poisoned(data_[3], torch.inf)
    plain, step = stack.build(), sf.compile(stack.build(), backend, donate=donate)
    state, history = run(step, step.init(model, seed=0), data_[:1])
    graphs = graphs_compiled()
    state, more = run(step, state, data_[1:])
    assert graphs_compiled() == graphs
    expected_state, expected = run(plain, plain.init(model, seed=0), data_)
    assert_near(state, expected_state)
    for got, wanted in zip(history + more, expected, strict=True):
        if not wanted["finite"]:  # where NaN and infinity are one
            got, wanted = ({k: m[k] for k in ("finite", "applied", "lr")} for m in (got, wanted))
        assert_near(got, wanted)


@law(model=models(), stack=stacks(), batch=batches())
def test_donation(backend, data, model, stack, batch):
    assert testing.check_donation(stack.build(), model, [batch], backend=backend) == {}
    step = sf.compile(stack.build(), "eager", donate=True)
    state = step.init(model)
    frozen = {n: state.buffers[n] for n, p in model.named_parameters() if not p.requires_grad}
    assert all(step(state, batch)[0].buffers[name] is tensor for name, tensor in frozen.items())


def torch_optimizer(stack):
    _, theirs, options = OPTIMIZERS[stack.optimizer]
    return lambda params: theirs(params, **options)


@law(
    model=models(dropout=False, dtype=torch.float64),
    stack=stacks(policy="fp32", schedule="constant", active=False, noisy=False, microbatches=1),
    data_=st.lists(batches(dtype=torch.float64, may_be_empty=False), min_size=1, max_size=4),
)
def test_faithful(backend, data, model, stack, data_):
    step = sf.compile(stack.build(), backend, donate=True)
    state, history = run(step, step.init(model), data_)
    expected, losses = plain_loop(model, loss_fn, data_, torch_optimizer(stack), clip=stack.clip)
    assert_holds(state, expected)
    assert [m["loss"].item() for m in history] == pytest.approx(losses)
