"""`transfer`: going on with another model, other trained parameters or another optimizer."""

import itertools
from collections.abc import Iterable, Iterator
from typing import Any

import torch
from torch import Tensor

from stepfn.checkpoint import opt_entries, state_dict
from stepfn.core import TrainState
from stepfn.core.loss_scale import is_fixed
from stepfn.core.slots import COUNTERS, INITIAL_CARRY, LR_SCALE, MASTER
from stepfn.core.state import check_state
from stepfn.errors import ArgumentError, StateError, warn
from stepfn.model import frozen
from stepfn.tensors import ops, pytree
from stepfn.tensors.flat import unpack
from stepfn.tensors.names import by_name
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
    weights, copies = _precise_weights(old), opt_entries.copies_of_weights(new)
    new = _with_weights(old, weights, new, lost)
    for name, leaf in [item for leaves in copies for item in leaves.items() if item[0] in weights]:
        state_dict.put(leaf, weights[name])
    entries = opt_entries.of_state(old)
    trained = by_name(old._params).keys() & by_name(new._params).keys()
    left = opt_entries.carry_over(entries, new)
    _note(lost, "the optimizer state of", [name for name in left if name in trained])
    _note(lost, "the optimizer's", opt_entries.carry_over_the_rest(old, new))

    # If one step has become a sequence, the parts that go on with its work get its counters too.
    parts = [] if opt_entries.parts_of(old) else opt_entries.parts_of(new)
    before = {entry.param for entry in entries} or trained
    for part in list(parts):
        own = {entry.param for entry in opt_entries.of_state(new) if entry.part == part}
        if own and own.isdisjoint(before):
            parts.remove(part)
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
    for name, master in [item for found in opt_entries.masters(state) for item in found.items()]:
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
        if name in constants and _are_equal(source, target):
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


def _are_equal(one: Tensor, other: Tensor) -> bool:
    whole = frozen.is_whole(one) and frozen.is_whole(other)
    return whole and frozen.checksum(one) == frozen.checksum(other)


def _from_optimizer(optimizer: torch.optim.Optimizer, new: TrainState, lost: list[str]) -> None:
    names = {id(param): name for name, param in new._skeleton.originals.items()}
    params = [param for group in optimizer.param_groups for param in group["params"]]
    if not any(id(param) in names for param in params):
        raise ArgumentError(
            "The optimizer has none of the parameters that `like` trains. Make that state with "
            "step.init(model), from the very model that the optimizer updates."
        )
    weights = by_name(new._params)
    for name, param in [(names[id(param)], param) for param in params if id(param) in names]:
        if not torch.equal(own := full_tensor(weights[name]), full_tensor(param).to(own)):
            raise ArgumentError(
                f"The optimizer's parameter {name!r} has changed since `like` was made. Make that "
                "state now, with step.init(model)."
            )
    states = {names[id(p)]: own for p, own in optimizer.state.items() if id(p) in names and own}
    left = opt_entries.carry_over(opt_entries.of_torch(states), new)
    _note(lost, "the optimizer state of", left)
    updates = max((int(own.get("step", 0)) for own in states.values()), default=0)
    parts = {entry.part for entry in opt_entries.of_state(new) if entry.param in states}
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
