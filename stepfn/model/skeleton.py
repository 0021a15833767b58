"""A model without its tensors, and how to put a state's tensors into it."""

import zlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from typing import Any
from weakref import WeakKeyDictionary, WeakValueDictionary

from torch import Tensor

from stepfn.errors import StateError
from stepfn.model.lost_state import LostState
from stepfn.tensors import pytree
from stepfn.tensors.flat import FlatTree, Layout

Buffers = dict[str, Tensor]
Fetch = Callable[[int], Tensor]
Forwards = dict[str, Callable[..., Any]]  # by the name of a submodule, what replaces its own


class Unsharded:
    """Every rank holds and updates all parameters. `shard` puts a `ShardedParams` in its place."""

    what: str | None = None

    def own(self, tree: FlatTree) -> FlatTree:
        """The part of the parameters, or of their gradient, that this rank updates."""
        return tree

    def outline(self, tree: FlatTree) -> FlatTree:
        """`own`, for a caller that needs its layout and device but none of its values."""
        return tree

    def own_flags(self, flags: FlatTree) -> FlatTree:
        return flags

    def rejoined(self, own: FlatTree, old: FlatTree, in_place: bool) -> FlatTree:
        """The state's next parameters, from this rank's updated part."""
        return own

    def gathered(self, params: FlatTree) -> FlatTree:
        """The state's parameters with all their values. All ranks must ask."""
        return params

    def apply_to(self, skeleton: "Skeleton") -> "Skeleton":
        """The skeleton of other parameters, sharded as these are."""
        return skeleton


