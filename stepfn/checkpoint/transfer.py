"""`transfer`: going on with another model, other trained parameters or another optimizer."""

import itertools
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor

from stepfn.checkpoint import state_dict
from stepfn.core import TrainState
from stepfn.core.loss_scale import is_fixed
from stepfn.core.slots import COUNTERS, INITIAL_CARRY, LR_SCALE, MASTER, OF_BUFFERS
from stepfn.core.state import check_state
from stepfn.errors import ArgumentError, StateError, warn
from stepfn.model import frozen
from stepfn.tensors import ops, pytree
from stepfn.tensors.flat import unpack
from stepfn.tensors.names import by_name
from stepfn.tensors.pytree import Tree
from stepfn.tensors.sharding import full_tensor
from stepfn.tensors.subclasses import is_subclass

_MOST_NAMED = 4


def transfer(
    old: TrainState | torch.optim.Optimizer, like: TrainState, *, strict: bool = True
) -> TrainState:
    """The state `like`, with everything from `old` that fits by name and shape.

    That is the weights, whether trained or frozen; the optimizer state of the parameters that both
    train; and the counters, random numbers, loss scale and slots. The rest stays as in `like`, but
    a new average starts from the old weights. Non-persistent buffers that training has not moved,
    such as rotary frequencies, stay as in `like` too.

    Use it to unfreeze layers, or to go on with a new head or another optimizer. One warning lists
    what `old` has and the result lacks. If a state is sharded, all ranks must call this.

    - Between fp32 and half precision, master weights keep all digits.
    - If the new step is a `sequence`, each part continues the counters, unless its optimizer has
      state only for newly trained parameters. Transfer torch optimizers into it one by one.
    - torch's SGD and Muon keep no count of updates, so from them the counters start at 0. For a
      scheduler, use `optim.from_scheduler`.
    - A module counts as renamed if most of the missing tensors turn up in a new module, with the
      same shapes and the same names inside it.

    Args:
        old: A state. Or a `torch.optim` optimizer over the model that `like` was made from, which
            gives its moments and its count of updates.
        like: A state from the new step's `init`.
        strict: Refuse a new module that looks like an old one under another name.

    Raises:
        ArgumentError: If the two have no parameter in common, or a module seems to be renamed.

    Examples:
        >>> model, batch = nn.Sequential(nn.Linear(2, 2), nn.Linear(2, 1)), torch.ones(2)
        >>> step = sf.make_step(lambda model, x: model(x).sum(), optim.adam())
        >>> _ = model[0].requires_grad_(False)
        >>> state, _ = step(step.init(model), batch)
        >>> state = sf.transfer(state, like=step.init(model.requires_grad_(True)))
        >>> {name: int(count) for name, count in state.opt_state["step"].items()}
        {'0.weight': 0, '0.bias': 0, '1.weight': 1, '1.bias': 1}
    """
    if not isinstance(old, TrainState | torch.optim.Optimizer):
        raise ArgumentError(
            f"old must be a state or a torch optimizer, not {pytree.summary(old)}. Load a "
            "state_dict into its optimizer first."
        )
    for state in (like,) if isinstance(old, torch.optim.Optimizer) else (old, like):
        check_state(state)
        if state.rng.ndim > 1:
            raise StateError("transfer() takes single states. Take a stack apart with unstack().")
    if isinstance(old, TrainState) and LR_SCALE in old._extras:  # which needs no layer
        like = like.with_lr_scale(1.0)
    if strict and isinstance(old, TrainState):
        _refuse_renamed(*[{**by_name(x._params), **x.buffers} for x in (old, like)])
    lost: list[str] = []
    with torch.inference_mode(False), torch.no_grad():
        new = _copy_of(like._fetched())
        if isinstance(old, torch.optim.Optimizer):
            _from_optimizer(old, new, lost)
        else:
            new = _from_state(old._fetched(), new, lost)
        new = state_dict.finished(new, like)
    if lost:
        warn(f"transfer() could not carry over {'; '.join(lost)}.")
    return new._to(like.device)


