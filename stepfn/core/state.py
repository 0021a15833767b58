"""The training state."""

import copy
from collections.abc import Mapping, Sequence
from typing import Any, ClassVar, NamedTuple

import attrs
import torch
from torch import Tensor

from stepfn.comm import tensor_parallel
from stepfn.compat import devices, torch_private
from stepfn.core.donation import Claim, unshare
from stepfn.core.loss_scale import Scaler
from stepfn.core.packed import Packed, UnpackedOnRead, unpack_state
from stepfn.core.scope import Scope
from stepfn.core.slots import INITIAL_CARRY, LR_SCALE
from stepfn.errors import ArgumentError, StateError, check_count, check_flag, check_number
from stepfn.metrics.aggregate import publish
from stepfn.metrics.rules import Metrics, MetricValue
from stepfn.model import frozen
from stepfn.model.module import take_apart
from stepfn.model.skeleton import Skeleton
from stepfn.tensors import ops, prng, pytree
from stepfn.tensors.flat import FlatTree, storage, unpack
from stepfn.tensors.pytree import Tree

_FIELDS = ("params", "buffers", "opt_state", "scaler", "rng", "carry", "counters", "extras")


class Counters(NamedTuple):
    steps: Tensor
    updates: Tensor
    skipped: Tensor


@attrs.frozen(init=False, eq=False, repr=False, slots=False)
class TrainState:
    """Everything that training changes, as an immutable pytree of tensors. `step.init` makes one.

    It holds what a plain loop keeps in the model, the optimizer, the scaler and the generator.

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

    flat_params: Tree = attrs.field(alias="params")  # usually a `FlatTree`
    buffers: dict[str, Tensor]
    flat_opt_state: Tree = attrs.field(alias="opt_state")
    scaler: Scaler | None
    rng: Tensor
    carry: Tree
    counters: Counters
    slots: dict[str, Tree] = attrs.field(alias="extras")
    skeleton: Skeleton
    scope: Scope
    claim: Claim
    packed: ClassVar[Packed | None] = None  # A state that has its own lacks the fields until read.
    reported: ClassVar[Metrics] = {}  # the metrics that the last step returned with it

    def __init__(
        self, *, skeleton: Skeleton, scope: Scope, claim: Claim | None = None, **fields: Tree
    ) -> None:
        if claim is not None:  # from attrs.evolve
            claim.check()
        trained, claim = (fields["params"], fields["opt_state"]), Claim()
        claim.file(trained)
        object.__setattr__(self, "flat_params", trained[0])
        object.__setattr__(self, "flat_opt_state", trained[1])
        object.__setattr__(self, "skeleton", skeleton)
        object.__setattr__(self, "scope", scope)
        object.__setattr__(self, "claim", claim)
        for name in ("scaler", "rng", "counters"):
            object.__setattr__(self, name, fields[name])
        for name in ("buffers", "carry", "extras"):
            object.__setattr__(self, _ATTRIBUTES[name], unshare(fields[name]))

    @property
    def params(self) -> Tree:
        """A dict by `named_parameters()` name, or the pytree that `init` was given."""
        self.expose()
        return unpack(self.flat_params)

    @property
    def opt_state(self) -> Tree:
        """The optimizer's state, such as `opt_state["exp_avg"][name]`."""
        self.expose()
        return unpack(self.flat_opt_state)

    @property
    def extras(self) -> dict[str, Tree]:
        """The named slots of combinators, such as `"ema"`."""
        extras: dict[str, Tree] = unpack(self.slots)
        return extras

    @property
    def device(self) -> torch.device:
        """Where its tensors lie."""
        if self.packed is not None:
            return self.packed.device
        params = self.flat_params
        return params.device if isinstance(params, FlatTree) else storage(params)[0].device

    @property
    def training(self) -> bool:
        """False while the state passes through `eval_step`."""
        return self.scope.training

    def replace(self, **changes: Tree) -> "TrainState":
        """A state with these fields changed, which shares all other tensors with this one."""
        self.expose()
        for name, value in changes.items():
            if name not in _FIELDS:
                raise ArgumentError(f"A state has no field {name!r}; it has {', '.join(_FIELDS)}.")
            check_tensors(name, value)
        # New containers, so that changing the caller's own cannot change the state.
        changes = {name: ops.map(lambda leaf: leaf, value) for name, value in changes.items()}
        fields = {**self.trees(), **changes}
        return TrainState(skeleton=self.skeleton, scope=self.scope, **fields)

    def with_extra(self, name: str, value: Tree) -> "TrainState":
        """A state with `extras[name]` set to a pytree of tensors."""
        new = self.replace(extras={name: value})
        return new.evolve(extras={**self.slots, **new.slots})

    def with_lr_scale(self, scale: float | Sequence[float] | Tensor) -> "TrainState":
        """A state whose learning rates are all multiplied by `scale`, in place of any earlier one.

        A stack of states takes one number, or one for each member.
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
        self.claim.check()
        prng.check_tag("fold_in", tag)
        return self.at(next_tags=(*self.scope.position.next_tags, tag))

    def clone(self) -> "TrainState":
        """A state with a copy of every tensor."""
        self.claim.check()
        if not torch.compiler.is_compiling() and torch.is_inference_mode_enabled():
            with torch.inference_mode(False), torch.no_grad():  # or it could not be trained on
                return self.clone()
        return self.evolve(**ops.clone(self.trees()))

    def __repr__(self) -> str:
        if self.claim.spent:
            return "TrainState(donated)"
        sizes = [leaf.numel() for leaf in pytree.leaves(self.skeleton.layout.like)]
        parts = [self.skeleton.name, f"params={sum(sizes):,} in {len(sizes)} tensors"]
        if not torch_private.tracing() and all(isinstance(n, Tensor) for n in self.counters):
            parts += [f"{name}={n.tolist()}" for name, n in self.counters._asdict().items()]
        if self.slots:
            parts.append(f"extras={list(self.slots)}")
        return f"TrainState({', '.join(parts)})"

    def __copy__(self) -> "TrainState":
        return self.replace()

    def __deepcopy__(self, memo: dict[int, Any]) -> "TrainState":
        """With its scope, which a pickle leaves behind."""
        self.claim.check()
        return _restore(copy.deepcopy(self.trees(), memo), self.skeleton, self.scope)

    def __reduce__(self) -> tuple[Any, ...]:
        self.expose()
        return _restore, (self.trees(), self.skeleton)

    # The rest is not public. It is for stepfn's own layers, which keep trees flat and skip checks.

    def trees(self) -> dict[str, Tree]:
        return {name: getattr(self, _ATTRIBUTES[name]) for name in _FIELDS}

    def device_trees(self) -> dict[str, Tree]:
        """All but `rng`, which stays on the host."""
        return {name: getattr(self, _ATTRIBUTES[name]) for name in _FIELDS if name != "rng"}

    def to_device(self, device: torch.device) -> "TrainState":
        self.claim.check()
        fields = self.device_trees()
        if all(tensor.device == device for tensor in storage(fields)):
            return self
        return self.evolve(**ops.map(lambda leaf: devices.send(leaf, device), fields))

    def on_host(self) -> "TrainState":
        """The state, on the host if it is lazy."""
        return self.to_device(devices.HOST) if devices.is_lazy(self.device) else self

    def slot(self, name: str) -> Tree:
        if name not in self.slots:
            raise missing_slot(name)
        return self.slots[name]

    def with_slot(self, name: str, value: Tree) -> "TrainState":
        return self.evolve(extras={**self.slots, name: value})

    def expose(self) -> None:
        self.claim.check()
        self.claim.file((self.flat_params, self.flat_opt_state))

    def evolve(self, **changes: Any) -> "TrainState":
        """Like `replace`. New `params` or `opt_state` must share nothing with a live state."""
        if "params" in changes or "opt_state" in changes:
            changes.setdefault("claim", Claim())
        twin = object.__new__(TrainState)
        if torch.compiler.is_compiling():
            for alias, name in _ATTRIBUTES.items():
                object.__setattr__(twin, name, changes.get(alias, getattr(self, name)))
        else:
            if self.packed is not None and not _NOT_PACKED.issuperset(changes):
                unpack_state(self)
            vars(twin).update(vars(self))
            for alias, value in changes.items():
                vars(twin)[_ATTRIBUTES[alias]] = value
        return twin

    def repacked(self, packed: Packed, keeps_trained: bool) -> "TrainState":
        """The next state, as a recorded step has left it."""
        twin, claim = object.__new__(TrainState), self.claim if keeps_trained else Claim()
        vars(twin).update(packed=packed, skeleton=self.skeleton, scope=self.scope, claim=claim)
        return twin

    def without_trained(self) -> "TrainState":
        """For a loop that may read the small fields later. It keeps no parameters alive."""
        if self.packed is not None:
            return self.repacked(self.packed.without_trained(), False)
        return self.evolve(params=None, opt_state=None, extras={})

    def draws(self) -> int:
        """How many steps have drawn from `rng`, which the host knows without waiting."""
        return (self.packed.rng_values() if self.packed else self.rng.flatten().tolist())[-1]

    def trained(self) -> Tree:
        """The tensors that a donation consumes."""
        if self.packed is not None:
            return self.packed.trained()
        return self.flat_params, self.flat_opt_state

    def within(self, **changes: Any) -> "TrainState":
        """This state, in a scope with these changes."""
        return self.evolve(scope=self.scope._replace(**changes))

    def at(self, **changes: Any) -> "TrainState":
        """This state, at a position with these changes."""
        return self.within(position=self.scope.position._replace(**changes))

    def publish(self, values: Mapping[str, MetricValue | Tensor]) -> Metrics:
        """Metrics as a step returns them: plain tensors, with their rules filed beside them."""
        return publish(values, self.scope.vmap.metrics)


_ATTRIBUTES = {str(field.alias): field.name for field in attrs.fields(TrainState)}
_NOT_PACKED = frozenset({"skeleton", "scope", "claim"})
for _alias in _ATTRIBUTES.keys() - _NOT_PACKED:
    setattr(TrainState, _ATTRIBUTES[_alias], UnpackedOnRead(_ATTRIBUTES[_alias]))


def _restore(fields: dict[str, Tree], skeleton: Skeleton, scope: Scope | None = None) -> TrainState:
    fields = {**dict.fromkeys(_FIELDS), **fields}
    return TrainState(skeleton=skeleton, scope=Scope() if scope is None else scope, **fields)


def _flatten(state: TrainState) -> tuple[dict[str, Tree], tuple[Skeleton, Scope]]:
    state.expose()
    # To torch `None` is a leaf, and a state's leaves are all tensors.
    fields = {name: unpack(tree) for name, tree in state.trees().items() if tree is not None}
    return fields, (state.skeleton, state.scope)


torch_private.register_pytree(
    TrainState, _flatten, lambda fields, static: _restore(fields, *static)
)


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
        scope=Scope(),
    )


def check_state(state: object) -> None:
    if not isinstance(state, TrainState):
        raise StateError(
            f"Expected a TrainState, but got {pytree.summary(state)}. Make one with "
            "state = step.init(model), and go on with state, metrics = step(state, batch)."
        )
    state.claim.check()


def missing_slot(name: object) -> StateError:
    return StateError(
        f"state.extras[{name!r}] is missing: the state is from another step. Make one with this "
        "step's init()."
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
    state = state.on_host()
    skeleton = state.skeleton
    skeleton.check(state.buffers)
    params = skeleton.shards.gathered(skeleton.layout.params(state.flat_params))
    constants = skeleton.constants(state.buffers)
    buffers = frozen.copied(state.buffers, constants, share_frozen, "to_module")
    return (skeleton.unsharded or skeleton).rebuild(params.leaves(), buffers)


def own_copy(state: TrainState) -> TrainState:
    """A state that no donation of the other can touch. Frozen parameters stay shared."""
    return state.evolve(
        params=ops.clone(state.flat_params), opt_state=ops.clone(state.flat_opt_state)
    )
