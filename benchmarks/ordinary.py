"""Twelve ordinary small steps, each of which should be one graph. `small` races them."""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

import stepfn as sf

LR = 1e-3
Pair = tuple[Tensor, Tensor]
Case = tuple[sf.Step, nn.Module, Any]  # with a batch


def network(dropout: float = 0, inputs: int = 8, outputs: int = 4) -> nn.Module:
    torch.manual_seed(0)
    hidden: list[nn.Module] = [nn.Linear(inputs, 64), nn.Tanh(), nn.Linear(64, 64), nn.Tanh()]
    return nn.Sequential(*hidden, *[nn.Dropout(dropout)] * bool(dropout), nn.Linear(64, outputs))


def mse(model: nn.Module, batch: Pair) -> Tensor:
    return F.mse_loss(model(batch[0]), batch[1])


def step_with(lr: Any = LR, loss_fn: Any = mse, **options: Any) -> sf.Step:
    return sf.make_step(loss_fn, sf.optim.adam(lr), clip=1.0, **options)


def case(step: sf.Step, model: nn.Module | None = None) -> Case:
    return step, model or network(), (torch.randn(32, 8), torch.randn(32, 4))


class StraightThrough(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor) -> Tensor:
        return x.round()

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> Tensor:
        return grads[0]


def rounded(model: nn.Module, batch: Pair) -> Tensor:
    function: Any = StraightThrough
    return F.mse_loss(function.apply(model(batch[0])), batch[1])


def recomputed(model: nn.Module, batch: Pair) -> Tensor:
    return F.mse_loss(checkpoint(model, batch[0], use_reentrant=False), batch[1])


def residual(model: nn.Module, batch: Pair) -> Tensor:
    """Of a differential equation, as a physics-informed network has it."""
    points = batch[0].clone().requires_grad_()
    (slope,) = torch.autograd.grad(model(points).sum(), points, create_graph=True)
    (curvature,) = torch.autograd.grad(slope[:, 0].sum(), points, create_graph=True)
    return (curvature[:, 0] + slope[:, 1]).square().mean()


def policy_gradient(model: nn.Module, batch: Pair) -> Tensor:
    policy: Any = torch.distributions.Categorical(logits=model(batch[0]))
    loss: Tensor = -(policy.log_prob(batch[1].argmax(1)) + policy.entropy()).mean()
    return loss


def recurrent(model: nn.Module, batch: Pair) -> Tensor:
    return F.mse_loss(model(batch[0].view(4, 8, 8))[0].flatten(0, 1), batch[1])


def delayed_actor() -> Case:
    def critic(nets: Any, batch: Pair) -> Any:
        return nets.q(torch.cat(batch, 1)).square().mean()

    def actor(nets: Any, batch: Pair) -> Any:
        return -nets.q(torch.cat([batch[0], nets.pi(batch[0])], 1)).mean()

    step = sf.sequence(
        critic=step_with(loss_fn=critic, wrt="q.*"),
        actor=sf.every(step_with(loss_fn=actor, wrt="pi.*"), 2),
    )
    return case(step, nn.ModuleDict({"q": network(inputs=12, outputs=1), "pi": network()}))


def llama() -> Case:
    import transformers

    sizes: Any = {"hidden_size": 32, "intermediate_size": 64, "num_attention_heads": 2}
    config = transformers.LlamaConfig(vocab_size=64, num_hidden_layers=2, **sizes)
    model: Any = transformers.AutoModelForCausalLM.from_config(config)
    step = step_with(loss_fn=lambda model, ids: model(ids, labels=ids, use_cache=False).loss)
    return step, model.train(), torch.randint(64, (4, 16))


CASES: dict[str, Callable[[], Case]] = {
    "mlp": lambda: case(step_with()),
    "bf16": lambda: case(step_with(precision="bf16", microbatches=2)),
    "batchnorm": lambda: case(step_with(), nn.Sequential(nn.BatchNorm1d(8), network())),
    "pinn": lambda: case(step_with(loss_fn=residual)),
    "policy": lambda: case(step_with(loss_fn=policy_gradient)),
    "ema": lambda: case(sf.ema(step_with(), 0.99)),
    "llama": llama,
    "checkpoint": lambda: case(step_with(loss_fn=recomputed)),
    "function": lambda: case(step_with(loss_fn=rounded)),
    "gru": lambda: case(step_with(loss_fn=recurrent), nn.GRU(8, 4)),
    "every": delayed_actor,
    "private": lambda: case(sf.optimize(sf.clip_per_example(sf.grad(mse), 1.0), sf.optim.adam(LR))),
}
