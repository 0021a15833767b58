"""Models and stacks on XLA, against plain PyTorch and the eager backend on the CPU."""

import warnings

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils._pytree import tree_map_only
from torch.utils.checkpoint import checkpoint

import stepfn as sf
import test_terms
from stepfn import optim
from strategies import OPTIMIZERS
from support import assert_holds, assert_near, mse, plain_loop, run, t
from zoo import ZOO, Net, mlp, pairs

SETTINGS = {"lr": 0.1, "momentum": 0.9, "weight_decay": 0.1}
CLOSE = {"rtol": 1e-3, "atol": 1e-5}
IN_BF16 = {"rtol": 0, "atol": torch.finfo(torch.bfloat16).eps}


def on_host(tree):
    return tree_map_only(torch.Tensor, torch.Tensor.cpu, tree)


@pytest.mark.parametrize("name", [name for name in ZOO if name != "packed_lstm"])  # XLA lacks it
def test_training_matches_the_plain_loop(name):
    model, loss_fn, make_batch = ZOO[name]()
    batches = [make_batch() for _ in range(3)]
    step = sf.compile(sf.make_step(loss_fn, optim.sgd(**SETTINGS)), "xla", donate=True)
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "The step is more than one graph")
        state, history = run(step, step.init(model), batches)
    expected, losses = plain_loop(model, loss_fn, batches, lambda p: torch.optim.SGD(p, **SETTINGS))
    assert [m["loss"].item() for m in history] == pytest.approx(losses, rel=1e-4)
    assert_holds(state._fetched(), expected, **CLOSE)


@pytest.mark.parametrize("name", [name for name in OPTIMIZERS if name != "muon"])
def test_each_optimizer_matches_torch(name):
    ours, theirs, options = OPTIMIZERS[name]
    model, batches = mlp(), [pairs() for _ in range(4)]
    step = sf.compile(sf.make_step(mse, ours(**options), microbatches=2, clip=0.5), "xla")
    state, _ = run(step, step.init(model), batches)
    expected, _ = plain_loop(model, mse, batches, lambda p: theirs(p, **options), clip=0.5)
    assert_holds(state._fetched(), expected, **CLOSE)


def test_muon_matches_torch():
    """On gradients of full rank: its iterations in bf16 blow rounding up in any other direction."""
    model = nn.Linear(16, 2, bias=False)
    batches = [(torch.randn(32, 16), torch.randn(32, 2)) for _ in range(3)]
    step = sf.compile(sf.make_step(mse, optim.muon(0.1)), "xla")
    state, _ = run(step, step.init(model), batches)
    expected, _ = plain_loop(model, mse, batches, lambda p: torch.optim.Muon(p, 0.1))
    error = (state.params["weight"].cpu() - expected.weight).norm()
    assert error < 5 * torch.finfo(torch.bfloat16).eps * (expected.weight - model.weight).norm()


@pytest.mark.parametrize("momentum", [0.3, None])
@pytest.mark.filterwarnings("ignore:The step is more than one graph")  # for a momentum of None
def test_running_statistics_are_torchs(momentum):
    norms = nn.BatchNorm1d(3, momentum=momentum), nn.InstanceNorm1d(3, track_running_stats=True)
    model = Net(
        lambda self, x: checkpoint(self.body, x, use_reentrant=False), body=nn.Sequential(*norms)
    )
    step, x = sf.make_step(lambda m, x: m(x).sin().mean(), optim.sgd()), torch.randn(4, 3, 2)
    compiled = sf.compile(step, "xla")
    state, _ = run(compiled, compiled.init(model, 0), [x, 2 * x])
    assert_near(state._fetched(), run(step, step.init(model, 0), [x, 2 * x])[0], **CLOSE)


