"""References in plain PyTorch, and comparisons."""

import copy
import importlib
import os
import sys
from contextlib import ExitStack, contextmanager
from unittest import mock

import pytest
import torch
from torch.utils import _pytree as pytree

import stepfn as sf
from stepfn.tensors import ops
from stepfn_backends.inductor.backend import Inductor
from stepfn_backends.tracing import dynamo

# "blind" is eager with no value readable on the host, which takes the code paths of a GPU.
# "recorded" is the inductor backend, tracing and all, short of generating kernels.
# "aot_eager" is that in stages, as for a step that cannot be one graph.
# "staged" is that as on a GPU: blind, with forward and backward compiled apart.
CPU_BACKENDS = ["eager", "blind", "aot_eager"]
COMPILING_BACKENDS = ["aot_eager", "staged", "recorded", "inductor"]
_REAL_NAMES = {"blind": "eager", **dict.fromkeys(COMPILING_BACKENDS, "inductor")}


EXHAUSTIVE = bool(os.environ.get("STEPFN_EXHAUSTIVE"))
exhaustive = pytest.mark.skipif(not EXHAUSTIVE, reason="runs with STEPFN_EXHAUSTIVE=1")


def if_exhaustive(*cases):
    """Costly cases whose paths other tests take too."""
    return cases if EXHAUSTIVE else ()


def library(name):
    """Another project's module. If it does not import with this torch, the test is skipped."""
    try:
        return importlib.import_module(name)
    except Exception as error:
        if torch.__version__.startswith("2.13"):  # with which all of them do
            raise
        pytest.skip(f"{name} cannot be imported: {error}")


def on(*backends, seldom=()):
    return pytest.mark.parametrize("backend", backends + if_exhaustive(*seldom), indirect=True)


@contextmanager
def running_on(name):
    with ExitStack() as stack:
        if name in ("blind", "staged"):
            stack.enter_context(mock.patch.object(ops, "HOST_DEVICES", set()))
        if name in ("aot_eager", "staged", "recorded"):
            stack.enter_context(mock.patch.object(Inductor, "compiler", "aot_eager"))
        if name == "staged":
            stack.enter_context(mock.patch.object(dynamo, "CAN_TRACE_AUTOGRAD", False))
        if name == "aot_eager":
            stack.enter_context(mock.patch.object(Inductor, "records", False))
        yield _REAL_NAMES.get(name, name)


def miscompiling():
    """A compiler in whose kernels a tanh has no gradient."""
    compile_graph = dynamo.compile_graph

    def wrong(compiler, graph, *rest):
        twin = copy.deepcopy(graph)
        for node in twin.graph.nodes:
            if "tanh" in str(node.target):
                node.op, node.target = "call_function", flat_tanh
        twin.recompile()
        return compile_graph(compiler, twin, *rest)

    return mock.patch.object(dynamo, "compile_graph", wrong)


def flat_tanh(x):
    return x.detach().tanh() + 0 * x


def t(*values):
    return torch.tensor(values, dtype=torch.float32)


def weight(value=0.0):
    return {"w": torch.tensor(value)}


def dot(model, x):
    """The sum of w * x, weighted by the count of x."""
    return sf.Loss((model["w"] * x).sum(), weight=len(x))


def mse(model, batch):
    return (model(batch[0]) - batch[1]).square().mean()


def run(step, state, batches):
    history = []
    for batch in batches:
        state, metrics = step(state, batch)
        history.append(metrics)
    return state, history


def plain_loop(model, loss_fn, batches, make_optimizer, *, clip=None, autocast=None):
    """Train a copy of the model as the PyTorch tutorials do. Returns it and its losses."""
    model, losses = copy.deepcopy(model), []
    optimizer = make_optimizer([p for p in model.parameters() if p.requires_grad])
    device = next(model.parameters()).device.type
    for batch in batches:
        optimizer.zero_grad()
        with torch.autocast(device, autocast, enabled=autocast is not None):
            loss = loss_fn(model, copy.deepcopy(batch))
        loss = loss.total / loss.weight if isinstance(loss, sf.Loss) else loss
        loss.backward()
        for p in model.parameters():
            if p.grad is not None and p.grad.is_sparse:
                p.grad = p.grad.to_dense()
        if clip is not None:
            torch.nn.utils.clip_grad_norm_(model.parameters(), clip)
        optimizer.step()
        losses.append(loss.item())
    return model, losses


def values(tree):
    """A copy of every leaf by its path, to compare later."""
    flat, _ = pytree.tree_flatten_with_path(tree)
    return {pytree.keystr(path): x.detach().clone() for path, x in flat if torch.is_tensor(x)}


def assert_same(actual, expected):
    torch.testing.assert_close(values(actual), values(expected), rtol=0, atol=0, equal_nan=True)


def assert_near(actual, expected, **tolerances):
    torch.testing.assert_close(values(actual), values(expected), **tolerances)


def assert_holds(state, module, **tolerances):
    """The state has the module's parameters and buffers."""
    expected = {**dict(module.named_parameters()), **dict(module.named_buffers())}
    assert_near({**state.params, **state.buffers}, expected, **tolerances)


def graphs_compiled():
    """By Dynamo's own count, and by torch_xla's."""
    xla = sys.modules.get("torch_xla.debug.metrics")
    by_xla = (xla and xla.counter_value("UncachedCompile")) or 0
    return torch._dynamo.utils.counters["stats"]["unique_graphs"] + by_xla
