"""Python values that a loss may read, each with a way to change it between two calls."""

import collections
import contextvars
import enum
from types import SimpleNamespace

import numpy as np
import torch
from torch import nn


class Mode(enum.Enum):
    ONE, TWO = 1.0, 2.0


class DoubledInTraining(nn.Module):
    def forward(self, x):
        return 2 * x if self.training else x


def changing(device="cpu"):
    """By name, a function that gives a factor and one that changes it. Each is new."""

    class Settings:
        shared = shadowed = 1.0

    own, space, tags = Settings(), SimpleNamespace(a=1.0, mode=Mode.ONE), set()
    window, table, array = collections.deque([1.0], 1), {"gain": 1.0}, np.ones(1, np.float32)
    variable, tensor = contextvars.ContextVar("gain", default=1.0), torch.ones((), device=device)
    optimizer = torch.optim.SGD([torch.zeros(1)], 1.0)
    teacher = nn.Sequential(nn.Linear(1, 1), DoubledInTraining()).requires_grad_(False).to(device)
    other = nn.Linear(1, 1).requires_grad_(False).to(device)
    ones = torch.ones(1, device=device)

    def taught():
        return teacher(ones).sum()

    def setting(*args):
        return lambda: setattr(*args)

    return {
        "a class": (lambda: own.shared, setting(Settings, "shared", 2.0)),
        "an instance over its class": (lambda: own.shadowed, setting(own, "shadowed", 2.0)),
        "a missing attribute": (lambda: getattr(space, "b", 1.0), setting(space, "b", 2.0)),
        "an enum": (lambda: space.mode.value, setting(space, "mode", Mode.TWO)),
        "a set": (lambda: 2.0 if "kl" in tags else 1.0, lambda: tags.add("kl")),
        "a deque": (lambda: window[-1], lambda: window.append(2.0)),
        "under no_grad": (torch.no_grad()(lambda: table["gain"]), lambda: table.update(gain=2.0)),
        "an optimizer's rate": (
            lambda: optimizer.param_groups[0]["lr"],
            lambda: optimizer.param_groups[0].update(lr=2.0),
        ),
        "a tensor in place": (lambda: tensor, lambda: tensor.fill_(2)),
        "a tensor's item": (lambda: tensor.item(), lambda: tensor.fill_(2)),
        "an array": (lambda: float(array[0]), lambda: array.fill(2)),
        "a context variable": (variable.get, lambda: variable.set(2.0)),
        "a teacher's eval()": (taught, teacher.eval),
        "a teacher's new weights": (
            taught,
            lambda: teacher[0].load_state_dict(other.state_dict(), assign=True),
        ),
        "a teacher's first hook": (
            taught,
            lambda: teacher[0].register_forward_hook(lambda _, __, output: 2 * output),
        ),
    }


# Dynamo cannot vouch for these, so no graph is made of a step that reads one.
UNTRACED = {"a tensor's item", "an array", "a context variable"}
