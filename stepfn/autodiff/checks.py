"""Checks on a forward pass for what would make a gradient wrong in silence.

Those that cost time run once per loss function and model.
"""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext
from itertools import repeat
from typing import Any

import torch
from torch import Tensor

from stepfn.autodiff.backward import graph_nodes
from stepfn.autodiff.read_only import read_only, written
from stepfn.compat import devices, torch_private
from stepfn.core import TrainState
from stepfn.errors import LossError
from stepfn.model.skeleton import Buffers
from stepfn.tensors import ops
from stepfn.tensors.flat import FlatTree


class PassChecks:
    def __init__(self, owner: object, state: TrainState) -> None:
        self._skeleton = state._skeleton
        self._passed = state._skeleton.audited.setdefault(owner, set())
        self._mode = "training" if state.training else "eval"

    @property
    def differentiates_in_eval(self) -> bool:
        return "taped" in self._passed

    @differentiates_in_eval.setter
    def differentiates_in_eval(self, _: bool) -> None:
        self._passed.add("taped")

    @property
    def is_first(self) -> bool:
        """Whether no pass has come through yet."""
        return self._mode not in self._passed

    def came_through(self) -> None:
        self._passed.add(self._mode)

    def protect(self, params: FlatTree) -> FlatTree:
        """The parameters for a pass: a copy, until one pass has shown that it leaves them alone."""
        # A plain clone leaves no mark in a lazy device's graph, which later calls then reuse.
        return params if self._mode in self._passed else ops.map(torch.clone, params)

    @contextmanager
    def watch(self, params: Sequence[Tensor], buffers: Buffers, compiled: bool) -> Iterator[None]:
        """Refuse a pass that writes to a parameter."""
        skeleton, first = self._skeleton, self.is_first
        weights = [*params, *(buffers[name] for name in skeleton.frozen)]
        marks = thorough_marks if first else quick_marks
        before = marks(weights)
        names = [*skeleton.layout.names, *skeleton.frozen]
        reads = nullcontext() if compiled or skeleton.lost is None else skeleton.lost.watching()
        with read_only(names, weights, compiled), reads:
            yield
        if (after := marks(weights)) != before:
            changed = zip(names, before, after, strict=True)
            # Parameters that share a buffer share a version, which so cannot tell which it was.
            raise written([name for name, old, new in changed if old[::2] != new[::2]])
        if any(param.is_leaf and param.grad is not None for param in params):
            raise LossError(
                "The loss function called backward(), whose gradient a step does not use. Add that "
                "term to the loss that you return, or use torch.autograd.grad()."
            )
        if first:
            self.came_through()

    def check_graph(
        self, objective: Tensor, used: tuple[bool, ...] | None, from_originals: bool = False
    ) -> None:
        """Look through the autograd graph, once for each set of parameters that it reaches.

        `from_originals` says that the state's own parameters may stem from the user's model.
        """
        if used in self._passed:
            return
        originals = {id(tensor): name for name, tensor in self._skeleton.originals.items()}
        for node in graph_nodes(objective):
            name = originals.get(id(getattr(node, "variable", None)))
            if name is not None and not from_originals:
                raise LossError(
                    f"The loss depends on the parameter {name!r} of the model that was given to "
                    "init(), which is not trained: the state has a copy. Use the loss function's "
                    "own `model` argument, or torch.no_grad() if you mean the initial values."
                )
        if used is not None and not from_originals and len(self._passed) < 256:
            self._passed.add(used)


def reaches_nothing() -> LossError:
    return LossError(
        "The loss reaches none of the state's parameters. Compute it from the loss function's "
        "`model` argument, without detach() or no_grad(). For a batch with nothing to learn from, "
        "return a Loss of weight 0."
    )


def quick_marks(tensors: list[Tensor]) -> list[Any]:
    return list(zip(repeat(None), map(torch_private.version, tensors), map(_address, tensors)))


def thorough_marks(tensors: list[Tensor]) -> list[Any]:
    """With a checksum, since a write through `.data` leaves the version as it was."""

    def checksum(tensor: Tensor) -> str:
        plain = type(tensor.detach()) is Tensor and tensor.layout == torch.strided
        if (
            not plain
            or devices.is_lazy(tensor.device)
            or not tensor.is_floating_point()
            or tensor.element_size() < 2
        ):
            return ""
        return repr(torch.linalg.vector_norm(tensor.detach(), dtype=ops.wide(tensor.dtype)).item())

    return [
        (checksum(tensor), torch_private.version(tensor), _address(tensor)) for tensor in tensors
    ]


def _address(tensor: Tensor) -> int:
    """Which an assignment to `.data` changes."""
    return tensor.data_ptr() if tensor.layout == torch.strided else 0
