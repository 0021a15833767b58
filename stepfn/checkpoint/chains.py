"""Finding saved optimizer state after a transform without state has joined or left a `chain`.

That shifts the positions in leaf names: with a clip in front, `opt_state/exp_avg/w` becomes
`opt_state/1/exp_avg/w`. So the links that have state are paired in order, whatever their positions
and nesting. All other keys must be equal.
"""

from collections.abc import Collection, Iterable, Iterator
from typing import Any

from torch import Tensor

from stepfn.tensors import pytree
from stepfn.tensors.flat import unpack
from stepfn.tensors.pytree import Tree

# Leaf names as nested dicts. A position that is known to be one in a chain is an int.
Trie = dict[Any, Any]
_NAME = None  # the key under which a leaf has its whole name


class _Differ(Exception):
    pass


def saved_names(
    opt_state: Tree, saved: Iterable[str], unwrapped: Collection[str] = ()
) -> dict[str, str]:
    """The saved name for each leaf of `opt_state`; empty unless all of both can be paired.

    `unwrapped` names the `master_weights` of which only the optimizer inside was saved.
    """
    wanted = _trie(_paths(unpack(opt_state), [], "opt_state", unwrapped))
    found = _trie((n.split("/")[1:], n) for n in saved if n.split("/")[0] == "opt_state")
    try:
        return dict(_pairs(wanted, found))
    except _Differ:
        return {}


def _paths(
    tree: Tree, keys: list[Any], name: str, unwrapped: Collection[str]
) -> Iterator[tuple[list[Any], str]]:
    if name in unwrapped:
        tree, name = tree["inner"], f"{name}/inner"
    if isinstance(tree, Tensor):
        yield keys, name
    is_chain = type(tree) is tuple and all(link is not None for link in tree)
    for key, child in pytree.children(tree) or ():
        own = [key] if is_chain else str(key).split("/")
        yield from _paths(child, keys + own, f"{name}/{key!s}", unwrapped)


def _trie(paths: Iterable[tuple[list[Any], str]]) -> Trie:
    root: Trie = {}
    for keys, name in paths:
        node = root
        for key in keys:
            node = node.setdefault(key, {})
        node[_NAME] = name
    return root


def _links(node: Trie) -> list[Trie]:
    """The links of a chain, and of those nested in it. Anything else is one link."""
    if all(isinstance(key, int) for key in node):
        return [link for child in node.values() for link in _links(child)]
    return [node]


def _pairs(wanted: Trie, found: Trie) -> Iterator[tuple[str, str]]:
    left = [found]
    for link in _links(wanted):
        # In a saved name, a number is a position unless the link has it as a key.
        while left and left[-1].keys() != link.keys():
            node = left.pop()
            if not all(key and key.isdecimal() for key in node):
                raise _Differ
            left += [node[key] for key in sorted(node, key=int, reverse=True)]
        if not left:
            raise _Differ
        node = left.pop()
        for key, child in link.items():
            yield from [(child, node[key])] if key is _NAME else _pairs(child, node[key])
    if any(left):
        raise _Differ
