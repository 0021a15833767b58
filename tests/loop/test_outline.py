"""The model's structure, as `fit` prints it."""

import pytest
import torch
from torch import nn

import stepfn as sf
from stepfn import optim


@pytest.fixture
def printed(capsys):
    def lines(model):
        step = sf.make_step(lambda model, x: x.sum(), optim.sgd())
        sf.fit(step, step.init(model), [None], max_updates=0)
        return capsys.readouterr().out.partition(" frozen\n")[2].splitlines()

    return lines


def test_neighbours_that_are_alike_share_a_line(printed):
    blocks = nn.ModuleList(nn.Sequential(nn.Linear(3, 3), nn.ReLU()) for _ in range(100))
    assert printed(nn.ModuleDict({"blocks": blocks, "head": nn.Linear(3, 2)})) == [
        "  blocks: ModuleList, 1,200 parameters",
        "    0 to 99 (100 alike): Sequential, 12 parameters",
        "      0: Linear, 12 parameters",
        "      1: ReLU",
        "  head: Linear, 8 parameters",
    ]


def test_a_large_model_loses_its_deepest_levels_and_then_its_last_lines(printed):
    layers = nn.Sequential(*(nn.Linear(1, n) for n in range(1, 31)))
    assert printed(nn.ModuleDict({"layers": layers})) == ["  layers: Sequential, 930 parameters"]
    assert printed(layers)[18:] == ["  18: Linear, 38 parameters", "  and 11 more"]


def test_a_pytree_shows_its_shapes(printed):
    model = {"b": torch.zeros(3), "w": torch.zeros(2, 3)}
    assert printed(model) == ["  b: shape (3,)", "  w: shape (2, 3)"]


def test_a_repr_that_reads_values_does_no_harm(printed):
    class Gate(nn.PReLU):
        def extra_repr(self):
            return f"{self.weight[0].item()}"

    assert printed(nn.Sequential(Gate(2))) == ["  0: Gate, 2 parameters"]
