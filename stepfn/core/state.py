"""The training state."""

import copy
import operator
from collections.abc import Mapping, Sequence
from typing import Any, ClassVar, NamedTuple, Protocol

import attrs
import torch
from torch import Tensor

from stepfn.comm import tensor_parallel
from stepfn.compat import devices, records, torch_private
from stepfn.core.donation import Donatable, unshare
from stepfn.core.loss_scale import Scaler
from stepfn.core.scope import Scope
from stepfn.core.slots import INITIAL_CARRY, LR_SCALE
from stepfn.errors import CONVERT, ArgumentError, StateError, check_count, check_flag, check_number
from stepfn.metrics.merge import Reported, recall, values_of
from stepfn.metrics.rules import Metrics
from stepfn.model import frozen
from stepfn.model.live import LiveSkeleton
from stepfn.model.module import take_apart
from stepfn.model.skeleton import Skeleton
from stepfn.tensors import ops, prng, pytree
from stepfn.tensors.flat import FlatTree, LooseTree, storage, unpack
from stepfn.tensors.pytree import Tree

_FIELDS = ("params", "buffers", "opt_state", "scaler", "rng", "carry", "counters", "extras")


class Counters(NamedTuple):
    steps: Tensor
    updates: Tensor
    skipped: Tensor


@attrs.frozen(
    these={name: attrs.field() for name in (*_FIELDS, "_skeleton")},
    init=False,
    eq=False,
    repr=False,
    slots=False,
)
class TrainState:
    """Everything that training changes, as an immutable pytree of tensors. `step.init` makes one.

    It holds what a plain loop keeps in the model, the optimizer, the scaler and the generator.

    stepfn's own slots in `extras` are `initial_carry`, `lr_scale`, `ema`, `ema.buffers`, `masks`,
    `pending`, `spikes/...`, `master/...`, `every/calls`, and `name/...` for each part of a
    `sequence`.

    A state can be pickled if its model can and it is not sharded. Only the same version of stepfn
    can load that pickle.

    Attributes:
        buffers: The module's buffers and frozen parameters, by name.
        scaler: The loss scale, as `scaler.scale`; `None` without one.
        rng: The seed and a count of steps, on the host.
        carry: What the loss hands from one microbatch to the next.
        counters: The int64 counts `steps` (calls), `updates` (applied) and `skipped`.

    Examples:
        >>> state = sf.make_step(torch.mul, optim.sgd()).init({"w": torch.zeros(())})
        >>> state.replace(params={"w": torch.ones(())}).params, state.params
        ({'w': tensor(1.)}, {'w': tensor(0.)})
    """

    buffers: dict[str, Tensor]
    scaler: Scaler | None
    rng: Tensor
    carry: Tree
    counters: Counters
    _trained: Donatable
    _extras: dict[str, Tree]  # with the trees that are shaped like the parameters still flat
    _skeleton: Skeleton  # the model without its tensors
    _reported: Reported  # by name, the last metrics that came with it, with their rules

    _scope: ClassVar[Scope] = Scope()  # Only an `InCall` has one of its own.
    _packed: ClassVar["Packed | None"] = None

    def __init__(self, *, skeleton: Skeleton, **fields: Tree) -> None:
        trained = Donatable(fields["params"], fields["opt_state"])
        trained.expose()
        records.fill(self, _trained=trained, _skeleton=skeleton, _reported={})
        records.fill(self, **{name: fields[name] for name in ("scaler", "rng", "counters")})
        buffers, carry, extras = unshare([fields[x] for x in ("buffers", "carry", "extras")])
        records.fill(self, buffers=buffers, carry=carry, _extras=extras)

    @property
    def params(self) -> Tree:
        """A dict by `named_parameters()` name, or the pytree that `init` was given."""
        return unpack(self._exposed().params)

    @property
    def opt_state(self) -> Tree:
        """The optimizer's state, such as `opt_state["exp_avg"][name]`."""
        return unpack(self._exposed().opt_state)

    @property
    def extras(self) -> dict[str, Tree]:
        """The named slots of combinators, such as `"ema"`."""
        extras: dict[str, Tree] = unpack(self._extras)
        return extras

    @property
    def device(self) -> torch.device:
        """Where its tensors lie."""
        if self._packed is not None:
            return self._packed.device
        params = self._trained.params
        return params.device if isinstance(params, FlatTree) else storage(params)[0].device

    @property
    def training(self) -> bool:
        """False while the state passes through `eval_step`."""
        return self._scope.training

    def replace(self, **changes: Tree) -> "TrainState":
        """A state with these fields changed, which shares all other tensors with this one."""
        self._exposed()
        for name, value in changes.items():
            if name not in _FIELDS:
                raise ArgumentError(f"A state has no field {name!r}; it has {', '.join(_FIELDS)}.")
            check_tensors(name, value)
        # New containers, so that changing the caller's own cannot change the state.
        changes = {name: ops.map(lambda leaf: leaf, value) for name, value in changes.items()}
        return _restore({**self._trees(), **changes}, self._skeleton, self._scope)

    def with_extra(self, name: str, value: Tree) -> "TrainState":
        """A state with `extras[name]` set to a pytree of tensors."""
        new = self.replace(extras={name: value})
        return new._evolve(extras={**self._extras, **new._extras})

    def with_lr_scale(self, scale: float | Sequence[float] | Tensor) -> "TrainState":
        """A state whose learning rates are all multiplied by `scale`, in place of any earlier one.

        A stack of states takes one number, or one for each member.

        The multiplier is `extras["lr_scale"]`. Adding the first one may compile or capture a step
        once more, and changing it does not. Rprop reads its rate only once.
        """
        members, dtype = self.rng.shape[:-1], ops.precise(self.device)
        if not isinstance(scale, Tensor):
            for number in scale if isinstance(scale, Sequence) else [scale]:
                check_number("scale", number)
        value = torch.as_tensor(scale, dtype=dtype)
        if value.shape not in ((), members):
            wanted = f"one number or {members[0]}" if members else "one number"
            raise ArgumentError(f"scale must be {wanted}, but has shape {tuple(value.shape)}.")
        return self.with_extra(LR_SCALE, devices.send(value.expand(members).clone(), self.device))

    def fold_in(self, tag: str | int) -> "TrainState":
        """The same state, with other random numbers for what is called on it.

        Each tag gives its own. The state that a step returns has no trace of the tag.
        """
        self._trained.check()
        prng.check_tag("fold_in", tag)
        return self._at(next_tags=(*self._scope.position.next_tags, tag))

    def clone(self) -> "TrainState":
        """A state with a copy of every tensor."""
        self._trained.check()
        with devices.trainable_results():
            return self._evolve(**ops.clone(self._trees()))

    def __repr__(self) -> str:
        if self._trained.spent:
            return "TrainState(donated)"
        sizes = [leaf.numel() for leaf in pytree.leaves(self._skeleton.layout.like)]
        parts = [self._skeleton.name, f"params={sum(sizes):,} in {len(sizes)} tensors"]
        if not torch_private.tracing() and all(isinstance(n, Tensor) for n in self.counters):
            parts += [f"{name}={n.tolist()}" for name, n in self.counters._asdict().items()]
        if self._extras:
            parts.append(f"extras={list(self._extras)}")
        return f"TrainState({', '.join(parts)})"

    def __copy__(self) -> "TrainState":
        return self.replace()

    def __deepcopy__(self, memo: dict[int, Any]) -> "TrainState":
        """With its scope, which a pickle leaves behind."""
        self._trained.check()
        return _restore(copy.deepcopy(self._trees(), memo), self._skeleton, self._scope)

    def __reduce__(self) -> tuple[Any, ...]:
        self._exposed()
        return _restore, (self._trees(), self._skeleton)

    # The rest is for all of stepfn's own code, which keeps trees flat and skips the checks. The
    # underscores hide it from users, as those of a named tuple's methods do.

    @property
    def _params(self) -> Tree:
        """Usually a `FlatTree`."""
        return (self if self._packed is None else _unpacked(self))._trained.params

    @property
    def _opt_state(self) -> Tree:
        return (self if self._packed is None else _unpacked(self))._trained.opt_state

    def _exposed(self) -> Donatable:
        trained = (self if self._packed is None else _unpacked(self))._trained
        trained.expose()
        return trained

    def _trees(self) -> dict[str, Tree]:
        return {name: getattr(self, _STORED[name]) for name in _FIELDS}

    def _device_trees(self) -> dict[str, Tree]:
        """All but `rng`, which stays on the host."""
        return {name: getattr(self, _STORED[name]) for name in _FIELDS if name != "rng"}

    def _to(self, device: torch.device) -> "TrainState":
        self._trained.check()
        fields = self._device_trees()
        if all(tensor.device == device for tensor in storage(fields)):
            return self
        return self._evolve(**ops.map(lambda leaf: devices.send(leaf, device), fields))

    def _fetched(self) -> "TrainState":
        """The state where it can be worked on outside a step, as `DeviceOps.fetch` says."""
        place = devices.workplace(self.device)
        return self if place == self.device else self._to(place)

    def _slot(self, name: str) -> Tree:
        if name not in self._extras:
            raise missing_slot(name)
        return self._extras[name]

    def _with_slot(self, name: str, value: Tree) -> "TrainState":
        return self._evolve(extras={**self._extras, name: value})

    def _evolve(self, **changes: Any) -> "TrainState":
        """Like `replace`. New `params` or `opt_state` must share nothing with a live state."""
        if self._packed is not None:
            _unpacked(self)
        if "params" in changes or "opt_state" in changes:
            params = changes.pop("params", self._trained.params)
            opt_state = changes.pop("opt_state", self._trained.opt_state)
            changes["trained"] = Donatable(params, opt_state)
        return records.twin(self, type(self), _ALL, {_STORED[k]: x for k, x in changes.items()})

    def _sharing(self, **changes: Any) -> "TrainState":
        """`_evolve`, with `params` or `opt_state` that may share memory with this state's."""
        self._exposed()
        new = self._evolve(**changes)
        new._exposed()
        return new

    def _in(self, scope: Scope) -> "TrainState":
        """This state inside a call, or with the first scope, outside any."""
        if scope is TrainState._scope:
            return records.twin(self, TrainState, _ALL, {}, without="_scope")
        return records.twin(self, InCall, _ALL, {"_scope": scope})

    def _within(self, **changes: Any) -> "TrainState":
        """This state, in a scope with these changes."""
        return self._in(self._scope._replace(**changes))

    def _at(self, **changes: Any) -> "TrainState":
        """This state, at a position with these changes."""
        return self._within(position=self._scope.position._replace(**changes))

    def _report(self, metrics: Reported) -> tuple["TrainState", Metrics]:
        """What a step returns: plain tensors, and a state that has their rules by name."""
        return self._evolve(reported=metrics), values_of(metrics)

    def _recall(self, metrics: Mapping[str, Any]) -> dict[str, Any]:
        """The metrics that came with this state, with their rules."""
        reported = self._reported
        if [*metrics] == [*reported] and all(
            map(operator.is_, metrics.values(), reported.values())
        ):
            return dict(reported)
        return recall(metrics, [reported])

    def _rng_offset(self) -> int:
        """How many steps have drawn from `rng`, which the host knows without waiting."""
        if (live := self._scope.live) is not None:
            return live.calls
        return self._packed.rng_offset() if self._packed else int(self.rng.flatten().tolist()[-1])


