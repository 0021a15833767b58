"""Generated models, batches, splits and stacks.

A new combinator or optimizer joins the law tests through `GRAD_LAYERS`, `STEP_LAYERS` or
`OPTIMIZERS`.
"""

from itertools import pairwise
from typing import NamedTuple

import torch
from hypothesis import strategies as st
from torch import nn

import stepfn as sf
from optim_support import (
    Lion,
    decay_only_weights,
    muon_and_sgd,
    torch_decay_only_weights,
    torch_muon_and_sgd,
)
from stepfn import optim

OPTIMIZERS = {
    "sgd": (optim.sgd, torch.optim.SGD, {"lr": 0.1}),
    "nesterov": (optim.sgd, torch.optim.SGD, {"lr": 0.1, "momentum": 0.9, "nesterov": True}),
    "adam": (optim.adam, torch.optim.Adam, {"lr": 0.01, "eps": 1e-3, "weight_decay": 0.1}),
    "adamw": (optim.adamw, torch.optim.AdamW, {"lr": 0.01, "eps": 1e-3, "amsgrad": True}),
    "adagrad": (optim.adagrad, torch.optim.Adagrad, {"lr": 0.01, "eps": 1e-3, "lr_decay": 0.1}),
    "rmsprop": (optim.rmsprop, torch.optim.RMSprop, {"lr": 0.01, "eps": 1e-3, "momentum": 0.5}),
    "adafactor": (optim.adafactor, torch.optim.Adafactor, {"lr": 0.01, "eps": (1e-3, 1e-3)}),
    # A bias before a BatchNorm has rounding noise for a gradient, and Lion follows even its sign.
    # So here only the decay is large enough to compare.
    "lion": (optim.lion, Lion, {"lr": 1e-8, "weight_decay": 1e6}),
    "muon": (muon_and_sgd, torch_muon_and_sgd, {"lr": 0.01}),
    "groups": (decay_only_weights, torch_decay_only_weights, {"lr": 0.01, "eps": 1e-3}),
}
SCHEDULES = {
    "constant": lambda lr: lr,
    "warmup": lambda lr: optim.warmup(optim.cosine(lr, 5), 2),
    "linear": lambda lr: optim.linear(lr, 0, 5),
    "step_decay": lambda lr: optim.step_decay(lr, 1, 0.5),
}


def through(inner, state, batch):
    return inner(state, batch)


def rewrite_sums(inner, state, batch):
    grads = inner(state, batch)
    return grads.replace(sums=grads.sums, used=grads.used)


def count_rows(batch):
    return {"rows": len(batch["x"])}


def clamp(params):
    return {name: param.clamp(-0.4, 0.4) for name, param in params.items()}


# A stack that is not `active` has settings that leave the plain loop's numbers as they are.
GRAD_LAYERS = {
    "precision": lambda grads, stack: sf.precision(grads, stack.policy, stack.loss_scale),
    "wrap": lambda grads, stack: sf.wrap(grads, rewrite_sums),
    "clip_per_example": lambda grads, stack: sf.clip_per_example(
        grads, 0.5 if stack.active else 1e9, vectorize=stack.microbatches % 3 > 0
    ),
    "drop_nonfinite": lambda grads, stack: sf.drop_nonfinite(grads),
    "split_on_oom": lambda grads, stack: sf.split_on_oom(grads),
    "accumulate": lambda grads, stack: sf.accumulate(grads, stack.microbatches),
    "all_reduce": lambda grads, stack: (
        sf.all_reduce(grads) if stack.clip else sf.shard(grads, "params")
    ),
    "with_totals": lambda grads, stack: sf.with_totals(grads, count_rows),
    "add_noise": lambda grads, stack: sf.add_noise(grads, 0.1) if stack.noisy else grads,
}
ANYWHERE = ["precision", "wrap"]  # The other gradient layers stand in the order above.
STEP_LAYERS = {
    "skip_nonfinite": lambda step, stack: sf.skip_nonfinite(step),
    "wrap": lambda step, stack: sf.wrap(step, through),
    "accumulate_calls": lambda step, stack: sf.accumulate_calls(step, stack.calls),
    "derive": lambda step, stack: sf.derive(step, lambda m: {"large": 1 - m["small"]}),
    "ema": lambda step, stack: sf.ema(step, 0.5, buffers=stack.microbatches % 2 == 0),
    "project": lambda step, stack: sf.project(step, clamp if stack.active else dict),
    "prune": lambda step, stack: sf.prune(step, 0.3 * stack.active, every=2, cumulative=False),
    "report_norms": lambda step, stack: sf.report_norms(step),
    "skip_if": lambda step, stack: sf.skip_if(
        step, lambda m: m["worst"] > (9 if stack.active else torch.inf)
    ),
    "skip_spikes": lambda step, stack: sf.skip_spikes(
        step, "grad_norm", sigmas=1.0, window=2 if stack.active else 99
    ),
}


class Net(nn.Module):
    def __init__(self, width, kinds, frozen, tied):
        super().__init__()
        makers = {
            "linear": lambda: nn.Linear(width, width),
            "tanh": nn.Tanh,
            "layer_norm": lambda: nn.LayerNorm(width),
            "batch_norm": lambda: nn.BatchNorm1d(width),
            "dropout": lambda: nn.Dropout(0.4),
        }
        self.first, self.last = nn.Linear(3, width), nn.Linear(width, 3)
        self.body = nn.Sequential(*(makers[kind]() for kind in kinds))
        self.mix, self.unused = nn.Linear(width, width), nn.Linear(2, 2)
        self.again = self.mix if tied else nn.Identity()
        self.first.bias.requires_grad_(not frozen)

    def forward(self, x):
        hidden = self.body(self.mix(self.first(x)).flatten(0, 1))
        return self.last(self.again(hidden)).view(x.shape)


