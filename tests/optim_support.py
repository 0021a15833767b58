"""What the tests of optimizers share: a problem, and references in plain PyTorch."""

import copy
from contextlib import contextmanager

import torch
from torch import nn

import stepfn as sf
from stepfn import optim
from support import assert_holds, assert_same, mse, run, values
from zoo import Net

TIGHT = {"rtol": 1e-9, "atol": 1e-11}


class Lion(torch.optim.Optimizer):
    def __init__(self, params, lr=1e-4, betas=(0.9, 0.99), weight_decay=0):
        super().__init__(params, {"lr": lr, "betas": betas, "weight_decay": weight_decay})

    @torch.no_grad()
    def step(self):
        for group in self.param_groups:
            beta1, beta2 = group["betas"]
            for p in (p for p in group["params"] if p.grad is not None):
                mean = self.state[p].get("mean", 0)
                sign = (beta1 * mean + (1 - beta1) * p.grad).sign()
                p -= group["lr"] * (sign + group["weight_decay"] * p)
                self.state[p]["mean"] = beta2 * mean + (1 - beta2) * p.grad


class Several:
    """Torch optimizers side by side."""

    def __init__(self, *optimizers):
        self.optimizers = optimizers

    def zero_grad(self):
        for optimizer in self.optimizers:
            optimizer.zero_grad()

    def step(self):
        for optimizer in self.optimizers:
            optimizer.step()


def muon_and_sgd(lr):
    matrices = ("first.weight", "last.weight", "mix.weight", "unused.weight")
    return optim.groups({matrices: optim.muon(lr, eps=1e-3)}, default=optim.sgd(lr))


def torch_muon_and_sgd(params, lr):
    """The model of the laws ends with `mix` and `unused`, after a body of any length."""
    matrices = [p for p in params if p.ndim == 2]
    chosen = matrices[:2] + matrices[-2:]
    rest = [p for p in params if all(p is not matrix for matrix in chosen)]
    return Several(torch.optim.Muon(chosen, lr, eps=1e-3), torch.optim.SGD(rest, lr))


def decay_only_weights(**options):
    return optim.groups({"*.bias": optim.adam(**options)}, default=optim.adamw(**options))


def torch_decay_only_weights(params, **options):
    """A LayerNorm's weight is a vector too, but unlike a bias it starts as ones."""
    biases = [p for p in params if p.ndim == 1 and not (p == 1).all()]
    rest = [p for p in params if all(p is not bias for bias in biases)]
    return torch.optim.AdamW([{"params": rest}, {"params": biases, "weight_decay": 0}], **options)


def problem(dtype=torch.float64, steps=100, bias=True):
    """`side` sits out two steps in three, the first ones among them. One matrix is tall."""
    layers = {"main": nn.Linear(3, 5, bias=bias), "side": nn.Linear(3, 2, bias=bias)}
    data = torch.randn(steps, 4, 8, dtype=dtype)
    batches = [(part[:, :3], part[:, 3:], n % 3 == 2) for n, part in enumerate(data)]
    return Net(None, **layers).to(dtype), batches


def loss_fn(model, batch):
    x, y, side = batch
    return mse(model.main, (x, y)) + (mse(model.side, (x, y[:, :2])) if side else 0)


def lbfgs_loop(model, loss_fn, batches, rates=None, **options):
    """Train a copy of the model with `torch.optim.LBFGS`. Returns it and its losses."""
    model, losses = copy.deepcopy(model), []
    optimizer = torch.optim.LBFGS([p for p in model.parameters() if p.requires_grad], **options)
    for index, batch in enumerate(batches):

        def closure(batch=batch):
            optimizer.zero_grad()
            (loss := loss_fn(model, batch)).backward()
            return loss.detach()

        if rates is not None:
            optimizer.param_groups[0]["lr"] = rates[index]
        losses.append(optimizer.step(closure).item())
    return model, losses


@contextmanager
def one_thread():
    """Muon's tiny bf16 products would spend seconds waiting for a second core that is busy."""
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    try:
        yield
    finally:
        torch.set_num_threads(threads)


@one_thread()
def assert_follows(optimizer, reference, model, batches, backend="eager", **tolerances):
    """Train both ways, with a skip at the start and one midway. `reference` takes the module."""
    step = sf.compile(sf.make_step(loss_fn, optimizer), backend, donate=True)
    state, half = step.init(model), len(batches) // 2
    poison = (batches[0][0] * torch.nan, batches[0][1], True)
    for part in (batches[:half], batches[half:]):
        before = values((state.params, state.opt_state))
        state, _ = step(state, poison)
        assert_same(values((state.params, state.opt_state)), before)
        state, _ = run(step, state, part)

    model = copy.deepcopy(model)
    theirs = reference(model)
    for batch in batches:
        theirs.zero_grad()
        loss_fn(model, batch).backward()
        theirs.step()
    assert_holds(state, model, **(tolerances or TIGHT))
    return state
