"""The laws, over generated models, batches, splits and stacks."""

import copy
import random
import tempfile

import numpy as np
import pytest
import torch
from hypothesis import Phase, assume, given, settings
from hypothesis import strategies as st
from torch.utils import _pytree as pytree

import stepfn as sf
from stepfn import optim
from strategies import (
    BACKENDS,
    OPTIMIZERS,
    batches,
    loss_fn,
    models,
    poisoned,
    splits,
    stacks,
)
from support import (
    assert_holds,
    assert_near,
    assert_same,
    graphs_compiled,
    plain_loop,
    run,
    running_on,
    values,
)

EXAMPLES = {"eager": 40, "blind": 20, "aot_eager": 3, "staged": 2, "replayed": 3}


def law(*, inductor=0, **strategies):
    """Run a test on every backend, with fewer examples where each one means compiling."""

    def decorate(test):
        counts = {**EXAMPLES, "inductor": inductor}

        @pytest.mark.parametrize("name", [name for name in BACKENDS if counts[name]])
        def on_backend(name):
            shrink = [Phase.shrink] if name in ("eager", "blind") else []

            @settings(max_examples=counts[name], phases=[Phase.generate, *shrink])
            @given(data=st.data())
            def example(data):
                drawn = {key: data.draw(value, label=key) for key, value in strategies.items()}
                assume("stack" not in drawn or drawn["stack"].suits(drawn["model"]))
                with running_on(name) as backend:
                    test(backend, data, **drawn)

            example()

        return on_backend

    return decorate


def globals_now():
    numpy = np.random.get_state()
    generators = torch.get_rng_state().tolist(), random.getstate(), numpy[1].tolist(), numpy[2:]
    modes = torch.is_grad_enabled(), torch.is_autocast_enabled("cpu"), torch.get_default_dtype()
    return generators, modes, torch.get_autocast_dtype("cpu"), torch.get_num_threads()


@law(model=models(), stack=stacks(), batch=batches(), inductor=2)
def test_pure(backend, data, model, stack, batch):
    step = sf.compile(stack.build(), backend)
    module_before, globals_before = values(model.state_dict()), globals_now()
    state, _ = step(step.init(model), batch)
    before = values((state, batch))
    first = step(state, batch)
    assert globals_now() == globals_before
    for _ in range(3):  # enough for a graph to be captured and replayed
        torch.rand(1)
        assert_same(step(state, batch), first)
    assert_same(values((state, batch)), before)
    assert_same(values(model.state_dict()), module_before)
    assert all(p.grad is None for p in model.parameters())


@law(model=models(), stack=stacks(), batch=batches(), donate=st.booleans())
def test_stable(backend, data, model, stack, batch, donate):
    def form(state):
        leaves, spec = pytree.tree_flatten(state)
        return spec, [(x.shape, x.dtype, x.device, x.requires_grad) for x in leaves]

    step = sf.compile(stack.build(), backend, donate=donate)
    state = step.init(model)
    first = form(state)
    for part in (batch, None, poisoned(batch, torch.nan), batch, batch):
        state, _ = step(state, part)
        assert form(state) == first


@law(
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
    model=models(),
    stack=stacks(),
    batch=batches(may_be_empty=False),
    poison=st.sampled_from([torch.nan, torch.inf, None]),
    donate=st.booleans(),
    inductor=2,
)
def test_a_skip_is_total(backend, data, model, stack, batch, poison, donate):
    def fixed(state):
        trained = state.params, state.opt_state, state.buffers
        return values((trained, state.extras, state.counters.updates))

    step = sf.compile(stack.build(), backend, donate=donate)
    state, _ = run(step, step.init(model), [batch] * 4)
    before, counts = fixed(state), [n.item() for n in state.counters]
    bad = {**batch, "mask": batch["mask"] & False} if poison is None else poisoned(batch, poison)
    state, (*_, metrics) = run(step, state, [bad] * stack.calls)
    assert metrics["skipped"] and not metrics["applied"]
    assert_same(fixed(state), before)
    assert [n.item() for n in state.counters] == [counts[0] + stack.calls, counts[1], counts[2] + 1]


@law(seed=st.integers(-(2**63), 2**64), count=st.integers(2, 4), inductor=1)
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
    inductor=3,
)
def test_backends_agree(backend, data, model, stack, data_, donate):
    data_[3] = poisoned(data_[3], torch.inf)
    plain, step = stack.build(), sf.compile(stack.build(), backend, donate=donate)
    state, history = run(step, step.init(model), data_[:1])
    graphs = graphs_compiled()
    state, more = run(step, state, data_[1:])
    assert graphs_compiled() == graphs
    expected_state, expected = run(plain, plain.init(model), data_)
    assert_near(state, expected_state)
    for got, wanted in zip(history + more, expected, strict=True):
        if not wanted["finite"]:  # where NaN and infinity are one
            got, wanted = ({k: m[k] for k in ("finite", "applied", "lr")} for m in (got, wanted))
        assert_near(got, wanted)


@law(model=models(), stack=stacks(), batch=batches(), steps=st.integers(0, 3))
def test_resumable(backend, data, model, stack, batch, steps):
    step = sf.compile(stack.build(), backend)
    state, _ = run(step, step.init(model, seed=1), [batch] * steps)
    with tempfile.TemporaryDirectory() as folder:
        sf.save(state, folder)
        loaded = sf.load(folder, like=step.init(model))
    assert_same(run(step, loaded, [batch] * 2), run(step, state, [batch] * 2))


@law(model=models(), stack=stacks(), batch=batches())
def test_donation_is_loud_and_touches_no_other_state(backend, data, model, stack, batch):
    keeping, donating = (sf.compile(stack.build(), backend, donate=d) for d in (False, True))
    parent = keeping.init(model)
    state, _ = keeping(parent, data.draw(st.sampled_from([batch, None])))
    sharing, copied = state.replace(rng=state.rng), state.clone()
    before, expected = values((parent, copied)), run(keeping, copied, [batch] * 4)
    frozen = {n: state.buffers[n] for n, p in model.named_parameters() if not p.requires_grad}

    result = run(donating, state, [batch] * 4)
    assert_near(result, expected, rtol=1e-2, atol=1e-3, equal_nan=True)
    assert_same(values((parent, copied)), before)
    assert all(result[0].buffers[name] is tensor for name, tensor in frozen.items())
    for consumed in (state, sharing):
        with pytest.raises(sf.DonatedStateError):
            keeping(consumed, batch)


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
