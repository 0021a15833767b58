"""The tensors that a donation consumes, and the ledger of who else holds their memory.

States that share their trained tensors share one `Donatable`. Before anyone outside sees those
tensors, it is filed under their storages, so that a donation also reaches the states that were
built from views of them. A plain training loop never looks, and so files nothing.
"""

from weakref import ref

from torch import Tensor, UntypedStorage, strided

from stepfn.compat import torch_private
from stepfn.errors import DonatedStateError
from stepfn.tensors import pytree
from stepfn.tensors.flat import storage
from stepfn.tensors.pytree import Tree
from stepfn.tensors.sharding import local_tensor

# The callbacks of `weakref`'s own containers are Python code, in which a Ctrl-C would be lost.
_ledger: dict[ref[UntypedStorage], set[ref["Donatable"]]] = {}


class Donatable:
    """A state's parameters and optimizer state. As an array of JAX does, they know when spent."""

    def __init__(self, params: Tree, opt_state: Tree) -> None:
        self.params, self.opt_state = params, opt_state
        self.spent = self.filed = False
        self.maker: object = None  # the step that made them, until someone else may have seen them

    def check(self) -> None:
        if self.spent:
            raise DonatedStateError(
                "This state, or one that shares its trained tensors, was given to a step compiled "
                "with donate=True, which overwrites them. Continue with the state that the step "
                "returned, or keep a copy with state.clone() before the call."
            )

    def expose(self) -> None:
        """Before the tensors, or views of them, get anywhere that this object does not."""
        self.check()
        if (memories := _storages(() if self.filed else (self.params, self.opt_state))) is not None:
            self.filed, self.maker = True, None
            for memory in memories:
                holders = _ledger.setdefault(ref(memory, _ledger.pop), set())
                holders.add(ref(self, holders.discard))

    def spend(self, tensors: Tree) -> None:
        """`tensors` are the same memory, which a packed state holds in another form.

        If nobody has unpacked them, no other holder can exist.
        """
        self.spent = True
        if self.params is not None and (self.filed or _ledger):
            for memory in _storages(tensors) or ():
                for holder in list(_ledger.pop(ref(memory), ())):
                    if (other := holder()) is not None:
                        other.spent = True


def unshare(tree: Tree) -> Tree:
    """The tree, with a copy of each leaf that a donation could write over."""

    def protect(leaf: Tensor) -> Tensor:
        return leaf.clone() if True in [ref(x) in _ledger for x in _storages(leaf) or ()] else leaf

    return pytree.map_tensors(protect, tree)


def _storages(tree: Tree) -> list[UntypedStorage] | None:
    if torch_private.tracing():  # where tensors may have no memory
        return None
    return [local_tensor(x).untyped_storage() for x in storage(tree) if x.layout == strided]
