"""A call that a compiler takes for one operator, since its count of chunks shows only as it runs.

The function also runs on the compiler's stand-ins, and so tells it the forms of its results.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from stepfn.compat import torch_private
from stepfn.tensors import pytree
from stepfn.tensors.pytree import Tree

# A graph has the place of its function, which must hold no tensor.
_FUNCTIONS: list[Callable[[list[Tensor]], list[Tensor]]] = []


def form_of(tree: Tree) -> Tree:
    """The tree with the class `Tensor` for each tensor."""
    return pytree.map_tensors(lambda _: Tensor, tree)


def filled(form: Tree, tensors: list[Tensor]) -> Tree:
    found = iter(tensors)
    return pytree.map_leaves(lambda x: next(found) if x is Tensor else x, form)


def opaquely(function: Callable[..., Any], *args: Tree) -> Any:
    if not any(map(torch_private.is_stand_in, tensors := pytree.tensors(args))):
        return function(*args)
    forms = {"args": form_of(args)}

    def flat(values: list[Tensor]) -> list[Tensor]:
        with torch_private.with_autograd(False, transforms=True):
            result = function(*filled(forms["args"], values))
        forms["result"] = form_of(result)
        return pytree.tensors(result)

    _FUNCTIONS.append(flat)
    results = torch.ops.stepfn.in_chunks(len(_FUNCTIONS) - 1, tensors)
    return filled(forms["result"], results)


def _run(index: int, tensors: list[Tensor]) -> list[Tensor]:
    return _FUNCTIONS[index](tensors)


torch.library.define("stepfn::in_chunks", "(int index, Tensor[] tensors) -> Tensor[]")
torch.library.impl("stepfn::in_chunks", "default", _run)
torch.library.register_fake("stepfn::in_chunks", _run)