class InCall(TrainState):
    """A state on its way through a stack, with what the layers must know of the call.

    A user's layer hands on nothing but a state and a batch, so the `Scope` has to travel this way.
    A step never returns one to its caller.
    """


_HIDDEN = "params", "opt_state", "extras", "skeleton", "trained", "reported", "scope"
_STORED = {name: f"_{name}" if name in _HIDDEN else name for name in (*_FIELDS, *_HIDDEN)}
_ALL = tuple(stored for name, stored in _STORED.items() if name not in ("params", "opt_state"))


def _restore(fields: dict[str, Tree], skeleton: Skeleton, scope: Scope | None = None) -> TrainState:
    state = TrainState(skeleton=skeleton, **{**dict.fromkeys(_FIELDS), **fields})
    return state if scope is None else state._in(scope)


def _flatten(state: TrainState) -> tuple[dict[str, Tree], tuple[Skeleton, Scope]]:
    state._exposed()
    # To torch `None` is a leaf, and a state's leaves are all tensors.
    fields = {name: unpack(tree) for name, tree in state._trees().items() if tree is not None}
    return fields, (state._skeleton, state._scope)


for _cls in (TrainState, InCall):
    torch_private.register_pytree(_cls, _flatten, lambda fields, static: _restore(fields, *static))
