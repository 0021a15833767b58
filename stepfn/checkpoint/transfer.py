"""`transfer`: going on with another model, other trained parameters or another optimizer."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from stepfn.checkpoint import opt_entries, state_dict
from stepfn.core import TrainState
from stepfn.core.loss_scale import is_fixed
from stepfn.core.slots import COUNTERS, INITIAL_CARRY, LR_SCALE
from stepfn.core.state import check_state
from stepfn.errors import ArgumentError, StateError, warn
from stepfn.model import frozen
from stepfn.tensors import ops, pytree
from stepfn.tensors.flat import unpack
from stepfn.tensors.names import by_name
from stepfn.tensors.sharding import full_tensor
from stepfn.tensors.subclasses import is_subclass

_MOST_NAMED = 4


def transfer(old: TrainState | torch.optim.Optimizer, like: TrainState) -> TrainState:
    """The state `like`, with everything from `old` that fits by name and shape.

    That is the weights, whether trained or frozen; the optimizer state of the parameters that both
    train; and the counters, random numbers, loss scale and slots. The rest stays as in `like`, but
    a new average starts from the old weights.

    Use it to unfreeze layers, or to go on with a new head or another optimizer. One warning lists
    what `old` has and the result lacks. If a state is sharded, all ranks must call this.

    Args:
        old: A state. Or a `torch.optim` optimizer over the model that `like` was made from, which
            gives its moments and its count of updates.
        like: A state from the new step's `init`.

    Raises:
        ArgumentError: If the two have no parameter in common.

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
    if isinstance(old, TrainState) and LR_SCALE in old.slots:  # which needs no layer
        like = like.with_lr_scale(1.0)
    lost: list[str] = []
    with torch.inference_mode(False), torch.no_grad():
        new = _copy_of(like.on_host())
        if isinstance(old, torch.optim.Optimizer):
            _from_optimizer(old, new, lost)
        else:
            new = _from_state(old.on_host(), new, lost)
        new = state_dict.finished(new, like).evolve(skeleton=new.skeleton)
    if lost:
        warn(f"transfer() could not carry over {'; '.join(lost)}.")
    return new.to_device(like.device)


def _copy_of(like: TrainState) -> TrainState:
    """In tensors that can be written through their views. Frozen parameters stay shared."""
    constants = like.skeleton.constants(like.buffers)
    new = state_dict.blank(like, keep=constants)
    sources = state_dict.pieces(like, 0, without=constants)
    for name, piece in state_dict.pieces(new, 0, without=constants).items():
        piece.tensor.copy_(sources[name].tensor.to_dense())
    return new


def _from_state(old: TrainState, new: TrainState, lost: list[str]) -> TrainState:
    copies = opt_entries.copies_of_params(new)
    new = _with_weights(old, new, lost)
    weights = by_name(new.flat_params)
    for name, leaf in [item for leaves in copies for item in leaves.items()]:
        state_dict.put(leaf, weights[name])
    trained = by_name(old.flat_params).keys() & by_name(new.flat_params).keys()
    left = opt_entries.carry_over(opt_entries.of_state(old), new)
    _note(lost, "the optimizer state of", [name for name in left if name in trained])
    _note(lost, "the optimizer's", opt_entries.carry_over_the_rest(old, new))

    fields = ["counters", "rng", "carry", "extras"]
    targets, missed = dict(_leaves(new, fields)), []
    if old.scaler and new.scaler and not is_fixed(new.scaler.rule):
        ops.map(state_dict.put, new.scaler.tensors(), old.scaler.tensors())
    for path, source in _leaves(old, fields):
        if not state_dict.put(targets.get(path), source):
            missed.append(path[1] if path[0] == "extras" and path[1] != INITIAL_CARRY else "carry")
    _note(lost, "all of", list(dict.fromkeys(missed)))
    return new


def _with_weights(old: TrainState, new: TrainState, lost: list[str]) -> TrainState:
    """A frozen parameter that gets other values than the model's is saved from then on."""
    sources = {**by_name(old.flat_params), **old.buffers}
    targets = {**by_name(new.flat_params), **new.buffers}
    constants, replaced = new.skeleton.constants(new.buffers), dict[str, Tensor]()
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
    skeleton = new.skeleton.tracking(replaced) if replaced else new.skeleton
    return new.evolve(buffers={**new.buffers, **replaced}, skeleton=skeleton)


def _are_equal(one: Tensor, other: Tensor) -> bool:
    whole = frozen.is_whole(one) and frozen.is_whole(other)
    return whole and frozen.checksum(one) == frozen.checksum(other)


def _from_optimizer(optimizer: torch.optim.Optimizer, new: TrainState, lost: list[str]) -> None:
    names = {id(param): name for name, param in new.skeleton.originals.items()}
    params = [param for group in optimizer.param_groups for param in group["params"]]
    if not any(id(param) in names for param in params):
        raise ArgumentError(
            "The optimizer has none of the parameters that `like` trains. Make that state with "
            "step.init(model), from the very model that the optimizer updates."
        )
    weights = by_name(new.flat_params)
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
    for counters in [new.counters, *[new.slots[f"{part}{COUNTERS}"] for part in parts if part]]:
        counters.steps.fill_(updates)
        counters.updates.fill_(updates)


def _leaves(state: TrainState, fields: list[str]) -> Iterator[tuple[tuple[Any, ...], Tensor]]:
    found = pytree.walk(unpack({field: state.trees()[field] for field in fields}))
    return ((path, leaf) for path, leaf in found if isinstance(leaf, Tensor))


def _note(lost: list[str], what: str, names: list[str]) -> None:
    more = f" and {len(names) - _MOST_NAMED} more" if len(names) > _MOST_NAMED else ""
    if names:
        lost.append(f"{what} {', '.join(map(repr, names[:_MOST_NAMED]))}{more}")
