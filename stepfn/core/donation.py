"""Which states a donation consumes.

Each state holds a `Claim` on its trained tensors. Before anyone outside sees those tensors, the
claim is filed under their storages, so that donating them spends the claim of every state that
shares them. A plain training loop never looks, and so files nothing.
"""

from weakref import WeakKeyDictionary, WeakSet

from torch import Tensor, UntypedStorage, strided

from stepfn.compat import torch_private
from stepfn.errors import DonatedStateError
from stepfn.tensors import pytree
from stepfn.tensors.flat import storage
from stepfn.tensors.pytree import Tree
from stepfn.tensors.sharding import local_tensor

_claims: WeakKeyDictionary[UntypedStorage, WeakSet["Claim"]] = WeakKeyDictionary()


class Claim:
    def __init__(self) -> None:
        self.spent = False
        self.filed = False
        # The layer that made these tensors off the tape, and the tensors.
        self.made: tuple[object, ...] = ()

    def is_untouched(self, maker: object, params: Tree, opt_state: Tree) -> bool:
        """Whether these are as `maker` made them, and nobody has seen them since."""
        made = () if self.filed or torch_private.tracing() else self.made
        return bool(made) and made[0] is maker and made[1] is params and made[2] is opt_state

    def check(self) -> None:
        if self.spent:
            raise DonatedStateError(
                "This state, or one that shares its trained tensors, was given to a step compiled "
                "with donate=True, which writes over them. Go on with the state that the step "
                "returned, or keep a copy with state.clone() before the call."
            )

    def file(self, trained: Tree) -> None:
        if not torch_private.tracing() and not self.filed:
            self.filed = True
            for memory in _storages(trained):
                _claims.setdefault(memory, WeakSet()).add(self)

    def spend(self, trained: Tree) -> None:
        self.spent = True
        if self.filed or _claims:
            for memory in _storages(trained):
                for claim in _claims.pop(memory, ()):
                    claim.spent = True


def unshare(tree: Tree) -> Tree:
    """The tree, with a copy of each leaf that a donation could write over."""
    if torch_private.tracing():
        return tree

    def protect(leaf: Tensor) -> Tensor:
        return leaf.clone() if any(memory in _claims for memory in _storages(leaf)) else leaf

    return pytree.map_tensors(protect, tree)


def _storages(tree: Tree) -> list[UntypedStorage]:
    return [local_tensor(x).untyped_storage() for x in storage(tree) if x.layout == strided]
