"""`from_torch`: a `torch.optim` class as a pure optimizer.

Each update builds the optimizer anew over copies, puts the state in, steps, and takes it out.
A trial at `init` shows which state there is, and that nothing is lost on that way.
"""

import inspect
from collections.abc import Callable, Hashable, Iterator, Mapping, MutableMapping
from contextlib import contextmanager
from itertools import compress
from typing import Any, NamedTuple, TypeAlias

import attrs
import torch
from torch import Tensor

from stepfn.compat import torch_private
from stepfn.errors import ArgumentError, CompositionError
from stepfn.optim._descent import wide_copy
from stepfn.optim._schedules import Rate, check_rate, rate_at
from stepfn.optim._transform import (
    Facts,
    Moves,
    Optimizer,
    Settings,
    Ties,
    Transform,
    Updates,
    as_transform,
)
from stepfn.printing import name_of, show
from stepfn.tensors import ops, pytree
from stepfn.tensors.names import by_name, shaped_like
from stepfn.tensors.pytree import Tree

_TRIAL_GRADS = (0.5, -0.25, 1.0)
_SOME_RATE = 1e-3
_EVAL_PARAMS = "eval_params"

Named = dict[str, Tensor]


def from_torch(cls: type[torch.optim.Optimizer], /, **kwargs: Any) -> Optimizer:
    """Any class of `torch.optim` as a pure optimizer. It equals `cls(params, **kwargs)`.

    Its update runs uncompiled, and cannot be differentiated, vmapped or captured in a CUDA graph.

    Under your own `torch.compile` it is a graph break. `init` runs six updates to learn what the
    class keeps. State outside `optimizer.state` is noticed only if it affects the first three.

    Args:
        cls: A subclass of `torch.optim.Optimizer`.
        **kwargs: Its arguments after `params`. `lr` may be a schedule.

    Raises:
        ArgumentError: For a class that needs a closure, uses random numbers or hides its state.

    Examples:
        >>> optim.from_torch(torch.optim.NAdam, lr=0.01)
        from_torch(NAdam, lr=0.01)
    """
    _check_class(cls)
    lr, options = kwargs.get("lr"), dict(kwargs)
    if lr is not None:
        check_rate("lr", lr)
        # As with a scheduler, the rate in force is set later. Some classes refuse a first one of 0.
        options["lr"] = rate_at(lr, torch.tensor(0)).item() or _SOME_RATE
    try:
        probe = cls([torch.zeros(2, 2, requires_grad=True)], **options)
    except (TypeError, ValueError, RuntimeError) as error:
        raise ArgumentError(f"{cls.__name__} refuses these arguments: {error}") from error
    return FromTorch(cls, kwargs, options, probe.param_groups[0].get("lr") if lr is None else lr)


def eval_params(opt_state: Tree) -> Named:
    """By name, the evaluation weights of the Schedule-Free optimizers anywhere in this state."""
    found = pytree.walk(opt_state)
    return {path[-1]: leaf for path, leaf in found if path[-2:-1] == (_EVAL_PARAMS,)}


def _check_class(cls: object) -> None:
    if isinstance(cls, torch.optim.Optimizer):
        raise ArgumentError(
            "from_torch() takes a class and its arguments, not an optimizer that is already tied "
            f"to parameters: from_torch({name_of(cls)}, lr=...)."
        )
    if not (isinstance(cls, type) and issubclass(cls, torch.optim.Optimizer)):
        raise ArgumentError(f"cls must be a subclass of torch.optim.Optimizer, not {cls!r}.")
    if cls is torch.optim.LBFGS:
        raise ArgumentError(
            "LBFGS needs a closure, which from_torch() cannot give it. Use optim.lbfgs(), which "
            "takes the same arguments."
        )
    closure = inspect.signature(cls.step).parameters.get("closure")
    if closure is not None and closure.default is closure.empty:
        raise ArgumentError(
            f"{cls.__name__} needs a closure to evaluate the loss again, but an optimizer here "
            "sees one gradient a step. Choose another, or run it on to_module(state)."
        )
    if issubclass(cls, torch.optim.SparseAdam):
        raise ArgumentError(
            f"{cls.__name__} moves the rows that a sparse gradient lists, but gradients here are "
            "dense, and cannot tell an unread row from one whose gradient is zero. Use adam()."
        )