@pytest.mark.parametrize("precision", ["fp32", "bf16"])
@pytest.mark.filterwarnings("ignore:.*eval mode")
def test_a_frozen_batch_norm_and_one_written_by_hand(precision):
    def forward(self, x):
        x = F.batch_norm(self.frozen(self.conv(x)), self.mu, self.var, training=True)
        return x.sin().mean()

    model = Net(forward, conv=nn.Conv2d(1, 2, 2), frozen=nn.BatchNorm2d(2).eval())
    model.register_buffer("mu", torch.zeros(2))
    model.register_buffer("var", torch.ones(2))
    model.frozen.running_var.fill_(0.5)
    batches = list(torch.randn(2, 2, 1, 3, 3))
    step = sf.make_step(lambda m, x: m(x), optim.sgd(0.1), precision=precision)
    step = sf.compile(step, "xla")
    state, _ = run(step, step.init(model), batches)
    expected, _ = plain_loop(model, lambda m, x: m(x), batches, lambda p: torch.optim.SGD(p, 0.1))
    assert_holds(state._fetched(), expected, **CLOSE if precision == "fp32" else IN_BF16)


def test_a_permutation_is_drawn_from_the_state_in_a_checkpointed_block_too():
    def block(self, x):
        def shuffle(w):
            return w[torch.randperm(16, device=w.device)]

        return (checkpoint(shuffle, self.w, use_reentrant=False) * x).sum()

    w, x = torch.randn(16), torch.arange(16.0)[None]
    step = sf.compile(sf.make_step(lambda m, x: m(x), optim.sgd(1.0)), "xla")
    first = step.init(Net(block, w=nn.Parameter(w)))
    (second, metrics), (again, _) = step(first, x), step(first, x)
    third, _ = step(second, x)
    gradient = (w - second.params["w"].cpu()).round()
    assert sorted(gradient.tolist()) == list(range(16))
    assert metrics["loss"].item() == pytest.approx((gradient @ w).item(), abs=1e-3)
    assert again.params["w"].cpu().equal(second.params["w"].cpu())
    assert not (second.params["w"].cpu() - third.params["w"].cpu()).round().equal(gradient)


def test_a_module_comes_back_on_the_host_with_its_weights_tied():
    model, loss_fn, _ = ZOO["tied"]()
    module = sf.to_module(sf.compile(sf.make_step(loss_fn, optim.sgd()), "xla").init(model))
    assert_near(dict(module.named_parameters()), dict(model.named_parameters()))


def measured(model, batch):
    errors = (model(batch[0]) - batch[1]).square().sum(1)
    worst = errors.nan_to_num(0).max()  # as XLA's max() passes over a NaN
    metrics = {"worst": sf.Max(worst), "rows": sf.Sum(len(errors))}
    return sf.Loss(errors.sum(), len(errors), metrics)


def plain(grads=lambda grads: grads, optimizer=None):
    stack = sf.accumulate(grads(sf.grad(measured)), 2)
    return sf.skip_nonfinite(sf.optimize(stack, optimizer or optim.adam(0.05)))


class Damped:
    """Its state is handed on as another tensor in the same memory."""

    def init(self, params):
        return {"factor": torch.tensor(0.5)}

    def update(self, grads, opt_state, params, count):
        factor = opt_state["factor"].detach()
        return {name: factor * grad for name, grad in grads.items()}, {"factor": factor}


STACKS = {
    "drop_nonfinite": lambda: plain(sf.drop_nonfinite),
    "split_on_oom": lambda: plain(sf.split_on_oom),
    "clip_per_example": lambda: plain(lambda grads: sf.clip_per_example(grads, 0.5)),
    "ema": lambda: sf.ema(plain(), 0.9),
    "prune": lambda: sf.prune(plain(), 0.5),
    "project": lambda: sf.project(plain(), lambda p: {k: x.clamp(-0.3, 0.3) for k, x in p.items()}),
    "skip_spikes": lambda: sf.skip_spikes(plain(), limit=50.0),
    "accumulate_calls": lambda: sf.skip_nonfinite(
        sf.accumulate_calls(sf.optimize(sf.grad(measured), optim.adam(0.05)), 2)
    ),
    "report_norms": lambda: sf.report_norms(plain()),
    "derive": lambda: sf.derive(plain(), lambda m: {"root": m["loss"].sqrt()}),
    "own optimizer": lambda: plain(optimizer=optim.chain(Damped(), optim.sgd(0.1))),
    "groups": lambda: plain(optimizer=optim.groups({"*.bias": optim.sgd(0.1)}, optim.adamw())),
}