InCall.__name__ = "TrainState"  # as an error about a user's layer must call it


# A recorded step returns its state packed into a few tensors, whatever the count of its own. The
# fields are cut from those when someone first reads one, which a training loop never does.


class Packed(Protocol):
    @property
    def device(self) -> torch.device: ...

    def trained(self) -> Sequence[Tensor]:
        """The buffers that a donation writes over."""

    def without_trained(self) -> "Packed": ...

    def rng_offset(self) -> int: ...

    def counters(self) -> Counters: ...

    def model(self) -> tuple[Sequence[Tensor], dict[str, Tensor]] | None:
        """The parameters' flat buffers and the module's buffers, if it holds one flat model."""

    def fields(self) -> dict[str, Tree]: ...


def packed_state(
    like: TrainState, packed: Packed, keeps_trained: bool, reported: Reported
) -> TrainState:
    """The next state, as a recorded step has left it."""
    new, trained = object.__new__(TrainState), like._trained
    trained = trained if keeps_trained else Donatable(None, None)
    vars(new).update(_packed=packed, _skeleton=like._skeleton, _trained=trained, _reported=reported)
    return new


def _unpacked(state: TrainState) -> TrainState:
    """From here on the fields count, since whoever has them may mark or replace their tensors."""
    assert state._packed is not None
    with devices.trainable_results():
        fields = state._packed.fields()
    params, opt_state, trained = fields.pop("params"), fields.pop("opt_state"), state._trained
    if trained.params is None:  # or else a state that shares them has been unpacked already
        trained.params, trained.opt_state = params, opt_state
    records.fill(state, _packed=None, **{_STORED[name]: tree for name, tree in fields.items()})
    return state


