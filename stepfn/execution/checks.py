"""Checks on a forward pass for what would make a gradient wrong in silence.

Those that cost time run once per loss function and model.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.utils.weak import WeakIdKeyDictionary

from stepfn.compat import devices, torch_private
from stepfn.core import TrainState
from stepfn.errors import LossError, ModelError
from stepfn.model.skeleton import Buffers, Skeleton
from stepfn.tensors import ops, pytree
from stepfn.tensors.flat import FlatTree
from stepfn.tensors.ops import graph_nodes

_PLAIN, _NOTHING = (Tensor, nn.Parameter), nullcontext()


class PassChecks:
    """What is known of one gradient function with one model, in training or in evaluation."""

    def __init__(self, skeleton: Skeleton) -> None:
        self._names = [*skeleton.layout.names, *skeleton.frozen]
        self._frozen, self._lost = [*skeleton.frozen], skeleton.lost
        self._originals = skeleton.originals
        self._reached: set[tuple[bool, ...]] = set()  # the sets of parameters that passes have
        self.is_first = True  # No pass has come through yet.
        self.differentiates_in_eval = False
        self.gives_weight = False  # The last pass has returned a `Loss`.
        self.follows_labels = True  # for a fused head, unless the loss cannot take them so
        self.has_own_dropout = False  # on each rank of a tensor-parallel model

    @staticmethod
    def of(owner: object, state: TrainState) -> "PassChecks":
        skeleton = state._skeleton
        known: dict[object, PassChecks] = skeleton.audited.setdefault(owner, {})
        key = skeleton.layout, state.training
        if key not in known:
            known[key] = (LiveChecks if skeleton.is_live else PassChecks)(skeleton)
        return known[key]

    def protect(self, params: FlatTree) -> FlatTree:
        """The parameters for a pass: a copy, until one pass has shown that it leaves them alone."""
        # A plain clone leaves no mark in a lazy device's graph, which later calls then reuse.
        return ops.map(torch.clone, params) if self.is_first else params

    @contextmanager
    def watch(self, params: Sequence[Tensor], buffers: Buffers, compiled: bool) -> Iterator[None]:
        """Refuse a pass that writes to a parameter."""
        weights, names = [*params, *map(buffers.__getitem__, self._frozen)], self._names
        marks = thorough_marks if self.is_first else quick_marks
        before = marks(weights)
        # A compiler cannot trace the guard, so its backend asks `is_weight` of what a graph writes.
        plain = [] if compiled else [x for x in weights if type(x) in _PLAIN and x.is_leaf]
        classes = list(map(type, plain))
        _passes.append(own := _Pass(names, weights, []))
        try:
            for weight in plain:
                weight.__class__ = Parameter
            with _NOTHING if compiled or self._lost is None else self._lost.watching():
                yield
        finally:
            for weight, cls in zip(plain, classes, strict=True):
                weight.__class__ = cls
            _passes.pop()
        for weight, copy in own.lent:
            # A write through NumPy raises no version.
            differs = copy.is_cpu and not (torch.equal(copy, weight) or copy.isnan().any())
            if torch_private.version(copy) or differs:
                raise own.refusal(weight)
        if (after := marks(weights)) != before:
            changed = zip(names, before, after, strict=True)
            # Parameters that share a buffer share a version, which so cannot tell which it was.
            raise written([name for name, old, new in changed if old[::2] != new[::2]])
        _refuse_backward(params)
        self.is_first = False

    def check_graph(
        self, objective: Tensor, used: tuple[bool, ...] | None, from_originals: bool = False
    ) -> None:
        """Look through the autograd graph, once for each set of parameters that it reaches.

        `from_originals` says that the state's own parameters may stem from the user's model.
        """
        if used in self._reached:
            return
        originals = {id(tensor): name for name, tensor in self._originals.items()}
        for node in graph_nodes(objective):
            name = originals.get(id(getattr(node, "variable", None)))
            if name is not None and not from_originals:
                raise LossError(
                    f"The loss depends on the parameter {name!r} of the model that was given to "
                    "init(), which is not trained: the state has a copy. Use the loss function's "
                    "own `model` argument, or torch.no_grad() if you mean the initial values."
                )
        if used is not None and not from_originals and len(self._reached) < 256:
            self._reached.add(used)


class LiveChecks(PassChecks):
    """Under `as_loss`. A pass may write to the parameters there, as in a plain loop."""

    def __init__(self, skeleton: Skeleton) -> None:
        super().__init__(skeleton)
        self._leaves: Any = WeakIdKeyDictionary()  # that earlier passes have reached
        self._own: set[int] = set()  # the ids of this pass's parameters
        self.has_fp16 = False

    @staticmethod
    def have_seen_fp16(skeleton: Skeleton) -> bool:
        return any(x.has_fp16 for known in skeleton.audited.values() for x in known.values())

    def protect(self, params: FlatTree) -> FlatTree:
        return params

    @contextmanager
    def watch(self, params: Sequence[Tensor], buffers: Buffers, compiled: bool) -> Iterator[None]:
        self._own = set(map(id, params))
        yield
        _refuse_backward(params)

    def check_graph(
        self, objective: Tensor, used: tuple[bool, ...] | None, from_originals: bool = False
    ) -> None:
        """Refuse a trained tensor from outside. A leaf that a pass makes is in no other pass."""
        nodes = graph_nodes(objective)
        leaves = [node.variable for node in nodes if hasattr(node, "variable")]
        for leaf in [x for x in leaves if id(x) not in self._own]:
            if isinstance(leaf, nn.Parameter) or leaf in self._leaves:
                raise LossError(
                    f"The loss depends on {pytree.summary(leaf)} that requires grad, and that it "
                    "has not taken from its `model` argument, so it would get no gradient. Pass a "
                    "module that holds all that is trained, such as an nn.ModuleDict. Freeze "
                    "the rest for this call, with requires_grad_(False). For a derivative by an "
                    "input, take x.detach().requires_grad_() in the loss function."
                )
            self._leaves[leaf] = None
        if used is not None and used not in self._reached and len(self._reached) < 256:
            self._reached.add(used)
            self.has_fp16 |= any(torch.float16 in torch_private.dtypes_of(x) for x in nodes)


def _refuse_backward(params: Sequence[Tensor]) -> None:
    if True in [param.is_leaf and param.grad is not None for param in params]:
        raise LossError(
            "The loss function called backward(), whose gradient a step does not use. Add that "
            "term to the loss that you return, or use torch.autograd.grad()."
        )


def reaches_nothing() -> LossError:
    return LossError(
        "The loss reaches none of the state's parameters. Compute it from the loss function's "
        "`model` argument, without detach() or no_grad(). For a batch with nothing to learn from, "
        "return a Loss of weight 0."
    )


def quick_marks(tensors: list[Tensor]) -> list[Any]:
    """With the address, which an assignment to `.data` changes."""
    version, strided = torch_private.version, torch.strided
    return [(None, version(x), x.layout is strided and x.data_ptr()) for x in tensors]


def thorough_marks(tensors: list[Tensor]) -> list[Any]:
    """With a checksum, since a write through `.data` leaves the version as it was."""

    def checksum(tensor: Tensor) -> str:
        plain = type(tensor.detach()) is Tensor and tensor.layout == torch.strided
        has_norm = tensor.is_floating_point() and tensor.element_size() >= 2
        if not (plain and has_norm) or devices.workplace(tensor.device) != tensor.device:
            return ""
        return repr(torch.linalg.vector_norm(tensor.detach(), dtype=ops.wide(tensor.dtype)).item())

    pairs = zip(tensors, quick_marks(tensors), strict=True)
    return [(checksum(tensor), *marks[1:]) for tensor, marks in pairs]


class _Pass(NamedTuple):
    names: list[str]
    weights: list[Tensor]
    lent: list[tuple[Tensor, Tensor]]  # a weight, and the copy that its `.data` has given

    def refusal(self, weight: Tensor) -> ModelError:
        return written(
            [name for name, x in zip(self.names, self.weights, strict=True) if x is weight]
        )


_passes: list[_Pass] = []  # A loss may run a step of its own. `prng.LOCK` keeps other threads out.


def is_weight(tensor: object) -> bool:
    """Whether it shares memory with a parameter of the pass that is running."""

    def memory(x: Any) -> object:
        dense = type(x) in (Tensor, nn.Parameter) and x.layout == torch.strided
        return x.untyped_storage() if dense else object()

    own = memory(tensor)
    return any(memory(weight) is own for each in _passes for weight in each.weights)


def written(names: list[str]) -> ModelError:
    which = f"the parameter {names[0]!r}" if names else "a parameter"
    return ModelError(
        f"The forward pass wrote to {which}. What a forward pass changes must be a buffer "
        "(register_buffer); to constrain a parameter, change it after the update, with project()."
    )


def _pass_of(weight: Tensor) -> _Pass | None:
    """A deep copy of a weight has its class too, and belongs to no pass."""
    return next((each for each in _passes if any(x is weight for x in each.weights)), None)


class Parameter(nn.Parameter):
    """The class of a weight during a pass. Its `.data` is a copy, which shows a write later."""

    @property
    def data(self) -> Tensor:
        if (own := _pass_of(self)) is None:
            return super().data
        copy = next((copy for weight, copy in own.lent if weight is self), None)
        if copy is None:
            own.lent.append((self, copy := self.detach().clone()))
        return copy

    @data.setter
    def data(self, value: Tensor) -> None:
        if (own := _pass_of(self)) is None:
            Tensor.data.__set__(self, value)  # type: ignore[attr-defined]
        elif value is not self and value is not self.data:  # `Module.to` assigns in any case.
            raise own.refusal(self)


def _refusing(name: str) -> Callable[..., Any]:
    def method(self: Tensor, *args: Any, **kwargs: Any) -> Any:
        if (own := _pass_of(self)) is not None:
            raise own.refusal(self)
        return getattr(Tensor, name)(self, *args, **kwargs)

    return method


_IN_PLACE = {name for name in dir(Tensor) if name.endswith("_") and not name.startswith("_")}
_IN_PLACE -= {"requires_grad_", "detach_", "share_memory_"}
for _name in (*_IN_PLACE, "__setitem__", "__iadd__", "__isub__", "__imul__", "__itruediv__"):
    setattr(Parameter, _name, _refusing(_name))