@pytest.mark.parametrize("name", STACKS)
def test_each_combinator_is_one_graph_with_eagers_numbers(name):
    step, model, batches = STACKS[name](), mlp(), [pairs() for _ in range(5)]
    batches[2][0][0, 0] = torch.nan
    compiled = sf.compile(step, "xla", donate=True)
    state, history = run(compiled, compiled.init(model, seed=0), batches)
    expected, wanted = run(step, step.init(model, seed=0), batches)
    assert_near(state._fetched(), expected, equal_nan=True, **CLOSE)
    assert_near(on_host(history), wanted, equal_nan=True, **CLOSE)


def test_from_torch_is_right_and_says_that_it_reads_on_the_host():
    model, batches = mlp(), [pairs() for _ in range(3)]
    step = sf.compile(sf.make_step(mse, optim.from_torch(torch.optim.NAdam, lr=0.05)), "xla")
    with pytest.warns(sf.StepfnWarning, match="more than one graph"):
        state, _ = run(step, step.init(model), batches)
    expected, _ = plain_loop(model, mse, batches, lambda p: torch.optim.NAdam(p, 0.05))
    assert_holds(state._fetched(), expected, **CLOSE)


def test_terms_are_counted_over_the_whole_batch():
    step, batch = test_terms.build(microbatches=2), test_terms.sentences()
    compiled = sf.compile(step, "xla")
    state, metrics = compiled(compiled.init(test_terms.MODEL, 0), batch)
    assert_near((state._fetched(), on_host(metrics)), step(step.init(test_terms.MODEL, 0), batch))


def test_a_stack_of_models():
    member, models, batch = sf.make_step(mse, optim.adam(0.1)), [mlp(), mlp()], pairs()
    first = sf.compile(member, "xla")
    state, _ = sf.compile(sf.vmap(member), "xla")(sf.stack(map(first.init, models)), batch)
    for found, model in zip(sf.unstack(state._fetched()), models, strict=True):
        expected, _ = plain_loop(model, mse, [batch], lambda p: torch.optim.Adam(p, 0.1))
        assert_holds(found, expected, **CLOSE)


def test_a_checkpointed_block_draws_the_same_dropout_again():
    def block(self, x):
        return checkpoint(lambda x: F.dropout(x * self.w).square(), x, use_reentrant=False)

    step = sf.compile(sf.make_step(lambda m, x: sf.Loss(m(x).sum(), 1), optim.sgd(1.0)), "xla")
    state, metrics = step(step.init(Net(block, w=nn.Parameter(torch.ones(64)))), torch.ones(1, 64))
    gradient = 1 - state.params["w"].cpu()  # of (2w)^2 where it is kept, which is 8
    assert set(gradient.tolist()) == {0, 8}
    assert gradient.sum() == 2 * metrics["loss"].cpu()


@pytest.mark.parametrize("rows", [1, 2, 5, 8])
@pytest.mark.parametrize("microbatches", [1, 3])
def test_a_batch_of_any_size_falls_over_the_devices(rows, microbatches):
    def loss_fn(model, batch):
        logits = model(batch["x"]) + batch["shift"]
        total = F.cross_entropy(logits, batch["y"], reduction="sum")
        return sf.Loss(total, (batch["y"] != -100).sum())

    model, y = mlp(), torch.tensor([0, -100, -100, -100, 1, 0, 1, 1])[:rows]
    batch = {"x": torch.randn(rows, 4), "y": y, "shift": t(1, 2)}
    step = sf.compile(sf.make_step(loss_fn, optim.sgd(1.0), microbatches=microbatches), "xla")
    state, _ = step(step.init(model), {**batch, "shift": sf.Shared(t(1, 2))})
    expected, _ = plain_loop(model, loss_fn, [batch], lambda p: torch.optim.SGD(p, 1.0))
    assert_holds(state._fetched(), expected, **CLOSE)
