"""No gradient goes missing: in a backward pass inside another, or when `Grads` are replaced."""

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import stepfn as sf
from stepfn import optim, testing
from support import assert_holds, assert_near, mse, on, plain_loop, run
from zoo import Net, mlp, pairs, recomputed, reentrant


@pytest.mark.filterwarnings("ignore::stepfn.StepfnWarning")  # if it has to run uncompiled
@pytest.mark.parametrize("again", [recomputed, reentrant])
@pytest.mark.parametrize("where", ["after a layer", "first", "also outside", "nested"])
@on("eager", "staged")
@pytest.mark.in_turn(3)
def test_a_backward_pass_inside_another_trains_its_layers(again, where, backend):
    def run_net(self, x):
        x = x.requires_grad_() if where == "first" else self.first(x)
        body = (lambda h: again(self.body, h)) if where == "nested" else self.body
        out = self.last(again(body, x))
        return out + self.body(x) if where == "also outside" else out

    model = Net(run_net, first=nn.Linear(4, 4), body=mlp(), last=nn.Linear(2, 2))
    batches = [pairs(), pairs()]
    step = sf.make_step(mse, optim.sgd(0.1, weight_decay=0.1), microbatches=2)
    state, _ = run(sf.compile(step, backend), step.init(model), batches)
    expected, _ = plain_loop(
        model, mse, batches, lambda p: torch.optim.SGD(p, 0.1, weight_decay=0.1)
    )
    assert_holds(state, expected)


def test_a_block_that_is_recomputed_only_in_a_later_step_is_trained():
    def loss_fn(model, x):
        y = model["b"] * x.requires_grad_()
        return (y + reentrant(lambda h: model["a"] * h, x) if len(x) > 1 else y).mean()

    step = sf.make_step(loss_fn, optim.sgd(1.0))
    state = step.init({"a": torch.zeros(()), "b": torch.zeros(())})
    assert run(step, state, [torch.ones(1), torch.ones(2)])[0].params == {"a": -1, "b": -2}


def test_reentrant_checkpointing_keeps_dropout_and_moves_buffers_once():
    body, batch = mlp(nn.BatchNorm1d(5), nn.Dropout(0.5)), pairs()
    step = sf.make_step(mse, optim.sgd(0.1))
    inside = Net(lambda s, x: checkpoint(s.body, x.requires_grad_(), use_reentrant=True), body=body)
    state, _ = step(step.init(inside, seed=0), batch)
    plain, _ = step(step.init(Net(lambda s, x: s.body(x), body=body), seed=0), batch)
    assert_near((state.params, state.buffers), (plain.params, plain.buffers))


def test_a_reentrant_model_is_faithful_to_the_plain_loop():
    model = Net(lambda s, x: reentrant(s.body, s.first(x)), first=nn.Linear(4, 4), body=mlp())
    assert testing.check_faithful(sf.grad(mse), model, [pairs()]) == {}


def test_a_teacher_outside_the_state_gets_no_gradient():
    teacher = nn.Linear(4, 4)
    grads = sf.grad(lambda m, x: reentrant(m, teacher(x)).mean())
    assert grads(grads.init(nn.Linear(4, 1)), torch.ones(2, 4)).mean()["bias"] == 1
    assert teacher.weight.grad is None


@pytest.mark.parametrize("again", [recomputed, reentrant])
def test_such_a_step_cannot_be_differentiated(again):
    grads = sf.grad(lambda w, x: again(lambda h: w * h, w * x).mean())
    w = torch.ones((), requires_grad=True)
    with pytest.raises(sf.ModelError, match="cannot be differentiated"):
        grads(grads.init(torch.ones(())).replace(params=w), torch.ones(2))
    assert w.grad is None


def zeros(*names):
    return {name: torch.zeros(()) for name in names}