def _copy_of(like: TrainState) -> TrainState:
    """In tensors that can be written through their views. Frozen parameters stay shared."""
    constants = like._skeleton.constants(like.buffers)
    new = state_dict.blank(like, keep=constants)
    sources = state_dict.pieces(like, 0, without=constants)
    for name, piece in state_dict.pieces(new, 0, without=constants).items():
        piece.tensor.copy_(sources[name].tensor.to_dense())
    return new


def _from_state(old: TrainState, new: TrainState, lost: list[str]) -> TrainState:
    weights, copies = _precise_weights(old), _copies_of_weights(new)
    new = _with_weights(old, weights, new, lost)
    for name, leaf in [item for leaves in copies for item in leaves.items() if item[0] in weights]:
        state_dict.put(leaf, weights[name])
    entries = _opt_entries(old)
    trained = by_name(old._params).keys() & by_name(new._params).keys()
    left = _carry_over(entries, new)
    _note(lost, "the optimizer state of", [name for name in left if name in trained])
    _note(lost, "the optimizer's", _carry_over_the_rest(old, new))

    # If one step has become a sequence, the parts that go on with its work get its counters too.
    parts = [] if _part_prefixes(old) else _part_prefixes(new)
    before = {entry.param for entry in entries} or trained
    owners = _opt_entries(new) if parts else []
    fresh = {x.part for x in owners} - {x.part for x in owners if x.param in before}
    parts = [part for part in parts if part not in fresh]
    if old.scaler and new.scaler and not is_fixed(new.scaler.rule):
        ops.map(state_dict.put, new.scaler.tensors(), old.scaler.tensors())
    targets, missed = dict(_leaves(new)), []
    for path, source in _leaves(old):
        slot = path[1:] if path[0] == "extras" else path
        places = [path, *[("extras", part + slot[0], *slot[1:]) for part in parts]]
        found = [state_dict.put(targets.get(place), source) for place in places]
        if not any(found) and f"/{MASTER}" not in f"/{slot[0]}":
            missed.append("carry" if slot[0] == INITIAL_CARRY else slot[0])
    _note(lost, "all of", list(dict.fromkeys(missed)))
    return new


def _precise_weights(state: TrainState) -> dict[str, Tensor]:
    """Parameters and buffers. One in half precision has more digits in its master, if any."""
    weights = {**by_name(state._params), **state.buffers}
    for name, master in [item for found in _masters(state) for item in found.items()]:
        if ops.is_half(weights[name].dtype):
            weights[name] = ops.master_of(full_tensor(master), full_tensor(weights[name]))
    return weights


def _with_weights(
    old: TrainState, sources: dict[str, Tensor], new: TrainState, lost: list[str]
) -> TrainState:
    targets = {**by_name(new._params), **new.buffers}
    for name in frozen.unmoved(old._skeleton, old.buffers):  # which the new model makes for itself
        if name in new._skeleton.non_persistent or name not in targets:
            del sources[name]
            targets.pop(name, None)
    constants, replaced = new._skeleton.constants(new.buffers), dict[str, Tensor]()
    fitting = [n for n, x in sources.items() if n in targets and targets[n].shape == x.shape]
    if not fitting:
        raise ArgumentError(
            f"The states have no weight in common: one has {next(iter(sources))!r}, the other "
            f"{next(iter(targets))!r}. Weights are paired by name and shape."
        )
    missed = [name for name in sources if name not in fitting]
    for name in fitting:
        source, target = sources[name], targets[name]
        whole = name in constants and frozen.is_whole(source) and frozen.is_whole(target)
        if whole and frozen.checksum(source) == frozen.checksum(target):
            continue
        if is_subclass(source) or is_subclass(target):
            missed.append(name)
        elif name in constants:
            state_dict.put(replaced.setdefault(name, torch.zeros_like(target)), source)
        else:
            state_dict.put(target, source)
    _note(lost, "the weights", missed)
    return new._evolve(buffers={**new.buffers, **replaced})


