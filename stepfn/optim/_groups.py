"""`groups`: an optimizer for each group of parameters."""

import re
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import attrs
import torch
from torch import Tensor, nn

from stepfn.compat import torch_private
from stepfn.errors import ArgumentError, check_number
from stepfn.optim._schedules import Schedule
from stepfn.optim._transform import (
    Composite,
    Facts,
    Moves,
    Optimizer,
    Settings,
    Ties,
    Transform,
    UpdateMask,
    Updates,
    as_transform,
)
from stepfn.printing import show
from stepfn.tensors import ops
from stepfn.tensors.flat import FlatTree, Layout, remembered
from stepfn.tensors.names import FlatPartition, Partition, as_patterns, matches, show_patterns
from stepfn.tensors.pytree import Tree

# A name is part of each of its group's leaves in a checkpoint, and of a key that loggers must take.
_NAME = re.compile(r"[\w.\- ]{1,64}")
_DEFAULT = "default"
# Keys of a torch parameter group that say nothing about its update.
_WITHOUT_EFFECT = (
    "params",
    "name",
    "param_names",
    "foreach",
    "fused",
    "capturable",
    "differentiable",
)


def groups(
    optimizers: Mapping[Any, Any] | Iterable[Mapping[str, Any]],
    default: Optimizer | None = None,
    *,
    model: nn.Module | None = None,
) -> Optimizer:
    """An optimizer for each group of parameters, in place of torch's parameter groups.

    Each sees only its own parameters, as a dict by name. A group's name is the key of its state
    and of its rate, `lr/<name>`. One that is given none is named for the words in its patterns.

    A name has up to 64 letters, digits, spaces or any of `_.-`, so that loggers accept it. The
    pattern `"head.*"` gives the name `head`, and `("*.bias", "norm.*")` gives `bias_norm`. If that
    would be empty, too long or taken, or the group comes from a list, it is named by its position,
    as in `group0`.

    Args:
        optimizers: A dict of `patterns: optimizer` or `name: (patterns, optimizer)`. The patterns
            are one or a tuple, in which `*` stands for any text. A parameter goes to the first that
            matches. Or a list of parameter groups, as `torch.optim` takes it.
        default: The optimizer of the rest. With a list, the one whose arguments each group sets.
        model: The module whose parameters a list holds, if it does not give their names.

    Raises:
        ArgumentError: From `init`, if a pattern gets no parameter, or a parameter no optimizer.

    Examples:
        >>> optim.groups({"no_decay": (("*.bias", "norm.*"), optim.adam())}, default=optim.adamw())
        groups({'no_decay': (('*.bias', 'norm.*'), adam(0.001))}, default=adamw(0.001))
        >>> model = nn.Linear(2, 1)
        >>> listed = [{"params": [model.weight]}, {"params": [model.bias], "lr": 0.5}]
        >>> optim.groups(listed, optim.sgd(0.1), model=model)
        groups({'group0': ('weight', sgd(0.1)), 'group1': ('bias', sgd(0.5))})
    """
    if isinstance(optimizers, Mapping):
        found = _from_dict(optimizers)
        if found and default is not None:
            found.append(Group(_DEFAULT, (), as_transform(default), False))
    else:
        found = _from_list(optimizers, default, model) if isinstance(optimizers, Iterable) else []
    if not found:
        raise _no_groups(optimizers)
    for group in found:
        group.optimizer.check_part_of("groups")
        if not (isinstance(group.key, str) and _NAME.fullmatch(group.key)):
            raise ArgumentError(
                f"A group's name has 1 to 64 letters, digits, spaces or any of '_.-', and so "
                f"cannot be {group.key!r}."
            )
    if twice := [key for key, count in Counter(x.key for x in found).items() if count > 1]:
        raise ArgumentError(f"Two groups would be called {twice[0]!r}. Give one another name.")
    return Groups(tuple(found))


