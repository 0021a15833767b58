"""Parameter groups, and the hook that multiplies every rate."""

import pytest
import torch
from torch import nn
from torch.utils._pytree import tree_map

import stepfn as sf
from optim_support import Lion, Several, assert_follows, loss_fn, problem
from stepfn import optim
from stepfn.optim._transform import as_transform
from support import assert_near, assert_same, graphs_compiled, on, run, values

SGD, CLIP = optim.sgd(0.1), optim.clip_by_global_norm(0.1)


class Trace:
    """A user's own momentum, with a count of its own beside the part per parameter."""

    def init(self, params):
        return {"trace": tree_map(torch.zeros_like, params), "calls": torch.tensor(0)}

    def update(self, grads, opt_state, params, count):
        trace = tree_map(lambda m, g: 0.9 * m + g, opt_state["trace"], grads)
        return trace, {"trace": trace, "calls": opt_state["calls"] + 1}


@on("eager", "blind")
def test_groups_are_torchs_parameter_groups(backend):
    def reference(m):
        biases = {"params": [m.main.bias, m.side.bias], "lr": 0.03, "weight_decay": 0}
        return torch.optim.AdamW([biases, {"params": [m.main.weight, m.side.weight]}], 0.01)

    optimizer = optim.groups({"*.bias": optim.adam(0.03)}, default=optim.adamw(0.01))
    assert_follows(optimizer, reference, *problem(), backend)


def mixture(lr=0.01):
    sides = optim.groups({"*.weight": optim.adafactor(lr)}, default=optim.rmsprop(lr))
    return optim.groups({"main.weight": optim.muon(lr), "side.*": sides, "*": optim.lion(lr)})


def torch_mixture(m):
    return Several(
        torch.optim.Muon([m.main.weight], 0.01),
        torch.optim.Adafactor([m.side.weight], 0.01),
        torch.optim.RMSprop([m.side.bias], 0.01),
        Lion([m.main.bias], 0.01),
    )


@on("eager", "aot_eager")
def test_nested_groups_are_several_torch_optimizers(backend):
    assert_follows(mixture(), torch_mixture, *problem(steps=30), backend)


@on("eager", "blind")
def test_a_users_own_state_stands_still_inside_a_group(backend):
    optimizer = optim.chain(optim.groups({"*.bias": Trace()}, default=Trace()), SGD)
    state = assert_follows(
        optimizer, lambda m: torch.optim.SGD(m.parameters(), 0.1, 0.9), *problem(steps=12), backend
    )
    assert state.opt_state[0]["bias"]["calls"] == 12


@on("eager", "blind")
@pytest.mark.parametrize("inside", [True, False])
def test_a_clip_in_a_group_is_over_that_group(backend, inside):
    def reference(model):
        def clip(*_):
            nn.utils.clip_grad_norm_(model.main.parameters(), 0.1)
            nn.utils.clip_grad_norm_(model.side.parameters(), 0.1)

        adam = torch.optim.Adam(model.parameters(), 0.01)
        adam.register_step_pre_hook(clip)
        return adam

    adam = optim.adam(0.01)
    own = optim.chain(CLIP, adam) if inside else CLIP
    optimizer = optim.groups({"main.*": own, "side.*": own})
    optimizer = optimizer if inside else optim.chain(optimizer, adam)
    assert_follows(optimizer, reference, *problem(steps=12), backend)


def test_a_group_with_state_is_not_taken_for_a_clip():
    first = optim.groups({"main.*": CLIP}, default=Trace())
    step = sf.make_step(loss_fn, optim.chain(first, optim.adam()))
    model, batches = problem(steps=3)
    assert run(step, step.init(model), batches)[0].opt_state[0]["default"]["calls"] == 3


@on("eager", "blind")
def test_mixed_dtypes_strides_and_nesting(backend):
    params = {
        "a": [torch.randn(300), torch.randn(40, 30, dtype=torch.float64).T],
        "b": [torch.randn(2, 3, 20, 5).permute(0, 3, 1, 2), torch.randn((), dtype=torch.float64)],
        "c": torch.randn(7).expand(3, 7),
    }
    adam = optim.adam(0.1, weight_decay=0.1)
    split = optim.groups({("b.1", "a.0"): adam, "c": adam}, default=adam)

    def waves(model, x):
        return sum((p * x).sin().sum() for p in (*model["a"], *model["b"], model["c"]))

    def trained(optimizer):
        step = sf.compile(sf.make_step(waves, optimizer), backend)
        return run(step, step.init(params), [torch.ones(1)] * 3)[0]

    found, expected = trained(split), trained(adam)
    assert_near(found.params, expected.params)
    assert_near(found.opt_state["default"]["exp_avg"]["b.0"], expected.opt_state["exp_avg"]["b"][0])
    assert_near(found.opt_state["c"]["exp_avg"]["c"], expected.opt_state["exp_avg"]["c"])