class Skeleton:
    """The structure of a pytree of tensors, and the base for that of a module."""

    is_live = False  # whether it is the user's own module, under `as_loss`

    def __init__(self, layout: Layout) -> None:
        self.layout = layout
        self.name = type(layout.like).__name__
        self.buffers_like: Buffers = {}
        self.frozen: frozenset[str] = frozenset()
        self.large_buffers: frozenset[str] = frozenset()  # those too dear to copy for each pass
        self.ties: tuple[tuple[str, str], ...] = ()  # a parameter's later names, with its first
        self.structure: object = None
        self.traceable = True  # whether `bound` does all its work under a compiler too
        self.lost: LostState | None = None  # A pytree has no attributes.
        self.digest = digest(layout.like)
        # The parameters of the user's own model, which no loss may train by mistake.
        self.originals: WeakValueDictionary[str, Tensor] = WeakValueDictionary()
        # What `init` began with: the first state's frozen parameters and the model's, for as long
        # as they live, and the buffers that are in no `state_dict`.
        self.bases: list[WeakValueDictionary[str, Tensor]] = []
        self.base_checksums: dict[str, str] = {}
        self.non_persistent: Buffers = {}
        self.averages: set[str] = set()  # the names of the slots of `ema`
        self.group_names: dict[str, str] = {}  # by the keys that older checkpoints have for them
        self.shards = Unsharded()
        self.unsharded: Skeleton | None = None  # for a pass, if `layout` is that of a rank's parts
        self.tracked: frozenset[str] = frozenset()  # frozen, but with values of the state's own
        self.wrt: tuple[str, ...] | None = None  # if only the parameters that match are trained
        self.focuses: dict[tuple[str, ...], Any] = {}  # such skeletons of this one, by `wrt`
        self._whole = layout  # that of all the model's trained parameters
        # What has been checked already for each gradient function.
        self.audited: WeakKeyDictionary[object, dict[Any, Any]] = WeakKeyDictionary()
        self.trials: WeakKeyDictionary[object, dict[Any, Any]] = WeakKeyDictionary()
        self.fit_blocks: WeakKeyDictionary[object, dict[Any, Any]] = WeakKeyDictionary()
        self.read_exactly: set[int] = set()  # of `cast_weights`, those that other code has read too

    def __eq__(self, other: object) -> bool:
        return self is other or (
            isinstance(other, Skeleton)
            and self.layout is other.layout
            and self.structure is other.structure
        )

    def __hash__(self) -> int:
        return hash(self.layout)

    def __repr__(self) -> str:
        return f"<skeleton of {self.name}>"

    def __deepcopy__(self, memo: dict[int, Any]) -> "Skeleton":
        return self

    def __reduce__(self) -> tuple[Any, ...]:
        return Skeleton, (self.layout,)

    def sharded(self, shards: Any) -> "Skeleton":
        twin = self._twin(shards=shards, digest=self.digest + 2 * len(shards.what))
        if shards.what == "params":
            twin.layout, twin.unsharded = shards.layout, self
        return twin

    def focused(self, layout: Layout, wrt: tuple[str, ...]) -> "Skeleton":
        """With only the parameters of `layout` trained. The others are among the frozen ones."""
        like = zip(self.layout.names, pytree.leaves(self.layout.like), strict=True)
        others = {name: leaf for name, leaf in like if name not in layout.names}
        return self._twin(
            layout=layout,
            wrt=wrt,
            shards=Unsharded(),
            frozen=self.frozen | others.keys(),
            buffers_like={**self.buffers_like, **others},
            digest=digest((layout.like, self.layout.like, self.buffers_like)),
        )

    def tracking(self, names: Iterable[str]) -> "Skeleton":
        return self._twin(tracked=self.tracked | set(names), focuses=self.focuses)

    def _twin(self, **changes: Any) -> "Skeleton":
        twin = object.__new__(type(self))
        vars(twin).update({**vars(self), "focuses": {}, **changes})
        return twin

    def is_traceable(self) -> bool:
        """Whether a graph of a whole pass would miss nothing, such as a look at lost attributes."""
        return self.traceable and not (self.lost and self.lost.kept)

    @property
    def is_distributed(self) -> bool:
        """Whether each rank has only a part of the state."""
        return self.shards.what is not None or self.layout.shard_spec is not None

    def constants(self, buffers: Buffers) -> Buffers:
        """Of these, the frozen parameters that are the model's own, and that no layer moves."""
        return {n: x for n, x in buffers.items() if n in self.frozen and n not in self.tracked}

    def trained_names(self) -> dict[str, str | None]:
        """Each name of a parameter, with that under which it is trained, or `None` if frozen."""
        return {**dict.fromkeys(self._whole.names), **{name: name for name in self.layout.names}}

    def check(self, buffers: Buffers) -> None:
        """Raise unless these are this model's buffers."""
        like = self.buffers_like
        if buffers.keys() == like.keys() and all(
            buffers[name].shape == x.shape and buffers[name].dtype == x.dtype
            for name, x in like.items()
        ):
            return
        fault = pytree.mismatch("state.buffers", buffers, like)
        raise StateError(f"{fault}: these are the buffers of another model.")

    def trainable(self, leaves: Sequence[Tensor]) -> list[Tensor]:
        """Aliases of the parameters, to differentiate with respect to."""
        return [x.view_as(x) if x.requires_grad else x.detach().requires_grad_() for x in leaves]

    def hooked(self, aliases: list[Tensor], first: bool = True) -> list[Tensor]:
        """The aliases, with the hooks and attributes that the model's parameters had."""
        return aliases

    def after_hooks(self, gradients: list[Tensor]) -> list[Tensor]:
        """For a trace with no backward pass, in which the hooks would not run."""
        return gradients

    def hook(self, index: int, alias: Tensor, first: bool = True) -> None:
        """The same, for one. Of aliases that are one to autograd, the `first` gets the hooks."""

    @contextmanager
    def bound(self, params: Sequence[Tensor], buffers: Buffers, training: bool) -> Iterator[Any]:
        """The model, holding these tensors until the block ends."""
        leaves = self.layout.dressed(params)
        if self.wrt is not None:
            tensors = {**dict(zip(self.layout.names, leaves, strict=True)), **buffers}
            leaves = [tensors[name] for name in self._whole.names]
        yield self._whole.unflatten(leaves)

    def lent(
        self, fetch: Fetch, buffers: Buffers, training: bool, forwards: Forwards
    ) -> AbstractContextManager[Any]:
        """Like `bound`, with each parameter fetched by its index, as late as can be."""
        return self.bound([fetch(i) for i in range(len(self.layout.names))], buffers, training)

    def cast_weights(self) -> dict[str, int]:
        """The layers whose weight autocast narrows before any use, each with its index."""
        return {}

    def buffers_after(self, buffers: Buffers) -> Buffers:
        """The buffers as a forward pass has left them. Call it inside `bound`."""
        return buffers

    def rebuild(self, params: Sequence[Tensor], buffers: Buffers) -> Any:
        """A model with copies of the parameters, and with these very buffers."""
        return self.layout.unflatten(
            [leaf.detach().clone() for leaf in self.layout.dressed(params)]
        )


def digest(tensors: Any) -> int:
    """A number that processes can compare, for tensors' names, shapes, strides and dtypes."""
    forms = [(path, x.shape, x.stride(), x.dtype) for path, x in pytree.walk(tensors)]
    return zlib.crc32(repr(forms).encode())
