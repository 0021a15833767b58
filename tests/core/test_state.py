"""`TrainState` as a value, and donation."""

import copy
import pickle

import attrs
import pytest
import torch
from torch import nn
from torch.utils import _pytree as pytree

import stepfn as sf
from stepfn import optim
from stepfn_backends.tracing import dynamo
from support import assert_same, dot, mse, on, run, t, weight
from zoo import mlp, pairs

STEP = sf.make_step(mse, optim.adam(0.1), precision="fp16")


def trained():
    model = mlp(nn.BatchNorm1d(5), nn.Dropout(0.3))
    return run(STEP, STEP.init(model), [pairs() for _ in range(5)])[0]


def test_a_state_is_frozen_and_its_leaves_are_tensors():
    state = trained()
    assert all(torch.is_tensor(leaf) for leaf in pytree.tree_leaves(state))
    assert type(state.params) is dict and state.counters.steps.dtype == torch.int64
    for frozen, name in [(state, "params"), (state, "rng"), (STEP, "inner")]:
        with pytest.raises(attrs.exceptions.FrozenInstanceError):
            setattr(frozen, name, None)
    assert repr(state).startswith("TrainState(Sequential, params=42 in 5 tensors, steps=5")


def test_replace_shares_and_clone_copies():
    state = trained()
    leaves = [pytree.tree_leaves(s) for s in (state, state.replace(rng=state.rng), state.clone())]
    for original, shared, copied in zip(*leaves, strict=True):
        assert shared is original
        assert copied.data_ptr() != original.data_ptr() and torch.equal(copied, original)


@pytest.mark.parametrize(
    "duplicate",
    [
        copy.deepcopy,
        lambda state: pickle.loads(pickle.dumps(state)),
        lambda state: pytree.tree_map(torch.clone, state),
        lambda state: attrs.evolve(state, params=dict(reversed(state.params.items()))),
    ],
)
def test_a_duplicate_trains_on_bit_for_bit(duplicate):
    state, batches = trained(), [pairs(), pairs()]
    twin = duplicate(state)
    assert pytree.tree_structure(STEP(twin, batches[0])[0]) == pytree.tree_structure(state)
    assert_same(run(STEP, twin, batches), run(STEP, state, batches))


def test_skeletons_are_compared_by_structure():
    def structure(activation, width=8):
        layer = nn.TransformerEncoderLayer(4, 2, width, activation=activation)
        return pytree.tree_structure(STEP.init(layer))

    def scaled(gain):
        return lambda x: x * gain

    assert structure(torch.relu) == structure(torch.relu)
    assert structure(scaled(2)) == structure(scaled(2))
    assert structure(torch.relu) != structure(torch.tanh)
    assert structure(scaled(2)) != structure(scaled(3))
    assert structure(torch.relu) != structure(torch.relu, width=6)


@pytest.mark.parametrize("params", [t(1, 2), [t(1), {"a": (t(2, 3),)}], {"none": t(), "w": t(1)}])
def test_any_pytree_is_a_model(params, backend):
    def loss_fn(model, x):
        return sum((leaf * x).sum() for leaf in pytree.tree_leaves(model))

    step = sf.compile(sf.make_step(loss_fn, optim.sgd(1.0, momentum=0.5)), backend, donate=True)
    state, _ = step(step.init(params), t(2))
    assert_same(sf.to_module(state), pytree.tree_map(lambda leaf: leaf - 2, params))


def test_stacks_print_as_the_calls_that_build_them():
    grads = sf.accumulate(sf.precision(sf.grad(dot), "fp16", 128), 2)
    assert repr(grads) == "accumulate(precision(grad(dot), 'fp16', loss_scale=128), 2)"
    optimizer = optim.sgd(optim.warmup(optim.cosine(0.1, 90), 10), momentum=0.9)
    assert repr(sf.compile(sf.optimize(sf.grad(dot), optimizer), "eager", True)) == (
        "compile(\n"
        "    optimize(grad(dot), sgd(warmup(cosine(0.1, 90), 10), momentum=0.9)),\n"
        "    backend='eager',\n"
        "    donate=True,\n"
        ")"
    )


def donating(backend="eager", step=None):
    return sf.compile(step or sf.make_step(dot, optim.adam(0.5)), backend, donate=True)


@on("eager", "inductor")
def test_donation_writes_in_place(backend):
    def addresses(state):
        return [leaf.data_ptr() for leaf in pytree.tree_leaves((state.params, state.opt_state))]

    step = donating(backend)
    state = step.init(weight())
    before, view = addresses(state), state.params["w"]
    state, _ = run(step, state, [t(1), t(1)])
    assert addresses(state) == before
    assert view.item() == pytest.approx(-1)