Value: TypeAlias = Tensor | bool | int | float


class Unfit(Exception):
    """The optimizer keeps something that tensors of a fixed form cannot hold."""


class TorchState:
    """A torch optimizer over copies of the parameters, in fp32 or wider."""

    def __init__(
        self, cls: type[torch.optim.Optimizer], kwargs: dict[str, Any], params: dict[str, Tensor]
    ) -> None:
        self.params = {name: wide_copy(param).requires_grad_() for name, param in params.items()}
        build: Any = cls
        self.optimizer = build(list(self.params.values()), **kwargs)
        if has_modes(cls):
            self.optimizer.train()

    def step(self, grads: dict[str, Tensor]) -> None:
        """A parameter without a gradient sits out."""
        for name, grad in grads.items():
            self.params[name].grad = torch.empty_like(self.params[name]).copy_(grad)
        self.optimizer.step()

    def eval_params(self) -> dict[str, Tensor]:
        """The weights that `optimizer.eval()` gives. `params` stay, but no step may follow."""
        live, self.params = self.params, {name: wide_copy(p) for name, p in self.params.items()}
        self.optimizer.eval()
        return {name: param.detach() for name, param in live.items()}

    def own(self, name: str) -> dict[str, Any]:
        """What it keeps for one parameter."""
        state: dict[str, Any] = self.optimizer.state[self.params[name]]
        return state

    def shared(self) -> dict[str, Value]:
        """A copy of each number and tensor that it keeps for all parameters together."""
        return {
            f"{place}.{key}": value.clone() if isinstance(value, Tensor) else value
            for place, table in self._places().items()
            for key, value in table.items()
            if isinstance(key, str) and isinstance(value, Value) and not _is_note(key, value)
        }

    def statistics(self) -> dict[str, Value]:
        """The numbers in its groups that are no arguments of the class."""
        bases = [c for c in type(self.optimizer).__mro__ if issubclass(c, torch.optim.Optimizer)]
        arguments = {name for base in bases for name in inspect.signature(base).parameters}
        return {
            path: value
            for path, value in self.shared().items()
            if path.startswith("group") and path.partition(".")[2] not in arguments
        }

    def share(self, values: dict[str, Value]) -> None:
        for path, value in values.items():
            place, _, key = path.partition(".")
            self._places()[place][key] = value

    def _places(self) -> dict[str, MutableMapping[Any, Any]]:
        groups = {f"group{i}": group for i, group in enumerate(self.optimizer.param_groups)}
        return {**groups, "state": self.optimizer.state, "self": vars(self.optimizer)}


def has_modes(cls: type[torch.optim.Optimizer]) -> bool:
    """Whether it has `train()` and `eval()`, which swap the weights, as Schedule-Free ones do."""
    return all(callable(getattr(cls, mode, None)) for mode in ("train", "eval"))


def _is_note(key: str, value: Value) -> bool:
    """Whether it is a private flag, by which torch remembers a check or a warning."""
    return key.startswith("_") and isinstance(value, bool)


def changed(before: dict[str, Value], after: dict[str, Value]) -> dict[str, Value]:
    def same(old: Value | None, new: Value) -> bool:
        if isinstance(old, Tensor) and isinstance(new, Tensor):
            return torch.equal(old, new)
        return not isinstance(old, Tensor) and not isinstance(new, Tensor) and old == new

    return {path: new for path, new in after.items() if not same(before.get(path), new)}


@attrs.frozen
class _Kind:
    """What one value is like. A Python number has no device."""

    shape: torch.Size
    dtype: torch.dtype
    device: torch.device | None