def _refuse_renamed(old: dict[str, Tensor], new: dict[str, Tensor]) -> None:
    """Half of what is gone is in modules most of whose tensors a new one has by the same names.

    Less than that is a coincidence, as between a language model's head and a classifier.
    """

    def modules(names: Iterable[str]) -> set[str]:
        return {name[: i + 1] for name in names for i, char in enumerate(name) if char == "."}

    kept, added = modules(new), {name: new[name].shape for name in new.keys() - old.keys()}
    gone: dict[str, dict[str, torch.Size]] = {}  # the outermost modules, or else tensors' owners
    for name in old.keys() - new.keys():
        module = min(modules([name]) - kept, default=max(modules([name]), default=""))
        gone.setdefault(module, {})[name.removeprefix(module)] = old[name].shape
    twins = {}
    for (module, shapes), other in itertools.product(gone.items(), sorted(modules(added) | {""})):
        if 2 * sum(added.get(other + key) == x for key, x in shapes.items()) > len(shapes):
            twins[module] = other
    if twins and 2 * sum(len(gone[module]) for module in twins) >= len(old.keys() - new.keys()):
        module, other = min(twins.items())
        raise ArgumentError(
            f"The module {module[:-1]!r} seems to have been renamed to {other[:-1]!r}, which would "
            "start untrained. Give it its old name. If it is a new module, pass strict=False."
        )


def _from_optimizer(optimizer: torch.optim.Optimizer, new: TrainState, lost: list[str]) -> None:
    names = {id(param): name for name, param in new._skeleton.originals.items()}
    params = [param for group in optimizer.param_groups for param in group["params"]]
    shared = {names[id(param)]: param for param in params if id(param) in names}
    if not shared:
        raise ArgumentError(
            "The optimizer has none of the parameters that `like` trains. Make that state with "
            "step.init(model), from the same model object that the optimizer updates."
        )
    weights = by_name(new._params)
    for name, param in shared.items():
        if not torch.equal(own := full_tensor(weights[name]), full_tensor(param).to(own)):
            raise ArgumentError(
                f"The optimizer's parameter {name!r} has changed since `like` was made. Make that "
                "state now, with step.init(model)."
            )
    states = {names[id(p)]: own for p, own in optimizer.state.items() if id(p) in names and own}
    left = _carry_over([_torch_entry(name, own) for name, own in states.items()], new)
    _note(lost, "the optimizer state of", left)
    updates = max((int(own.get("step", 0)) for own in states.values()), default=0)
    parts = {entry.part for entry in _opt_entries(new) if entry.param in states}
    for counters in [new.counters, *[new._extras[f"{part}{COUNTERS}"] for part in parts if part]]:
        counters.steps.fill_(updates)
        counters.updates.fill_(updates)


def _leaves(state: TrainState) -> Iterator[tuple[tuple[Any, ...], Tensor]]:
    fields = {name: state._trees()[name] for name in ("counters", "rng", "carry", "extras")}
    return ((path, x) for path, x in pytree.walk(unpack(fields)) if isinstance(x, Tensor))


def _note(lost: list[str], what: str, names: list[str]) -> None:
    more = f" and {len(names) - _MOST_NAMED} more" if len(names) > _MOST_NAMED else ""
    if names:
        lost.append(f"{what} {', '.join(map(repr, names[:_MOST_NAMED]))}{more}")


# An optimizer's state, a parameter at a time, whatever chains and groups it is nested in. An entry
# is all that one optimizer keeps for one parameter. It is carried over whole or not at all: half of
# Adam's moments would make for a wrong update.


_STEP, _STARTED = "step", "started"


class _OptEntry(NamedTuple):
    part: str  # of a sequence; none fits any
    param: str
    tensors: dict[str, Tensor]  # such as exp_avg

    @property
    def kind(self) -> set[str]:
        """Without the counts, which some of torch's optimizers lack and others do not need."""
        return self.tensors.keys() - {_STEP, _STARTED}


def _part_prefixes(state: TrainState) -> list[str]:
    """Those of its sequences, each as `"name/"`."""
    return [name.removesuffix(COUNTERS) for name in state._extras if name.endswith(f"/{COUNTERS}")]


