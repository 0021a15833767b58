"""Checks on a forward pass for what would make a gradient wrong in silence.

Those that cost time run once per loss function and model.
"""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor

from . import _torch, _tree
from ._errors import LossError, ModelError, warn
from ._packed import Packed
from ._skeleton import Buffers
from ._state import TrainState


class Audit:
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

    def protect(self, params: Packed) -> Packed:
        """The parameters for a pass: a copy, until one pass has shown that it leaves them alone."""
        return params if self._mode in self._passed else _tree.clone(params)

    @contextmanager
    def watch(self, params: Sequence[Tensor], buffers: Buffers) -> Iterator[None]:
        """Refuse a pass that writes to a parameter, and warn of one that sets an attribute."""
        skeleton, first = self._skeleton, self._mode not in self._passed
        weights = [*params, *(buffers[name] for name in skeleton.frozen)]
        marks = _thorough_marks if first else _quick_marks
        attributes = _marked_attributes(skeleton.attributes()) if first else {}
        before = marks(weights)
        yield
        if (after := marks(weights)) != before:
            changed = zip([*skeleton.layout.names, *skeleton.frozen], before, after, strict=True)
            raise _written([(name, old, new) for name, old, new in changed if old != new])
        if first:
            _warn_of_changes(attributes, _marked_attributes(skeleton.attributes()))
            self._passed.add(self._mode)

    def check_graph(self, objective: Tensor, used: tuple[bool, ...] | None) -> None:
        """Look through the autograd graph, once for each set of parameters that it reaches."""
        if used in self._passed:
            return
        originals = {id(tensor): name for name, tensor in self._skeleton.originals.items()}
        for node in graph_nodes(objective):
            if _torch.is_reentrant_checkpoint(node):
                raise ModelError(
                    "The model uses reentrant activation checkpointing, which hides gradients "
                    "from a step. Pass use_reentrant=False to checkpoint(); for a Hugging Face "
                    "model, gradient_checkpointing_enable({'use_reentrant': False})."
                )
            if (name := originals.get(id(getattr(node, "variable", None)))) is not None:
                raise LossError(
                    f"The loss depends on the parameter {name!r} of the model that was given to "
                    "init(), which is not trained: the state has a copy. Use the loss function's "
                    "own `model` argument, or torch.no_grad() if you mean the initial values."
                )
        if used is not None and len(self._passed) < 256:
            self._passed.add(used)


def reaches_nothing() -> LossError:
    return LossError(
        "The loss reaches none of the state's parameters. Compute it from the loss function's "
        "`model` argument, without detach() or no_grad(). For a batch with nothing to learn from, "
        "return a Loss of weight 0."
    )


def graph_nodes(output: Tensor) -> list[Any]:
    nodes: list[Any] = [] if output.grad_fn is None else [output.grad_fn]
    seen = set(nodes)
    for node in nodes:
        for parent, _ in node.next_functions:
            if parent is not None and parent not in seen:
                seen.add(parent)
                nodes.append(parent)
    return nodes


def _quick_marks(tensors: list[Tensor]) -> list[Any]:
    return [_torch.version(tensor) for tensor in tensors]


def _thorough_marks(tensors: list[Tensor]) -> list[Any]:
    """With a checksum, since a write through `.data` leaves the version as it was."""

    def checksum(tensor: Tensor) -> str:
        plain = type(tensor.detach()) is Tensor and tensor.layout == torch.strided
        if not plain or not tensor.is_floating_point() or tensor.element_size() < 2:
            return ""
        return repr(
            torch.linalg.vector_norm(tensor.detach(), dtype=_tree.wide(tensor.dtype)).item()
        )

    return [(checksum(tensor), _torch.version(tensor)) for tensor in tensors]


def _written(changes: list[tuple[str, Any, Any]]) -> ModelError:
    # Parameters that share a buffer share a version, so only a checksum tells which it was.
    names = [name for name, old, new in changes if isinstance(old, tuple) and old[0] != new[0]]
    which = f"the parameter {names[0]!r}" if names else "a parameter"
    return ModelError(
        f"The forward pass wrote to {which}. What a forward pass changes must be a buffer "
        "(register_buffer); to constrain a parameter, change it after the update, in stepfn.wrap()."
    )


def _marked_attributes(attributes: dict[str, Any]) -> dict[str, tuple[Any, int]]:
    return {
        name: (value, _torch.version(value) if isinstance(value, Tensor) else 0)
        for name, value in attributes.items()
    }


def _warn_of_changes(before: dict[str, tuple[Any, int]], after: dict[str, tuple[Any, int]]) -> None:
    def changed(old: Any, version: int, new: Any, new_version: int) -> bool:
        if isinstance(old, Tensor) and old.is_meta:  # derived from parameters on every pass
            return False
        if isinstance(old, int | float | str) and isinstance(new, int | float | str):
            return old != new
        return old is not new or version != new_version

    names = [name for name in before if name in after and changed(*before[name], *after[name])]
    if names:
        warn(
            f"The forward pass changes the attribute {', '.join(map(repr, names[:5]))}, which is "
            "not part of the state. That is harmless for a cache. If it should last from step to "
            "step, make it a buffer, or pass it on as Loss.carry."
        )