class _UnpackedOnRead:
    """A field of a packed state. Any other state has its own, which hides this one."""

    def __init__(self, name: str) -> None:
        self.name = name

    def __get__(self, state: Any, owner: type | None = None) -> Any:
        if state is None:
            return self
        if self.name == "counters":  # which a loop reads in each step
            return state._packed.counters()
        return getattr(_unpacked(state), self.name)


for _name in ("buffers", "scaler", "rng", "carry", "counters", "_extras"):
    setattr(TrainState, _name, _UnpackedOnRead(_name))


def donated_tensors(state: TrainState) -> Tree:
    """Those that a donation consumes, as the state holds them now."""
    return state._packed.trained() if state._packed else (state._params, state._opt_state)


def without_trained(state: TrainState) -> TrainState:
    """For a loop that may read the small fields later. It keeps no parameters alive."""
    if state._packed is not None:
        if (packed := state._packed.without_trained()) is state._packed:
            return state
        return packed_state(state, packed, False, state._reported)
    return state._evolve(params=None, opt_state=None, extras={})


class Start(NamedTuple):
    """The arguments of `init`."""

    model: Any
    seed: int | None
    carry: Tree
    share_frozen: bool


def new_state(start: Start, device: torch.device | None = None) -> TrainState:
    """`device` is given for a model on the meta device, whose values come later."""
    model, seed, carry, share_frozen = start
    check_flag("share_frozen", share_frozen)
    if seed is not None:
        check_count("seed", seed, least=-(2**63))
    check_tensors("carry", carry)
    skeleton, params, buffers = take_apart(model, device is not None, share_frozen)
    device, rng = device or params.device, prng.initial(None if seed is None else int(seed))
    if skeleton.layout.shard_spec is not None and not params.buffers[0].is_meta:
        rng = tensor_parallel.align(skeleton.layout.shard_spec, params, buffers, rng)
    carry = ops.map(lambda leaf: leaf.detach().to(device, copy=True), carry)
    zero = torch.zeros((), dtype=torch.int64, device=device)
    return TrainState(
        params=params,
        buffers=buffers,
        opt_state=None,
        scaler=None,
        rng=rng,
        carry=carry,
        counters=Counters(zero, zero.clone(), zero.clone()),
        extras={} if carry is None else {INITIAL_CARRY: ops.clone(carry)},
        skeleton=skeleton,
    )


