"""The loss on a fused head as a GPU compiles it, here on the CPU, where it has values."""

import functools
from unittest import mock

import pytest
import torch
import torch.nn.functional as F

import stepfn as sf
from heads import V, flat, picked, small_chunks, train, with_head  # noqa: F401
from padded import Model, policy_loss, tokens
from stepfn.logits import kernels
from support import on

pytestmark = pytest.mark.compile


@pytest.fixture(autouse=True)
def compiled():
    """By their keys, the programs that have been compiled, or `None` for those that have failed."""
    with mock.patch.multiple(kernels, _DEVICES={"cpu"}, _LEAST_ELEMENTS=0, _compiled={}):
        yield kernels._compiled


def using(compiler):
    return mock.patch.object(torch, "compile", functools.partial(torch.compile, backend=compiler))


LOSSES = {
    "smoothed": lambda x, y: flat(x / 2, y, label_smoothing=0.1, weight=torch.linspace(1, 2, V)),
    "picked": lambda x, y: -picked(x.float().log_softmax(-1), y).mean(),
    "soft": lambda x, y: F.kl_div(x.log_softmax(-1), (x.detach() * 2).softmax(-1), reduction="sum"),
    "accuracy": lambda x, y: flat(x, y) * (1 + (x.argmax(-1) == y).float().mean()),
}


@pytest.mark.parametrize("name", LOSSES)
def test_it_gives_the_plain_loops_numbers_for_any_count_of_rows(name, compiled):
    with using("aot_eager"):
        train(Model(), with_head(LOSSES[name]), "eager", batches=[tokens(7, 3, 5), tokens(9, 14)])
    assert compiled and all(compiled.values())


def test_with_inductors_kernels_in_bf16(compiled):
    train(Model(), with_head(flat), "eager", precision="bf16", rtol=2e-2, atol=2e-3)
    assert compiled and all(compiled.values())


@on("aot_eager", "eager")
def test_a_users_function_is_compiled_only_in_a_compiled_step(backend, compiled):
    with using("aot_eager"):
        train(Model(), policy_loss, backend)
    others = 1  # the argmax of its metric
    assert len(compiled) == others + (backend != "eager") and all(compiled.values())


def without_a_gradient(graph, inputs):
    return lambda *args: [x.detach() + 0 * x for x in graph(*args)]


def missing(graph, inputs):
    raise RuntimeError("no Triton")


@pytest.mark.parametrize(
    ("compiler", "cause"),
    [(without_a_gradient, "a different result"), (missing, "BackendCompiler")],
)
def test_kernels_that_fail_or_are_wrong_are_left_out_with_one_warning(compiler, cause):
    with using(compiler), pytest.warns(sf.StepfnWarning, match=cause) as caught:
        train(Model(), with_head(flat), "eager")
    assert sum(x.category is sf.StepfnWarning for x in caught) == 1


def test_a_fault_of_the_loss_raises_as_itself():
    with using("aot_eager"), pytest.raises(IndexError, match="out of bounds"):
        train(Model(), with_head(lambda x, y: flat(x, y.abs() + V)), "eager")
