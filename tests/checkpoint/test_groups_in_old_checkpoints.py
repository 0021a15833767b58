"""`tests/checkpoint_groups` was written by commit 3a11a27, which keyed a group by its patterns.

It holds `trained(UNNAMED)`, and must never change.
"""

from pathlib import Path

import pytest
import torch
from torch import nn

import stepfn as sf
from stepfn import optim

PATH = Path(__file__).parents[1] / "checkpoint_groups"
LISTED = tuple(f"{layer}.layer_with_a_long_name.bias" for layer in (1, 2, 3))


def step_with(first, listed, inner):
    nested = optim.groups({**inner(optim.lion(0.1))}, default=optim.from_torch(torch.optim.NAdam))
    groups = {**first(optim.adam(0.1)), **listed(optim.sgd(0.1, 0.9)), "*weight": nested}
    return sf.make_step(lambda model, x: model(x).square().mean(), optim.groups(groups), clip=1.0)


def keyed(patterns, name=None):
    return lambda optimizer: {name: (patterns, optimizer)} if name else {patterns: optimizer}


UNNAMED = keyed("0.*"), keyed(LISTED), keyed("[12].*")
NAMED = keyed("0.*", "stem"), keyed(LISTED, "biases"), keyed("[12].*", "middle")


def first_state(step):
    model = nn.Sequential(nn.Linear(2, 2), *[nn.Sequential() for _ in range(3)])
    for block in model[1:]:
        block.add_module("layer_with_a_long_name", nn.Linear(2, 2))
    for index, param in enumerate(model.parameters()):
        param.data = (torch.arange(param.numel()) + index).sin().view_as(param)
    return step.init(model, seed=0)


def trained(keys):
    state = first_state(step := step_with(*keys))
    for _ in range(3):
        state, _ = step(state, torch.eye(2))
    return state


@pytest.mark.parametrize(
    ("keys", "names"), [(UNNAMED, ["0", "group1", "weight"]), (NAMED, ["stem", "biases", "weight"])]
)
def test_it_opens_whole_under_the_new_names(keys, names):
    loaded, expected = sf.load(PATH, like=first_state(step_with(*keys))), trained(keys)
    assert list(loaded.opt_state[1]) == names
    torch.testing.assert_close(loaded.opt_state, expected.opt_state)
    torch.testing.assert_close(loaded.params, expected.params)