def live_state(skeleton: LiveSkeleton, seeded: bool) -> TrainState:
    """A view of a module. Unless it is `seeded`, the global generator does not move."""
    params = LooseTree(skeleton.layout, list(skeleton.params.values()))
    zero = torch.zeros((), dtype=torch.int64, device=params.device)
    fields = {"rng": prng.initial(None if seeded else 0), "counters": Counters(zero, zero, zero)}
    # Not through the constructor, which would pack the parameters to look at their memory.
    empty = _restore({**fields, "extras": {}}, skeleton)
    return empty._evolve(params=params, buffers=dict(skeleton.buffers_like))


def check_state(state: object) -> None:
    if not isinstance(state, TrainState):
        raise StateError(
            f"Expected a TrainState, but got {pytree.summary(state)}. Make one with state = "
            "step.init(model), and continue with state, metrics = step(state, batch)."
        )
    state._trained.check()


def missing_slot(name: object) -> StateError:
    return StateError(
        f"state.extras[{name!r}] is missing: the state is from another step. {CONVERT}"
    )


def check_tensors(name: str, tree: Tree) -> None:
    for path, leaf in pytree.walk(tree):
        if leaf is not None and not isinstance(leaf, Tensor):
            raise ArgumentError(
                f"{pytree.describe(name, path)} is {pytree.summary(leaf)}, but a state holds "
                "only tensors. Wrap a number in torch.tensor()."
            )


def to_module(state: TrainState, *, share_frozen: bool = False) -> Any:
    """An ordinary module with a copy of the state's values. For a pytree model, a copy of it.

    It equals `copy.deepcopy(model)` with the state loaded into it. Sharded parameters are gathered,
    so all ranks must call this. From XLA it comes to the host.

    Args:
        state: The state.
        share_frozen: Use the state's frozen parameters, and no copy. Do not write to them then, as
            merging an adapter does.

    Examples:
        >>> state = sf.grad(lambda model, x: model(x).sum()).init(nn.Linear(2, 1))
        >>> sf.to_module(state)
        Linear(in_features=2, out_features=1, bias=True)
    """
    check_state(state)
    check_flag("share_frozen", share_frozen)
    state = state._fetched()
    skeleton = state._skeleton
    skeleton.check(state.buffers)
    params = skeleton.shards.gathered(skeleton.layout.params(state._params))
    constants = skeleton.constants(state.buffers)
    buffers = frozen.copied(state.buffers, constants, share_frozen, "to_module")
    return (skeleton.unsharded or skeleton).rebuild(params.leaves(), buffers)


def own_copy(state: TrainState) -> TrainState:
    """A state that no donation of the other can touch. Frozen parameters stay shared."""
    return state._evolve(params=ops.clone(state._params), opt_state=ops.clone(state._opt_state))
