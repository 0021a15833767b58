"""Steps that together have every combinator and optimizer, each with a model and its batches."""

import copy

import torch
from torch import nn

import padded
import players
import stepfn as sf
import strategies
from stepfn import optim
from strategies import GRAD_LAYERS, OPTIMIZERS, Stack
from support import if_exhaustive, mse
from zoo import mlp, pairs


def stack(grad_layers=(), step_layers=(), optimizer="sgd", policy="fp32"):
    grads = [name for name in GRAD_LAYERS if name in {*grad_layers, "precision", "accumulate"}]
    steps = ["skip_nonfinite", *step_layers]
    return Stack(grads, steps, optimizer, "warmup", 0.5, policy, None, 2, True, False).build()


def masked():
    x, y = torch.randn(2, 4, 4, 3)
    return {"x": x, "y": y, "mask": torch.rand(4, 4) < 0.8}


def layered(*layers, **options):
    model = strategies.Net(3, ["layer_norm"], frozen=True, tied=True)
    return stack(*layers, **options), model, masked


def game():
    critic, generator = players.parts()
    step = sf.sequence(critic=sf.repeat(critic, 2), generator=sf.every(generator, 2))
    return step, players.players(), players.samples


def teacher():
    model = nn.ModuleDict({"student": mlp(nn.BatchNorm1d(5))})
    model["teacher"] = copy.deepcopy(model["student"]).requires_grad_(False)
    step = sf.make_step(lambda m, b: mse(m["student"], b), optim.sgd(torch.tensor(0.1)))
    return sf.track(step, "student", "teacher", 0.5, every=2), model, pairs


def scanned():
    step = sf.scan(sf.make_step(mse, optim.sgd(0.1)))
    return step, mlp(), lambda: (torch.randn(2, 6, 4), torch.randn(2, 6, 2))


def marked_unused():
    def unused(inner, state, batch):
        grads = inner(state, batch)
        return grads.replace(used={name: "bias" not in name for name in grads.sums})

    return sf.optimize(sf.wrap(sf.grad(mse), unused), optim.sgd(0.1)), mlp(), pairs


def fused():
    step = sf.make_step(padded.loss_fn, optim.master_weights(optim.sgd(rates(), 0.9)), head="head")
    return step, padded.Model(), lambda: padded.tokens(5, 2, 4)


def per_token():
    step = sf.make_step(padded.policy_loss, optim.sgd(0.1), head="head")
    return step, padded.Model(), lambda: padded.tokens(5, 2, 4)


def rates():
    scheduler = torch.optim.lr_scheduler.StepLR(torch.optim.SGD([torch.zeros(1)], 0.1), 2, 0.5)
    return optim.from_scheduler(scheduler, 5)


CASES = {
    "fused_head": fused,
    "per_token": per_token,
    "dropping": lambda: layered(["wrap", "drop_nonfinite", "split_on_oom", "all_reduce"]),
    "per_example": lambda: layered(["clip_per_example", "with_totals"]),
    "windows": lambda: layered([], ["accumulate_calls", "wrap", "derive", "skip_if", "ema"]),
    "weights": lambda: layered([], ["project", "prune", "report_norms", "skip_spikes"]),
    **{name: lambda name=name: layered(optimizer=name) for name in OPTIMIZERS},
    "game": game,
    "teacher": teacher,
    "scan": scanned,
    "marked_unused": marked_unused,
}
# One of each kind of update is compiled. The arithmetic of the others is the same uncompiled.
UNCOMPILED = {*OPTIMIZERS, "marked_unused"} - {
    "adamw",
    "muon",
    *if_exhaustive("adafactor", "groups"),
}
