"""Reading a checkpoint of a state that has since gained leaves, or moved them."""

from collections.abc import Collection, Iterable, Iterator
from typing import Any

import torch
from torch import Tensor

from stepfn.checkpoint.manifest import Manifest
from stepfn.checkpoint.state_dict import Piece
from stepfn.core import TrainState
from stepfn.core.slots import COUNTERS, MASTER, SPIKES
from stepfn.tensors import pytree
from stepfn.tensors.flat import unpack
from stepfn.tensors.names import by_name
from stepfn.tensors.pytree import Tree

_HALVES = {"bfloat16": torch.bfloat16, "float16": torch.float16}


def migrated(
    state: TrainState, saved: Manifest, wanted: dict[str, Piece]
) -> tuple[dict[str, Piece], list[tuple[Tensor, Tensor]]]:
    """For the pieces of a `blank` state, and the `leaves` of a manifest.

    Returns the pieces to read, by the names and in the dtypes that they were saved with; and each
    leaf to fill afterwards, with its source. A new leaf starts as another's copy.
    """
    copies: dict[str, tuple[Tensor, Tensor]] = {}
    opt_state, lacking = unpack(state._opt_state), []
    as_saved = {name: name for name in saved}
    if not (renamed := _saved_names(opt_state, saved)):
        as_saved = _with_group_names(saved, state._skeleton.group_names)
        saved = {name: saved[old] for name, old in as_saved.items()}
        renamed = _saved_names(opt_state, saved)
    if not renamed:
        # The optimizer's state may fit but for masters that were not saved.
        params, known = by_name(state._params), set(map(_unnumbered, saved))
        for prefix, node in _with_masters(opt_state, "opt_state"):
            masters = [(list(map(str, path)), x) for path, x in pytree.walk(node["master"])]
            if _unnumbered("/".join([prefix, "master", *masters[0][0]])) not in known:
                lacking.append(prefix)
                for keys, master in masters:
                    copies["/".join([prefix, "master", *keys])] = master, params[".".join(keys)]
        renamed = _saved_names(opt_state, saved, unwrapped=lacking)
    for slot, tree in state._extras.items():
        for name, pair in _slot_sources(state, slot, tree).items():
            if f"extras/{slot}/{name}" not in saved:
                copies[f"extras/{slot}/{name}"] = pair

    found, inside = {}, tuple(f"{prefix}/inner/" for prefix in lacking)
    for name, piece in wanted.items():
        if name in copies:
            continue
        old_name = renamed.get(name, name)
        # A user's optimizer may have kept its state in the dtype of the weights.
        half = _HALVES.get(saved.get(old_name, {}).get("dtype"))
        if half and name.startswith(inside) and piece.tensor.dtype == torch.float32:
            copies[name] = piece.tensor, piece.tensor.to(half)
            piece = piece._replace(tensor=copies[name][1])
        found[as_saved.get(old_name, old_name)] = piece
    return found, list(copies.values())


def _with_group_names(saved: Iterable[str], names: dict[str, str]) -> dict[str, str]:
    """Each saved leaf, by its name with the `names` of groups where it has their patterns."""

    def renamed(leaf: str) -> str:
        for patterns, name in names.items() if leaf.startswith("opt_state/") else ():
            leaf = leaf.replace(f"/{patterns}/", f"/{name}/", 1)
        return leaf

    return {renamed(leaf): leaf for leaf in saved}


def _unnumbered(name: str) -> tuple[str, ...]:
    """Without the positions in chains, which shift when a clip comes or goes."""
    return tuple(key for key in name.split("/") if not key.isdecimal())


def _with_masters(tree: Tree, name: str) -> list[tuple[str, Tree]]:
    if isinstance(tree, dict) and tree.keys() == {"master", "inner"}:
        return [(name, tree)]
    children = pytree.children(tree) or ()
    return [x for key, child in children for x in _with_masters(child, f"{name}/{key}")]


def _slot_sources(state: TrainState, slot: str, tree: Tree) -> dict[str, tuple[Tensor, Tensor]]:
    kind = slot.rpartition("/")[0] + "/"  # after the names of the parts that it is in
    if f"/{kind}".endswith(f"/{MASTER}") and isinstance(tree, dict):
        return {name: (x, state.buffers[name]) for name, x in tree.items() if name in state.buffers}
    if f"/{kind}".endswith(f"/{SPIKES}") and isinstance(tree, dict) and "skipped" in tree:
        counters = state._extras.get(kind.removesuffix(SPIKES) + COUNTERS, state.counters)
        return {"skipped": (tree["skipped"], counters.skipped)}
    return {}


# Leaf names as nested dicts. A position that is known to be one in a chain is an int.
Trie = dict[Any, Any]
_NAME = None  # the key under which a leaf has its whole name


class _Differ(Exception):
    pass


def _saved_names(
    opt_state: Tree, saved: Iterable[str], unwrapped: Collection[str] = ()
) -> dict[str, str]:
    """The saved name for each leaf of `opt_state`; empty unless all of both can be paired.

    A transform without state shifts the positions in a `chain`: with a clip in front,
    `opt_state/exp_avg/w` becomes `opt_state/1/exp_avg/w`. So the links that have state are paired
    in order, whatever their positions and nesting. All other keys must be equal.

    `unwrapped` names the `master_weights` of which only the optimizer inside was saved.
    """
    wanted = _trie(_paths(opt_state, [], "opt_state", unwrapped))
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