def _kind(value: object) -> _Kind | None:
    if isinstance(value, Tensor) and value.layout == torch.strided:
        return _Kind(value.shape, value.dtype, value.device)
    if isinstance(value, bool | int | float):
        dtype = torch.float64 if isinstance(value, float) else torch.as_tensor(value).dtype
        return _Kind(torch.Size(), dtype, None)
    if value is not None:
        raise Unfit(f"it keeps {pytree.summary(value)}, which is no dense tensor or number")
    return None


class Form:
    """The form of some state, which is stored as a flat dict of tensors."""

    def __init__(self, state: Tree) -> None:
        self.tree = pytree.map_leaves(_kind, state)
        self.kinds = _flat(self.tree)

    def zeros(self, device: torch.device) -> dict[str, Tensor]:
        kinds = self.kinds.items()
        return {key: torch.zeros(k.shape, dtype=k.dtype, device=device) for key, k in kinds}

    def store(self, state: Tree, device: torch.device) -> dict[str, Tensor]:
        values, stored = _flat(state), self.zeros(device)
        for key in values.keys() | self.kinds.keys():
            if _kind(values.get(key)) != self.kinds.get(key):
                raise Unfit(f"its state {key!r} changes its shape or type from step to step")
            stored[key][...] = values[key]
        return stored

    def restore(self, stored: dict[str, Tensor]) -> Tree:
        values = (
            stored[key].item() if kind.device is None else stored[key].to(kind.device, copy=True)
            for key, kind in self.kinds.items()
        )
        return pytree.map_leaves(lambda kind: kind and next(values), self.tree)


def _flat(tree: Tree) -> dict[str, Any]:
    return {".".join(map(str, path)): x for path, x in pytree.walk(tree) if x is not None}


class _Forms(NamedTuple):
    own: dict[str, Form]
    shared: Form