@pytest.mark.compile
def test_a_compiled_donated_step_allocates_at_most_the_gradient():
    step, size = donating("inductor"), 2**18
    state, x = step.init({"w": torch.zeros(size)}), torch.ones(1, size)
    state, _ = step(state, x)
    with torch.profiler.profile(profile_memory=True) as profile:
        step(state, x.clone())  # which shows that the profiler sees such tensors
    events = profile.profiler.kineto_results.events()
    large = [event.nbytes() for event in events if event.nbytes() >= 4 * size]
    assert 0 <= len(large) - 1 <= (1 if dynamo.CAN_TRACE_AUTOGRAD else 3)


@pytest.mark.parametrize(
    "use",
    [
        lambda state: state.params,
        lambda state: state.opt_state,
        lambda state: state.clone(),
        lambda state: state.replace(rng=state.rng),
        lambda state: attrs.evolve(state),
        lambda state: sf.grad(dot)(state, t(1)),
        lambda state: sf.evaluate(sf.eval_step(sf.grad(dot)), state, [t(1)]),
        pytree.tree_leaves,
        copy.copy,
        sf.to_module,
    ],
)
def test_every_use_of_a_donated_state_raises(use):
    step = donating()
    state = step.init(weight())
    step(state, t(1))
    with pytest.raises(sf.DonatedStateError, match=r"state\.clone\(\)"):
        use(state)
    assert repr(state) == "TrainState(donated)"


@pytest.mark.parametrize(
    "share",
    [
        lambda state, other: other.replace(params=state.params),
        lambda state, other: other.replace(opt_state=state.opt_state),
        lambda state, other: pytree.tree_map(torch.detach, state),
        lambda state, other: sf.eval_step(sf.grad(dot))(state, t(1))[0],
    ],
)
@pytest.mark.parametrize("first", [0, 1])
def test_states_that_share_trained_tensors_share_their_fate(share, first):
    step = donating()
    state = step.init(weight())
    pair = [state, share(state, step.init(weight()))]
    step(pair[first], t(1))
    with pytest.raises(sf.DonatedStateError):
        step(pair[1 - first], t(1))


def test_parameters_kept_in_a_slot_are_not_written_over():
    def anchor(state):
        return state.with_extra("anchor", state.params)

    grads = sf.wrap(sf.grad(dot), lambda inner, state, batch: inner(state, batch), anchor)
    step = donating(step=sf.optimize(grads, optim.sgd(1.0)))
    state, _ = run(step, step.init(weight(7.0)), [t(1), t(1)])
    assert (state.params["w"], state.extras["anchor"]["w"]) == (5, 7)


def test_an_interruption_after_the_write_consumes_the_state(monkeypatch):
    def interrupt(rng):
        raise KeyboardInterrupt

    step = donating()
    state = step.init(weight())
    monkeypatch.setattr("stepfn.tensors.prng.advance", interrupt)
    with pytest.raises(KeyboardInterrupt):
        step(state, t(1))
    with pytest.raises(sf.DonatedStateError):
        sf.to_module(state)


FIELDS = {"params", "opt_state", "extras", "buffers", "scaler", "rng", "carry", "counters"}


def shown(value):
    return {name for name in dir(value) if not name.startswith("_")}


def test_tab_completion_shows_what_is_documented():
    seen = []

    def peek(inner, state, batch):
        seen.append(state)
        return inner(state, batch)

    step = sf.wrap(sf.make_step(dot, optim.sgd()), peek)
    state, _ = step(step.init(weight()), t(1))
    methods = {"replace", "with_extra", "with_lr_scale", "fold_in", "clone"}
    for value in (sf.TrainState, state, *seen):
        assert shown(value) == FIELDS | methods | {"device", "training"}
    fields = {"sums", "used", "total", "weight", "metrics", "buffers", "carry", "extras"}
    assert shown(step.grads(state, t(1))) == fields | {"mean", "merge", "replace"}


@on("eager", "recorded")
def test_a_returned_state_has_nothing_of_its_call(backend):
    step = sf.compile(sf.make_step(dot, optim.sgd(), microbatches=2), backend, donate=True)
    first = step.init(weight())
    form = pytree.tree_structure(first)
    for given in (first, step.init(weight()).fold_in("tag")):
        state, _ = step(given, t(1, 2))
        assert type(state) is sf.TrainState and "_scope" not in vars(state)
        assert pytree.tree_structure(state) == form
    assert {field.name for field in attrs.fields(sf.TrainState)} == FIELDS | {"_skeleton"}