def _no_groups(optimizers: object) -> ArgumentError:
    return ArgumentError(
        "optimizers must be a dict from name patterns to optimizers, as in groups({'head.*': "
        f"sgd(0.1)}}, default=sgd(0.01)), or a list of dicts that have trained parameters "
        f"under 'params', not {optimizers!r}. A generator of parameters "
        "can be read only once."
    )


class Group(NamedTuple):
    key: str  # its name
    patterns: tuple[str, ...]  # none for the default
    optimizer: Transform
    is_named: bool  # by the user

    def __repr__(self) -> str:
        if self.is_named:
            return f"{self.key!r}: ({show_patterns(self.patterns)}, {self.optimizer})"
        return f"{show_patterns(self.patterns)}: {self.optimizer}"


def _from_dict(optimizers: Mapping[Any, Any]) -> list[Group]:
    found = []
    for key, value in optimizers.items():
        if is_named := type(value) in (tuple, list) and len(value) == 2:
            patterns, value = as_patterns(f"The patterns of the group {key!r}", value[0]), value[1]
        else:
            patterns = as_patterns("A key of groups()", key)
            key = "_".join(".".join(re.findall(r"[\w\-]+", pattern)) for pattern in patterns)
        found.append(Group(key, patterns, as_transform(value), is_named))
    uses = Counter([_DEFAULT, *[group.key for group in found]])
    return [
        x
        if x.is_named or (_NAME.fullmatch(x.key) and uses[x.key] == 1)
        else x._replace(key=f"group{i}")
        for i, x in enumerate(found)
    ]


def _from_list(listed: Iterable[Any], optimizer: Any, model: nn.Module | None) -> list[Group]:
    if optimizer is None:
        raise ArgumentError(
            "A list of parameter groups needs the optimizer whose arguments they set: "
            "groups(param_groups, adamw(3e-4), model=model)."
        )
    params = {} if model is None else dict(torch_private.uncompiled(model).named_parameters())
    names, found = {id(param): name for name, param in params.items()}, []
    for index, group in enumerate(listed):
        if not (isinstance(group, Mapping) and "params" in group):
            raise _no_groups(listed)
        members = (
            [group["params"]] if isinstance(group["params"], Tensor | str) else group["params"]
        )
        patterns = [name for member in members for name in _trained_name(member, names, params)]
        if patterns:  # A recipe's group is often empty, as that of biases is with LoRA.
            own = _optimizer_of(group, as_transform(optimizer))
            found.append(Group(group.get("name", f"group{index}"), tuple(patterns), own, True))
    return found


def _trained_name(member: Any, names: dict[int, str], params: Mapping[str, Tensor]) -> list[str]:
    """Of a parameter, a name or a pair of both; or none if it is frozen, which torch ignores."""
    member = member[1] if isinstance(member, tuple) else member
    if not isinstance(member, str) and id(member) not in names:
        raise ArgumentError(
            "A parameter group holds a tensor, and groups() needs the module that has it to find "
            "its name. Pass the one that you give to step.init(), as model=."
        )
    name = member if isinstance(member, str) else names[id(member)]
    return [] if name in params and not params[name].requires_grad else [name]


def _optimizer_of(group: Mapping[str, Any], optimizer: Transform) -> Transform:
    changes = {key: value for key, value in group.items() if key not in _WITHOUT_EFFECT}
    usual: Any = getattr(optimizer, "lr", None)
    if callable(usual) and not callable(lr := changes.get("lr", usual)):
        raise ArgumentError(
            f"A parameter group has the constant lr {lr!r}, where a torch scheduler would make it "
            "follow the others. Delete that key, or give a schedule, or 'lr_scale' in its place."
        )
    if (scale := changes.pop("lr_scale", None)) is not None and usual is not None:
        check_number("lr_scale", scale)
        lr = changes.get("lr", usual)
        changes["lr"] = _Scaled(lr, scale) if callable(lr) else lr * scale
    return optimizer.with_arguments(changes)


@attrs.frozen(repr=False)
class _Scaled:
    schedule: Schedule
    scale: float

    def __repr__(self) -> str:
        return f"{self.scale!r} * {show(self.schedule)}"

    def __call__(self, count: Tensor) -> Any:
        return self.schedule(count) * self.scale