@attrs.frozen(repr=False, eq=False)
class FromTorch(Transform):
    """Until a parameter has `started`, its state is a placeholder, and the class makes its own."""

    cls: type[torch.optim.Optimizer]
    given: dict[str, Any]
    options: dict[str, Any]  # with a number for `lr`
    lr: Rate | None
    _known: dict[Hashable, _Forms] = attrs.field(init=False, factory=dict)

    def __repr__(self) -> str:
        arguments = [f", {name}={show(value)}" for name, value in self.given.items()]
        return f"from_torch({self.cls.__name__}{''.join(arguments)})"

    def with_arguments(self, changes: Mapping[str, Any]) -> Transform:
        return as_transform(from_torch(self.cls, **{**self.given, **changes}))

    @property
    def facts(self) -> Facts:
        return Facts(descends=True, host_work=f"{self} runs in Python")

    def init_state(self, params: Tree) -> Tree:
        return torch.compiler.disable(self._init_in_python)(params)

    def _init_in_python(self, params: Tree) -> Tree:
        with self._in_python():
            named = by_name(params)
            opt_state = _first_state(self._forms(named), _device(named))
            if has_modes(self.cls):
                opt_state[_EVAL_PARAMS] = {n: ops.widen(p).clone() for n, p in named.items()}
            return opt_state

    def settings(self, params: Tree, count: Tensor, ties: Ties = ()) -> Settings:
        return {} if self.lr is None else {"lr": rate_at(self.lr, count)[None]}

    def apply(
        self, grads: Tree, opt_state: Tree, params: Tree, settings: Settings, moves: Moves
    ) -> Updates:
        run: Callable[..., tuple[Tree, Tree]] = torch.compiler.disable(self._run)
        return run(grads, opt_state, params, settings, moves)

    def _run(
        self, grads: Tree, opt_state: Tree, params: Tree, settings: Settings, moves: Moves
    ) -> Updates:
        with self._in_python(grads, opt_state, params, settings):
            old, moving = by_name(params), by_name(grads)
            if moves is not None:
                moving = {name: moving[name] for name in _true(by_name(moves.each))}
            if not moving:
                return ops.zeros(params), ops.clone(opt_state)
            lr = settings["lr"].item() if settings else None
            new, opt_state = self._step(self._forms(old), moving, opt_state, old, lr)
            return shaped_like(params, {name: new[name] - old[name] for name in old}), opt_state

    def _step(
        self, forms: _Forms, grads: Named, opt_state: Tree, params: Named, lr: float | None
    ) -> tuple[Named, Tree]:
        """The new parameters and state. Only the parameters in `grads` take part."""
        live, device = TorchState(self.cls, self.options, params), _device(params)
        started = _true(opt_state["started"])
        for name in started:
            live.own(name).update(forms.own[name].restore(opt_state["state"][name]))
        if started:
            live.share(forms.shared.restore(opt_state["shared"]))
        if lr is not None:
            # As a scheduler does, scale the rate that the constructor has made of the given one.
            given = self.options.get("lr", self.lr)
            for group in live.optimizer.param_groups:
                own = group.get("lr", given)
                group["lr"] = lr if own == given else own * lr / given

        before = live.shared()
        live.step(grads)
        after = live.shared()

        kept = {path: after.get(path) for path in forms.shared.kinds}
        new_state = {
            "started": {
                name: flag | (name in grads) for name, flag in opt_state["started"].items()
            },
            "state": {
                name: form.store(live.own(name), device)
                if name in grads
                else ops.clone(opt_state["state"][name])
                for name, form in forms.own.items()
            },
            "shared": forms.shared.store(kept | changed(before, after), device),
        }
        if has_modes(self.cls):
            new_state[_EVAL_PARAMS] = live.eval_params()
        return live.params, new_state

    def _forms(self, params: Named) -> _Forms:
        key = tuple((name, p.shape, p.dtype, p.device) for name, p in params.items())
        if key not in self._known:
            self._known[key] = self._learn(params)
        return self._known[key]

    def _learn(self, params: Named) -> _Forms:
        """Take a few steps with one optimizer, and then the same steps with a new one for each."""
        forms, expected = self._trial(params)
        found, opt_state = params, _first_state(forms, _device(params))
        for grads in _trial_grads(params):
            found, opt_state = self._step(forms, grads, opt_state, found, None)
        for name, start in params.items():
            if not torch.allclose(found[name] - start, expected[name] - start, 1e-4, 0, True):
                raise Unfit("it draws random numbers, or keeps state outside optimizer.state")
        return forms

    def _trial(self, params: Named) -> tuple[_Forms, Named]:
        live = TorchState(self.cls, self.options, params)
        before = live.shared()
        shared: dict[str, Value] = {}
        for grads in _trial_grads(params):
            live.step(grads)
            shared |= changed(before, live.shared())
        if has_modes(self.cls):  # RAdamScheduleFree's sums start to change only after the trial.
            shared |= live.statistics()
        if any(path.startswith("group") and path.endswith(".lr") for path in shared):
            raise Unfit("it changes its own lr")
        return _Forms({name: Form(live.own(name)) for name in params}, Form(shared)), live.params

    @contextmanager
    def _in_python(self, *inputs: Tree) -> Iterator[None]:
        if torch_private.transforming() or ops.needs_grad(*inputs):
            raise CompositionError(
                f"{self} works in place, so it cannot be differentiated or vmapped.\nUse one of "
                "stepfn's own optimizers, or detach the tensors of the batch and the state."
            )
        try:
            with torch.no_grad():
                yield
        except Unfit as unfit:
            raise ArgumentError(
                f"{self} cannot be made pure: {unfit}. Write it as an object with init() and "
                "update() instead."
            ) from None


def _first_state(forms: _Forms, device: torch.device) -> Tree:
    return {
        "started": {name: torch.zeros((), dtype=torch.bool, device=device) for name in forms.own},
        "state": {name: form.zeros(device) for name, form in forms.own.items()},
        "shared": forms.shared.zeros(device),
    }


def _trial_grads(params: Named) -> Iterator[Named]:
    for value in _TRIAL_GRADS:
        yield {name: param.new_full((), value) for name, param in params.items()}


def _true(flags: Named) -> list[str]:
    """The names whose flag is set, by one read from the device."""
    return list(compress(flags, torch.stack(list(flags.values())).tolist()))


def _device(params: Named) -> torch.device:
    return next(iter(params.values())).device
