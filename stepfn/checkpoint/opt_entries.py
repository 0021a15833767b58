"""An optimizer's state, a parameter at a time, whatever chains and groups it is nested in.

An entry is all that one optimizer keeps for one parameter. It is carried over whole or not at all:
half of Adam's moments would make for a wrong update.
"""

from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor

from stepfn.checkpoint import state_dict
from stepfn.core import TrainState
from stepfn.core.slots import COUNTERS, MASTER
from stepfn.tensors import pytree
from stepfn.tensors.flat import unpack
from stepfn.tensors.names import by_name
from stepfn.tensors.pytree import Tree
from stepfn.tensors.sharding import full_tensor

_STEP, _STARTED = "step", "started"


class Entry(NamedTuple):
    part: str  # of a sequence; none fits any
    param: str
    tensors: dict[str, Tensor]  # such as exp_avg

    @property
    def kind(self) -> set[str]:
        """Without the counts, which some of torch's optimizers lack and others do not need."""
        return self.tensors.keys() - {_STEP, _STARTED}


def parts_of(state: TrainState) -> list[str]:
    """Those of its sequences, each as `"name/"`."""
    return [name.removesuffix(COUNTERS) for name in state._extras if name.endswith(f"/{COUNTERS}")]


def of_state(state: TrainState) -> list[Entry]:
    names = set(state._skeleton.layout.names)
    return list(_entries(unpack(state._opt_state), names, parts_of(state), ""))


def of_torch(states: Mapping[str, Mapping[str, Any]]) -> list[Entry]:
    def tensors(own: Mapping[str, Any]) -> dict[str, Tensor]:
        values = {_STEP: 1, _STARTED: True, **own}
        if "variance" in values:  # Adafactor's for a vector, which ours keeps as one factor
            variance = values.pop("variance")
            values |= {"row_var": variance, "col_var": variance.new_zeros(())}
        return {key: torch.as_tensor(x) for key, x in values.items() if x is not None}

    return [Entry("", name, tensors(own)) for name, own in states.items()]


def _entries(tree: Tree, names: set[str], parts: list[str], part: str) -> Iterator[Entry]:
    found: dict[str, dict[str, Tensor]] = {}
    for key, child in pytree.children(tree) or ():
        if f"{part}{key}/" in parts:
            yield from _entries(child, names, parts, f"{part}{key}/")
        elif key == "state" and _STARTED in tree:  # of `from_torch`
            for name, own in child.items():
                found.setdefault(name, {}).update(own)
        elif (leaves := _by_param(child, names)) is not None:
            for name, leaf in leaves.items():
                found.setdefault(name, {})[str(key)] = leaf
        else:
            yield from _entries(child, names, parts, part)
    yield from (Entry(part, name, tensors) for name, tensors in found.items())


def _by_param(tree: Tree, names: set[str]) -> dict[str, Tensor] | None:
    leaves = by_name(tree)
    return leaves if leaves and leaves.keys() <= names else None


def masters(state: TrainState) -> list[dict[str, Tensor]]:
    """Those of the optimizers, and those of the targets of `track`."""
    found = [{x.param: x.tensors["master"]} for x in of_state(state) if x.kind == {"master"}]
    return found + [tree for slot, tree in state._extras.items() if f"/{MASTER}" in f"/{slot}"]


def copies_of_weights(state: TrainState) -> list[dict[str, Tensor]]:
    """The slots and optimizer state that start as the weights, as an average or a master does."""
    params = by_name(state._params)

    def is_copy(key: str, leaves: dict[str, Tensor]) -> bool:
        if any(leaf.shape != params[name].shape for name, leaf in leaves.items()):
            return False
        pairs = ((full_tensor(x), full_tensor(params[name])) for name, x in leaves.items())
        verdicts = [
            (torch.equal(x, p.to(x.dtype)), x.any()) for x, p in pairs if x.dtype != torch.bool
        ]
        # If the weights are zero, only its name tells a copy from a sum that starts at zero.
        named = any(f"/{key}".endswith(f"/{x}") for x in (*state._skeleton.averages, "eval_params"))
        return all(equal for equal, _ in verdicts) and (named or any(x for _, x in verdicts))

    trees = [unpack(state._extras), unpack(state._opt_state)]
    found = [x for tree in trees for x in _trees_by_param(tree, set(params))]
    return masters(state) + [leaves for key, leaves in found if is_copy(key, leaves)]


def _trees_by_param(tree: Tree, names: set[str]) -> Iterator[tuple[str, dict[str, Tensor]]]:
    for key, child in pytree.children(tree) or ():
        leaves = _by_param(child, names)
        yield from _trees_by_param(child, names) if leaves is None else [(str(key), leaves)]


def carry_over(entries: list[Entry], new: TrainState) -> list[str]:
    """Write those that fit into `new`. Returns the parameters with an entry that does not."""
    left: dict[str, list[Entry]] = {}
    for entry in entries:
        left.setdefault(entry.param, []).append(entry)
    for target in of_state(new):
        sources = left.get(target.param, [])
        index = next((i for i, source in enumerate(sources) if _fits(source, target)), None)
        if index is not None:
            source = sources.pop(index)
            for key in target.tensors.keys() & source.tensors.keys():
                state_dict.put(target.tensors[key], source.tensors[key])
    # A master is no state of an optimizer's: its weight has been carried over.
    return [name for name, rest in left.items() if any(x.kind != {"master"} for x in rest)]


def carry_over_the_rest(old: TrainState, new: TrainState) -> list[str]:
    """What belongs to no one parameter, as in L-BFGS. It fits only if all of the state does."""
    trees = [unpack(state._opt_state) for state in (old, new)]
    if pytree.mismatch("", *trees) is None:
        sources = dict(pytree.walk(trees[0]))
        for path, target in pytree.walk(trees[1]):
            state_dict.put(target, sources[path])
        return []
    names = old._skeleton.layout.names
    paths = [".".join(map(str, path)) for path, leaf in pytree.walk(trees[0]) if leaf is not None]
    return [path for path in paths if not any(f".{name}." in f".{path}." for name in names)]


def _fits(source: Entry, target: Entry) -> bool:
    same_part = source.part == target.part or "" in (source.part, target.part)
    same_kind = same_part and source.kind == target.kind
    return same_kind and all(
        source.tensors[k].shape == target.tensors[k].shape for k in target.kind
    )