@attrs.frozen(repr=False, eq=False)
class Groups(Composite):
    """Only the default, which is last, can be left with no parameters. It then drops out."""

    groups: tuple[Group, ...]
    _known: dict[tuple[Layout, torch.device], Partition] = attrs.field(init=False, factory=dict)

    def __repr__(self) -> str:
        items = ", ".join(repr(group) for group in self.groups if group.patterns)
        default = [f", default={group.optimizer}" for group in self.groups if not group.patterns]
        return f"groups({{{items}}}{''.join(default)})"

    def spelled_keys(self) -> dict[str, str]:
        own = {",".join(group.patterns): group.key for group in self.groups if group.patterns}
        return {**own, **super().spelled_keys()}

    def children(self) -> Sequence[Transform]:
        return [group.optimizer for group in self.groups]

    def init_state(self, params: Tree) -> Tree:
        parts = zip(self.groups, self._partition(params).split(params), strict=False)
        return {group.key: group.optimizer.init_state(part) for group, part in parts}

    def settings(self, params: Tree, count: Tensor, ties: Ties = ()) -> Settings:
        partition = self._partition(params)
        parts = zip(self.children(), partition.outlines(params), strict=False)
        return {
            "partition": partition,
            "inner": [t.settings(part, count, ties) for t, part in parts],
        }

    def apply(
        self, grads: Tree, opt_state: Tree, params: Tree, settings: Settings, moves: Moves
    ) -> Updates:
        partition, updates, states = settings["partition"], [], {}
        grads_of, params_of = partition.split(grads), partition.split(params)
        moves_of: Sequence[UpdateMask | None] = [None] * len(self.groups)
        if moves is not None:
            moves_of = [UpdateMask(each, moves.applied) for each in partition.split(moves.each)]
        for i, (group, own) in enumerate(zip(self.groups, settings["inner"], strict=False)):
            update, states[group.key] = group.optimizer.apply(
                grads_of[i], opt_state[group.key], params_of[i], own, moves_of[i]
            )
            updates.append(update)
        return partition.join(updates, params), states

    def group_rates(self, settings: Settings) -> dict[str, Tensor]:
        rates = {}
        for group, own in zip(self.groups, settings["inner"], strict=False):
            if nested := group.optimizer.group_rates(own):
                rates.update({f"{group.key}/{key}": rate for key, rate in nested.items()})
            elif (rate := group.optimizer.reported_lr(own)) is not None:
                rates[group.key] = rate.clone()
        return rates

    def has_lr(self, settings: Settings) -> bool:
        return all(inner.has_lr(own) for inner, own in self._paired(settings))

    @property
    def facts(self) -> Facts:
        return super().facts._replace(elementwise=False)  # Its groups have layouts of their own.

    def _partition(self, params: Tree) -> Partition:
        if not isinstance(params, FlatTree):
            return Partition(self._members(ops.names(params)))
        return remembered(
            self._known,
            (params.layout, params.device),
            lambda: FlatPartition(self._members(params.layout.names), params),
        )

    def _members(self, names: list[str]) -> list[list[str]]:
        owners: dict[str, int] = {}
        hits = matches(names, [pattern for group in self.groups for pattern in group.patterns])
        for index, group in enumerate(self.groups):
            for pattern in group.patterns:
                if index not in [owners.setdefault(name, index) for name in hits[pattern]]:
                    raise ArgumentError(
                        f"Every parameter that {pattern!r} matches is in an earlier group, and the "
                        "first match wins. Put the narrower pattern first."
                    )
        members: list[list[str]] = [[] for _ in self.groups]
        for name in names:
            if name not in owners and self.groups[-1].patterns:
                raise ArgumentError(
                    f"The parameter {name!r} is in no group. Add it to one, pass default= beside "
                    "a dict, or freeze it with requires_grad_(False)."
                )
            members[owners.get(name, -1)].append(name)
        return [own for own in members if own]