def _opt_entries(state: TrainState) -> list[_OptEntry]:
    names = set(state._skeleton.layout.names)
    return list(_entries(unpack(state._opt_state), names, _part_prefixes(state), ""))


def _torch_entry(param: str, own: Mapping[str, Any]) -> _OptEntry:
    values = {_STEP: 1, _STARTED: True, **own}
    if "variance" in values:  # Adafactor's for a vector, which ours keeps as one factor
        variance = values.pop("variance")
        values |= {"row_var": variance, "col_var": variance.new_zeros(())}
    return _OptEntry("", param, {k: torch.as_tensor(x) for k, x in values.items() if x is not None})


def _entries(tree: Tree, names: set[str], parts: list[str], part: str) -> Iterator[_OptEntry]:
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
    yield from (_OptEntry(part, name, tensors) for name, tensors in found.items())


def _by_param(tree: Tree, names: set[str]) -> dict[str, Tensor] | None:
    leaves = by_name(tree)
    return leaves if leaves and leaves.keys() <= names else None


def _masters(state: TrainState) -> list[dict[str, Tensor]]:
    """Those of the optimizers, and those of the targets of `track`."""
    found = [{x.param: x.tensors["master"]} for x in _opt_entries(state) if x.kind == {"master"}]
    return found + [tree for slot, tree in state._extras.items() if f"/{MASTER}" in f"/{slot}"]


def _copies_of_weights(state: TrainState) -> list[dict[str, Tensor]]:
    """The slots and optimizer state that start as the weights, as an average or a master does."""
    params = by_name(state._params)

    def is_copy(key: str, leaves: dict[str, Tensor]) -> bool:
        if any(leaf.shape != params[name].shape for name, leaf in leaves.items()):
            return False
        numeric = {name: x for name, x in leaves.items() if x.dtype != torch.bool}
        pairs = ((full_tensor(x), full_tensor(params[name])) for name, x in numeric.items())
        verdicts = [(torch.equal(x, p.to(x.dtype)), x.any()) for x, p in pairs]
        # If the weights are zero, only its name tells a copy from a sum that starts at zero.
        named = any(f"/{key}".endswith(f"/{x}") for x in (*state._skeleton.averages, "eval_params"))
        return all(equal for equal, _ in verdicts) and (named or any(x for _, x in verdicts))

    trees = [unpack(state._extras), unpack(state._opt_state)]
    found = [x for tree in trees for x in _trees_by_param(tree, set(params))]
    buffers = [tree for slot, tree in state._extras.items() if slot.endswith(OF_BUFFERS)]
    return _masters(state) + buffers + [leaves for key, leaves in found if is_copy(key, leaves)]


def _trees_by_param(tree: Tree, names: set[str]) -> Iterator[tuple[str, dict[str, Tensor]]]:
    for key, child in pytree.children(tree) or ():
        leaves = _by_param(child, names)
        yield from _trees_by_param(child, names) if leaves is None else [(str(key), leaves)]


def _carry_over(entries: list[_OptEntry], new: TrainState) -> list[str]:
    """Write those that fit into `new`. Returns the parameters with an entry that does not."""
    left: dict[str, list[_OptEntry]] = {}
    for entry in entries:
        left.setdefault(entry.param, []).append(entry)
    for target in _opt_entries(new):
        sources = left.get(target.param, [])
        for index, source in enumerate(sources):
            if _fits(source, target):
                for key in target.tensors.keys() & source.tensors.keys():
                    state_dict.put(target.tensors[key], source.tensors[key])
                del sources[index]
                break
    # A master is no state of an optimizer's: its weight has been carried over.
    return [name for name, rest in left.items() if any(x.kind != {"master"} for x in rest)]


def _carry_over_the_rest(old: TrainState, new: TrainState) -> list[str]:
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


def _fits(source: _OptEntry, target: _OptEntry) -> bool:
    same_part = source.part == target.part or "" in (source.part, target.part)
    same_shapes = (source.tensors[key].shape == target.tensors[key].shape for key in target.kind)
    return same_part and source.kind == target.kind and all(same_shapes)