def test_a_replaced_sum_moves_a_parameter_that_the_loss_did_not_reach(backend):
    def push_b(inner, state, batch):
        grads = inner(state, batch)
        return grads.replace(sums={**grads.sums, "b": grads.sums["b"] + 2})

    grads = sf.wrap(sf.grad(lambda m, x: m["a"] * 1), push_b)
    step = sf.compile(sf.optimize(grads, optim.adamw(1.0, weight_decay=0.5, eps=0)), backend)
    state = step.init({name: torch.ones(()) for name in "abc"})
    assert_near(
        step(state, torch.ones(1))[0].params,
        {"a": torch.tensor(-0.5), "b": torch.tensor(-0.5), "c": torch.tensor(1.0)},
    )


@pytest.mark.parametrize("slope", [4.0, torch.nan])
def test_a_parameter_marked_unused_is_not_in_the_norm_or_the_clip(slope, backend):
    def only_a(inner, state, batch):
        grads = inner(state, batch)
        sums = {**grads.sums, "b": torch.tensor(slope)}
        return grads.replace(sums=sums).replace(used={"a": True, "b": False})

    grads = sf.wrap(sf.grad(lambda m, x: 3 * m["a"] + m["b"]), only_a)
    optimizer = optim.chain(optim.clip_by_global_norm(1.0), optim.sgd(1.0))
    step = sf.compile(sf.skip_nonfinite(sf.optimize(grads, optimizer)), backend)
    state, metrics = step(step.init(zeros("a", "b")), torch.ones(1))
    assert metrics["grad_norm"] == 3
    assert_near(state.params, {"a": torch.tensor(-1.0), "b": torch.tensor(0.0)})


def cached_term(model, x):
    """As the cached losses of sentence-transformers are built."""
    with torch.no_grad():
        rows = model(x)
    value = rows.requires_grad_().var()
    (slopes,) = torch.autograd.grad(value, rows)

    @torch.enable_grad()
    def second_pass(gradient):
        ((model(x) * slopes).sum() * gradient).backward()

    return value.detach().requires_grad_(), second_pass


def hook_on_a_leaf(model, batch):
    term, second_pass = cached_term(model, batch[0])
    term.register_hook(second_pass)
    return term + mse(model, batch)


def hook_on_an_activation(model, batch):
    loss, (_, second_pass) = mse(model, batch), cached_term(model, batch[0])
    loss.register_hook(second_pass)
    return loss


@pytest.mark.filterwarnings("ignore:.*(runs uncompiled|in stages)")
@pytest.mark.parametrize("loss_fn", [hook_on_a_leaf, hook_on_an_activation])
@on("eager", "recorded")
def test_a_backward_in_a_hook_counts(loss_fn, backend):
    model, batches = mlp(), [pairs(), pairs()]
    step = sf.compile(sf.make_step(loss_fn, optim.sgd(0.1)), backend)
    expected, _ = plain_loop(model, loss_fn, batches, lambda p: torch.optim.SGD(p, 0.1))
    assert_holds(run(step, step.init(model), batches)[0], expected)


def test_it_is_refused_where_gradients_leave_as_they_are_made():
    model = nn.Sequential(nn.Linear(4, 2**16), nn.Linear(2**16, 2))
    grads = sf.accumulate(sf.grad(hook_on_an_activation), 2)
    with pytest.raises(sf.LossError, match="cached_grad"):
        grads(grads.init(model), pairs())


def test_a_parameter_that_is_frozen_during_the_backward_pass_keeps_its_gradient():
    def loss_fn(model, batch):
        def freeze(_):
            model[-1].weight.requires_grad_(False)

        hidden = model[:-1](batch[0])
        hidden.register_hook(freeze)
        return sf.Loss(model[-1](hidden).sum(), 1)

    model, batch, grads = mlp(), pairs(), sf.grad(loss_fn)
    found = grads(grads.init(model), batch).mean()
    model(batch[0]).sum().backward()
    assert_near(found, {name: param.grad for name, param in model.named_parameters()})