def test_the_state_is_plain_and_can_be_put_back():
    by_pattern = {("main.bias", "side.*"): optim.lion(0.5), "*": optim.adagrad(0.25)}
    step = sf.make_step(loss_fn, optim.groups(by_pattern, default=SGD))
    model, batches = problem(steps=6)
    state, history = run(step, step.init(model), batches[:3])
    assert history[0]["lr"] == 0.5
    assert list(values(state.opt_state)) == [
        "['main.bias_side']['exp_avg']['main.bias']",
        "['main.bias_side']['exp_avg']['side.weight']",
        "['main.bias_side']['exp_avg']['side.bias']",
        "['group1']['step']['main.weight']",
        "['group1']['sum']['main.weight']",
    ]
    assert_same(run(step, tree_map(torch.clone, state), batches), run(step, state, batches))


def test_groups_work_alone_on_plain_trees():
    optimizer = optim.groups({"a.1": optim.sgd(1.0)}, default=optim.sgd(2.0, momentum=0.5))
    ones = {"a": [torch.ones(2), torch.ones(())], "b": torch.ones(1)}
    updates, _ = optimizer.update(ones, optimizer.init(ones), ones, 0)
    assert_same(updates, {"a": [-2 * ones["a"][0], -ones["a"][1]], "b": -2 * ones["b"]})


def test_vmap_and_differentiation():
    model, batches = problem(steps=3)

    def trained(lr):
        step = sf.make_step(loss_fn, optim.groups({"main.*": optim.adam(lr)}, optim.adagrad(lr)))
        return sum(p.sum() for p in run(step, step.init(model), batches)[0].params.values())

    rates = torch.tensor([0.1 - 1e-6, 0.1 + 1e-6], dtype=torch.float64)
    low, high = map(trained, rates)
    assert_near(torch.func.vmap(trained)(rates), torch.stack([low, high]))
    assert_near(torch.func.grad(trained)(rates.mean()), (high - low) / 2e-6)


@pytest.mark.new_dynamo
@pytest.mark.compile
def test_the_users_own_compiled_loop():
    model, batches = problem(steps=3)
    step = sf.make_step(loss_fn, mixture(optim.warmup(0.01, 3)))
    compiled = torch.compile(lambda s, b: step(s, b), fullgraph=True, backend="eager")
    state, _ = compiled(step.init(model, seed=0), batches[2])
    graphs = graphs_compiled()
    state, _ = compiled(state, batches[2])
    assert graphs_compiled() == graphs
    assert_near(state, run(step, step.init(model, seed=0), batches[2:] * 2)[0])


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (({"mian.*": SGD}, SGD), "'mian.*' matches no trained parameter"),
        (({"main.*": SGD, ("side.*", "main.bias"): SGD},), "'main.bias' matches is in an earlier"),
        (({"main.*": SGD},), "'side.weight' is in no group.*default="),
        (({}, SGD), "optimizers must be a dict"),
        (([{"params": []}], SGD), "optimizers must be a dict"),
        (({3: SGD},), "A key of groups"),
        (({"*": 0.1},), "optimizer must have"),
        (({"default": ("*.bias", SGD)}, SGD), "Two groups would be called 'default'"),
    ],
)
def test_bad_groups_are_refused(arguments, message):
    with pytest.raises(sf.ArgumentError, match=message):
        sf.make_step(loss_fn, optim.groups(*arguments)).init(problem()[0])


def test_two_parameters_of_one_name_are_refused():
    with pytest.raises(sf.ArgumentError, match=r"the name 'a\.0'"):
        optim.groups({"*": SGD}).init({"a.0": torch.ones(1), "a": [torch.ones(1)]})


def test_every_parameter_needs_exactly_one_descent():
    half = optim.groups({"main.*": SGD}, default=CLIP)
    with pytest.raises(sf.CompositionError, match="Put an optimizer after"):
        sf.make_step(loss_fn, half, clip=1.0)
    with pytest.raises(sf.CompositionError, match="Keep one"):
        optim.chain(half, SGD)


def nested(lr):
    inner = {"a": optim.adamw(lr), "b": optim.from_torch(torch.optim.NAdam, lr=2 * lr)}
    return optim.chain(CLIP, optim.groups(inner, default=optim.chain(Trace(), optim.sgd(3 * lr))))


def test_rescaling_multiplies_every_rate():
    params, count = {name: torch.randn(3) for name in "abc"}, torch.tensor(0)
    optimizer, slower = nested(0.5), nested(0.125)
    settings = optimizer.settings(params, count)
    rescaled = optimizer.rescale_lr(settings, torch.tensor(0.25))
    assert (optimizer.reported_lr(settings), optimizer.reported_lr(rescaled)) == (0.5, 0.125)
    found = optimizer.apply(params, optimizer.init(params), params, rescaled, None)
    assert_same(found, slower.update(params, slower.init(params), params, count))


@pytest.mark.parametrize("own", [Trace(), optim.chain(CLIP, optim.groups({"*": Trace()}))])
def test_a_users_own_optimizer_has_no_rate(own):
    optimizer = as_transform(own)
    settings = optimizer.settings({"a": torch.ones(1)}, torch.tensor(0))
    assert optimizer.reported_lr(optimizer.rescale_lr(settings, torch.tensor(0.5))) is None
