"""A physics-informed network: Adam comes near a solution, and L-BFGS makes it precise.

The equation is -u'' = π² sin(πx), with u(-1) = u(1) = 0. Its solution is sin(πx).
"""

import torch
from torch import Tensor, nn

import stepfn as sf
from stepfn import optim

POINTS = torch.linspace(-1, 1, 64, dtype=torch.float64)[:, None]


def network() -> nn.Module:
    layers = nn.Linear(1, 16), nn.Tanh(), nn.Linear(16, 16), nn.Tanh(), nn.Linear(16, 1)
    return nn.Sequential(*layers).double()


def derivative(u: Tensor, x: Tensor) -> Tensor:
    return torch.autograd.grad(u.sum(), x, create_graph=True)[0]


def loss_fn(model: nn.Module, x: Tensor) -> Tensor:
    u = model(x.requires_grad_())
    residual = derivative(derivative(u, x), x) + torch.pi**2 * torch.sin(torch.pi * x)
    ends: Tensor = model(x.new_tensor([[-1.0], [1.0]]))
    return residual.square().mean() + ends.square().mean()


def train(model: nn.Module, optimizer: optim.Optimizer, updates: int) -> nn.Module:
    step = sf.make_step(loss_fn, optimizer)
    state, _ = sf.fit(step, step.init(model), [POINTS], max_updates=updates)
    trained: nn.Module = sf.to_module(state)
    return trained


def solve(model: nn.Module, adam_updates: int, lbfgs_updates: int) -> tuple[nn.Module, nn.Module]:
    rough = train(model, optim.adam(1e-2), adam_updates)
    return rough, train(rough, optim.lbfgs(line_search_fn="strong_wolfe"), lbfgs_updates)


def error(model: nn.Module) -> float:
    x = torch.linspace(-1, 1, 1001, dtype=torch.float64)[:, None]
    return float((model(x).detach() - torch.sin(torch.pi * x)).abs().max())


def main(adam_updates: int = 200, lbfgs_updates: int = 20) -> dict[str, float]:
    torch.manual_seed(0)
    rough, precise = solve(network(), adam_updates, lbfgs_updates)
    return {"adam": error(rough), "lbfgs": error(precise)}


if __name__ == "__main__":
    print(main())