def loss_fn(model, batch):
    """A mean over unmasked positions, which is NaN if there are none."""
    errors, mask = (model(batch["x"]) - batch["y"]).square().mean(-1), batch["mask"]
    count = mask.sum()
    small = ((errors < 1) * mask).sum() / count
    metrics = {"small": small, "positions": sf.Sum(count), "worst": sf.Max((errors * mask).max())}
    return sf.Loss.from_mean((errors * mask).sum() / count, count, metrics)


@st.composite
def models(draw, *, dropout=True, batch_norm=True, dtype=torch.float32):
    kinds = ["linear", "tanh", "layer_norm"] + ["dropout"] * dropout + ["batch_norm"] * batch_norm
    layers = draw(st.lists(st.sampled_from(kinds), max_size=3))
    width, frozen, tied = draw(st.sampled_from([3, 17])), draw(st.booleans()), draw(st.booleans())
    torch.manual_seed(draw(st.integers(0, 99)))
    return Net(width, layers, frozen, tied).to(dtype)


@st.composite
def batches(draw, *, sizes=(1, 7), dtype=torch.float32, may_be_empty=True):
    lengths = draw(st.lists(st.integers(0, 4), min_size=sizes[0], max_size=sizes[1]))
    lengths[0] = max(lengths[0], not may_be_empty)
    generator = torch.Generator().manual_seed(draw(st.integers(0, 99)))
    x, y = torch.randn(2, len(lengths), 4, 3, generator=generator, dtype=dtype)
    return {"x": x, "y": y, "mask": torch.arange(4) < torch.tensor(lengths)[:, None]}


@st.composite
def splits(draw, batch):
    """The batch as microbatches of any sizes, empty ones among them."""
    size = len(batch["x"])
    cuts = [0, *sorted(draw(st.lists(st.integers(0, size), max_size=4))), size]
    parts = [{k: v[a:b] for k, v in batch.items()} for a, b in pairwise(cuts)]
    return sf.Microbatches(draw(st.permutations(parts + [None] * draw(st.integers(0, 1)))))


def poisoned(batch, value):
    x, mask = batch["x"].clone(), batch["mask"].clone()
    x[:, 0, 0], mask[:, 0] = value, True
    return {**batch, "x": x, "mask": mask}


class Stack(NamedTuple):
    grad_layers: list
    step_layers: list
    optimizer: str
    schedule: str
    clip: float | None
    policy: str
    loss_scale: object
    microbatches: int
    active: bool
    noisy: bool

    @property
    def calls(self):
        """How many make one update."""
        return 2 if self.active and "accumulate_calls" in self.step_layers else 1

    def suits(self, model):
        coupled = any(isinstance(module, nn.BatchNorm1d) for module in model.modules())
        return not (coupled and "clip_per_example" in self.grad_layers)

    def build(self, loss=loss_fn):
        grads = sf.grad(loss)
        for name in self.grad_layers:
            grads = GRAD_LAYERS[name](grads, self)
        return self.around(grads)

    def around(self, grads):
        ours, _, options = OPTIMIZERS[self.optimizer]
        optimizer = ours(**{**options, "lr": SCHEDULES[self.schedule](options["lr"])})
        if self.clip:
            optimizer = optim.chain(optim.clip_by_global_norm(self.clip), optimizer)
        step = sf.optimize(grads, optimizer)
        for name in self.step_layers:
            step = STEP_LAYERS[name](step, self)
        return step


def _some(names, always, most):
    others = st.sets(st.sampled_from([name for name in names if name not in always]), max_size=most)
    return others.map(lambda chosen: [name for name in names if name in {*always, *chosen}])


@st.composite
def _grad_layers(draw):
    names = draw(_some(GRAD_LAYERS, ["precision", "accumulate", "all_reduce"], 4))
    order = [name for name in names if name not in ANYWHERE]
    for name in [name for name in names if name in ANYWHERE]:
        order.insert(draw(st.integers(0, len(order))), name)
    return order


def _is_legal(stack):
    whole_step = {"with_totals", "add_noise"} & set(stack.grad_layers)
    return not (whole_step and "accumulate_calls" in stack.step_layers)


def stacks(**fixed):
    scales = [None, 8.0, sf.DynamicScale(64, growth_interval=2, hysteresis=2)]
    fields = {
        "grad_layers": _grad_layers(),
        "step_layers": _some(STEP_LAYERS, ["skip_nonfinite"], 4).flatmap(st.permutations),
        "active": st.just(True),
        "noisy": st.just(True),
        "optimizer": st.sampled_from(list(OPTIMIZERS)),
        "schedule": st.sampled_from(list(SCHEDULES)),
        "clip": st.sampled_from([None, 0.5]),
        "policy": st.sampled_from(["fp32", "bf16", "fp16"]),
        "loss_scale": st.sampled_from(scales),
        "microbatches": st.integers(1, 9),
    }
    fields.update({name: st.just(value) for name, value in fixed.items()})
    return st.builds(Stack, **fields).filter(_is_legal)
