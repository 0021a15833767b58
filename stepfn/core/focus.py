"""`wrt`: a state in which only some parameters are trained, and the others are frozen.

The layers from `optimize` inwards get such a state, and so need to know nothing of `wrt`.
"""

from stepfn.core.grads import Grads
from stepfn.core.state import TrainState
from stepfn.model.skeleton import Skeleton
from stepfn.tensors.flat import FlatTree
from stepfn.tensors.names import Selection, matching


class Focus:
    """One call's view of a state."""

    def __init__(self, whole: TrainState, patterns: tuple[str, ...]) -> None:
        if patterns not in whole._skeleton.focuses:
            _prepare(whole, patterns)
        self._selection, skeleton = whole._skeleton.focuses[patterns]
        self._whole, self._params = whole, whole._skeleton.layout.params(whole._params)
        gathered = whole._skeleton.shards.gathered(self._params)
        leaves = gathered.layout.dressed(gathered.leaves())
        constants = {name: leaves[index] for name, index in self._selection.others.items()}
        part = self._selection.take(self._params)
        self.state = whole._evolve(
            skeleton=skeleton,
            params=part if skeleton.is_live else FlatTree(skeleton.layout, part.buffers),
            buffers={**whole.buffers, **constants},
        )

    def whole_state(self, new: TrainState) -> TrainState:
        part = new._skeleton.layout.params(new._params)
        in_place = part is self.state._params and self._whole._scope.donate
        params = (self._selection.put_ if in_place else self._selection.put)(part, self._params)
        buffers = {name: new.buffers[name] for name in self._whole.buffers}
        return new._evolve(skeleton=self._whole._skeleton, params=params, buffers=buffers)

    def whole_grads(self, grads: Grads) -> Grads:
        return grads._evolve(buffers={name: grads.buffers[name] for name in self._whole.buffers})


def trained_under(skeleton: Skeleton, wrt: tuple[str, ...] | None) -> list[str]:
    """The names of the parameters that match, once `init` has set up a layer with this `wrt`."""
    names: list[str] = (skeleton if wrt is None else skeleton.focuses[wrt][1]).layout.names
    return names


def _prepare(state: TrainState, patterns: tuple[str, ...]) -> None:
    """A tied parameter is chosen by any of its names."""
    skeleton = state._skeleton
    aliases = {alias: name for alias, name in skeleton.trained_names().items() if name is not None}
    hits = zip(aliases.values(), matching(list(aliases), patterns), strict=True)
    names = {name for name, hit in hits if hit}
    selection = Selection(skeleton.layout, names)
    unsharded = skeleton.unsharded or skeleton
    focused = unsharded.focused(Selection(unsharded.layout, names).layout, patterns)
    skeleton.focuses[patterns] = selection, skeleton.shards.apply_to(focused)
