"""`compile` and `compile_report`: choosing how a step runs, and what came of it."""

import sys
from collections.abc import Callable, Mapping
from importlib.metadata import entry_points
from typing import Any, NamedTuple, overload

import attrs
import torch

from stepfn.compat import devices, torch_private
from stepfn.compat.devices import keep_freed_memory
from stepfn.compiler.backend import Backend, check_result, executor_for, log_of
from stepfn.core import Batch, Level, Metrics, Rules, Step, TrainState, Traits
from stepfn.core.batch import batch_tensors
from stepfn.core.calling import call_layer
from stepfn.core.interrupts import Handover, hold_interrupts, shielded
from stepfn.core.layer import TRAITS_INSIDE, entry_point, sketch, stack_traits
from stepfn.core.state import donated_tensors
from stepfn.errors import ArgumentError, BackendError, CompositionError, StateError, check_flag
from stepfn.execution.executor import Executor
from stepfn.execution.inference import Forward
from stepfn.printing import field_arguments
from stepfn.tensors import ops, pytree
from stepfn.tensors.flat import storage
from stepfn.tensors.pytree import Tree

_FASTEST = {"cuda": "cuda_graphs", "xla": "xla"}


@overload
def compile(
    step: Step,
    backend: str = "auto",
    donate: bool = False,
    *,
    options: Mapping[str, Any] | None = None,
    verify: bool = True,
) -> Step: ...
@overload
def compile(
    step: Forward,
    backend: str = "auto",
    donate: bool = False,
    *,
    options: Mapping[str, Any] | None = None,
    verify: bool = True,
) -> "CompiledForward": ...
def compile(
    step: Step | Forward,
    backend: str = "auto",
    donate: bool = False,
    *,
    options: Mapping[str, Any] | None = None,
    verify: bool = True,
) -> "Step | CompiledForward":
    """Choose how a step runs. It is to the whole step what `torch.compile` is to a model.

    Compiling happens in the first calls, and `compile_report` tells what came of it.

    A donated update delays Ctrl-C until the call ends. The same holds for SIGTERM or a timer whose
    handler is `signal.default_int_handler`.

    Args:
        step: The finished step, or the result of `forward`. Nothing may go around the result.
        backend: `"eager"`, `"inductor"`, `"cuda_graphs"`, `"xla"` or a plug-in's name. `"auto"`
            takes the fastest for the state's device, and warns once if it has to fall back.
        donate: Write the update over the state that is passed in, which saves a copy. That state
            cannot be used again, and no gradient flows back through the call.
        options: For the backend's compiler. Inductor takes those of `torch.compile`, such as
            `{"max_autotune": True}`, and `"activation_memory_budget"`: from 1 down to 0, the share
            of activations that is kept for the backward pass and not computed again.
        verify: Compare each new graph with the uncompiled step, in its first call and once more
            later, and leave it out if they differ.

    Raises:
        BackendError: If a backend that is asked for by name cannot run the step, or gets
            another result than the uncompiled step.
        DonatedStateError: From a call, if its state has been donated before.

    Examples:
        >>> step = sf.compile(sf.make_step(torch.mul, optim.sgd(1.0)), "eager", donate=True)
        >>> old = step.init(torch.zeros(()))
        >>> new, metrics = step(old, torch.tensor(2.0))
        >>> old, new.params
        (TrainState(donated), tensor(-2.))
    """
    check_flag("donate", donate)
    check_flag("verify", verify)
    if options is not None and not isinstance(options, Mapping):
        raise ArgumentError(f"options must be a dict, not {options!r}.")
    if not isinstance(backend, str) or (backend != "auto" and backend not in _installed()):
        names = ", ".join(map(repr, ["auto", *sorted(_installed())]))
        raise ArgumentError(f"backend must be one of {names}, not {backend!r}.")
    if backend != "auto":
        _load(backend)  # which raises if it lacks a package
    donate = donate and not stack_traits(step).evaluates
    options = dict(options) if options else None
    if isinstance(step, Forward):
        return CompiledForward(step, backend=backend, options=options, verify=verify)
    return Compiled(step, backend=backend, donate=donate, options=options, verify=verify)


def with_barrier(step: Step, state: TrainState) -> Step:
    """For a loop: on a lazy device, steps that are not compiled would pile up in one graph."""
    needed = devices.workplace(state.device) != state.device and not isinstance(step, Compiled)
    return compile(step) if needed else step


class Chosen(NamedTuple):
    backend: Backend
    executor: Executor


@attrs.frozen
class Compiled(Step):
    inner: Step
    backend: str = attrs.field(default="auto", kw_only=True)
    donate: bool = attrs.field(default=False, kw_only=True)
    options: dict[str, Any] | None = attrs.field(default=None, kw_only=True)
    verify: bool = attrs.field(default=True, kw_only=True)
    inside: Traits = attrs.field(init=False, default=TRAITS_INSIDE)
    chosen: dict[torch.device, Chosen] = attrs.field(init=False, factory=dict)

    _rules = Rules(
        "compile",
        Level.COMPILED,
        refusal="{outer}() got a step that is compiled already.\nCompile last, and once: "
        "compile({outer}(step)).",
        once="a step has one backend.\nCompile last, and once: compile(step).",
    )

    @entry_point
    def __call__(self, state: TrainState, batch: Batch) -> tuple[TrainState, Metrics]:
        call: Callable[..., tuple[TrainState, Metrics]] = call_layer
        if torch_private.tracing():  # The caller's compiler or transform is in charge.
            return self.inner(state, batch)
        if not self.donate:
            return shielded(call, Compiled._run, self, None, state, batch)
        handover = Handover(state)
        try:  # No frame of ours is around this one, in which an interrupt could strand the result.
            handover.begin()
            result = call(Compiled._run, self, None, state, batch)
            handover.finish(result[0], sys._getframe().f_back)  # noqa: SLF001
        except BaseException:
            handover.abandon()
            raise
        return result

    def _run(self, state: TrainState, batch: Batch) -> tuple[TrainState, Metrics]:
        backend, executor = self._for(state.device)
        ready = state._packed is not None and not self.inside.loops
        if self.donate:
            hold_interrupts()
        if ready and (result := executor.replay(state, batch, self.donate)):
            if self.donate:
                state._trained.spend(donated_tensors(state))
            return result
        given = state._within(executor=executor, donate=self.donate)
        if not self.donate:
            return self._call(backend, given, batch)

        hold_interrupts(False)  # Compiling may take minutes, and a pass writes nothing.
        trained = donated_tensors(state)
        versions = _versions(trained)
        try:
            new, metrics = self._call(backend, given, batch)
        except BaseException:
            if _versions(trained) != versions:  # interrupted after the update was written
                state._trained.spend(trained)
            raise
        hold_interrupts()
        if new._packed is None and ops.needs_grad(_not_made_off_the_tape(new)):
            new, metrics = _detached(new, metrics, state, batch)
        state._trained.spend(trained)
        # A user's layer may hand the same tensors back.
        return new._evolve(params=new._params) if new._trained.spent else new, metrics

    def _call(
        self, backend: Backend, state: TrainState, batch: Batch
    ) -> tuple[TrainState, Metrics]:
        if self.inside.loops:
            return self.inner(state, batch)  # which gives the backend one step at a time
        return check_result(backend, "call()", backend.call(self.inner, state, batch), tuple)

    def init(
        self, model: Any, seed: int | None = None, carry: Tree = None, *, share_frozen: bool = False
    ) -> TrainState:
        return self.placed(self.inner.init(model, seed, carry, share_frozen=share_frozen))

    def placed(self, state: TrainState) -> TrainState:
        """The state on the backend's device."""
        if self.backend == "auto":
            return state
        chosen = self._for(state.device)
        home = check_result(chosen.backend, "home()", chosen.backend.home(), torch.device)
        self.chosen.setdefault(home, chosen)
        with torch.inference_mode(False):
            return state if home == state.device else state._to(home)

    def _for(self, device: torch.device) -> Chosen:
        return self.chosen.get(device) or _set_up_backend(self, device)


@attrs.frozen(repr=False, eq=False)
class CompiledForward:
    inner: Forward
    backend: str = attrs.field(default="auto", kw_only=True)
    options: dict[str, Any] | None = attrs.field(default=None, kw_only=True)
    verify: bool = attrs.field(default=True, kw_only=True)
    chosen: dict[torch.device, Chosen] = attrs.field(init=False, factory=dict)

    def __repr__(self) -> str:
        return f"compile({', '.join(field_arguments(self, skip=''))})"

    def __call__(self, state: TrainState, batch: Batch) -> Any:
        if type(state) is not TrainState or torch_private.tracing():  # Another is in charge.
            return self.inner(state, batch)
        state._trained.check()
        device = state.device
        executor = (self.chosen.get(device) or _set_up_backend(self, device)).executor
        found = executor.replay_forward(self.inner, state, batch)
        return self.inner.by(executor, state, batch) if found is None else found[0]


def _set_up_backend(owner: Compiled | CompiledForward, device: torch.device) -> Chosen:
    backend = _choose(owner.backend, device, owner.options)
    return owner.chosen.setdefault(device, Chosen(backend, executor_for(backend, owner.verify)))


def _not_made_off_the_tape(state: TrainState) -> Tree:
    return (state.buffers, state.carry, state._extras) if state._trained.maker else state._trees()


def _detached(
    new: TrainState, metrics: Metrics, old: TrainState, batch: Batch
) -> tuple[TrainState, Metrics]:
    """A donated state is one of a long run, in which an autograd graph would grow for ever.

    A batch with a `grad_fn`, or a module's own parameters, are harmless in a plain loop, and so
    they are here. Anything else that requires grad asks for a gradient through the step.
    """
    attached = [x for x in storage(old._trees()) if x.requires_grad]
    if not all(isinstance(x, torch.nn.Parameter) for x in attached) or not (
        attached or any(x.requires_grad for x in batch_tensors(batch))
    ):
        raise StateError(
            "A rate or a tensor of the state requires grad, but no gradient flows through a step "
            "with donate=True. Detach it, or to differentiate the step, leave donate out."
        )
    cut = pytree.map_tensors(torch.Tensor.detach, new._recall(metrics))
    return new._evolve(**ops.map(torch.Tensor.detach, new._trees()))._report(cut)


def _versions(trained: Tree) -> list[int]:
    return [torch_private.version(tensor) for tensor in storage(trained)]


def _installed() -> set[str]:
    return entry_points(group=devices.BACKENDS).names


def _load(name: str) -> type[Backend]:
    if name not in _installed():
        raise BackendError(
            f"The backend {name!r} is not registered. Install stepfn with pip; putting its "
            "folder on the path is not enough."
        )
    try:
        factory: type[Backend] = entry_points(group=devices.BACKENDS)[name].load()
    except (ImportError, AttributeError) as error:
        raise BackendError(f"The backend {name!r} cannot be loaded: {error}") from error
    if not (isinstance(factory, type) and issubclass(factory, Backend)):
        raise BackendError(
            f"The backend {name!r} is {factory!r}, which is not a subclass of stepfn.Backend."
        )
    return factory


def obstacle_to(name: str, device: torch.device) -> str | None:
    return _load(name)(device, True).obstacle()


def _choose(name: str, device: torch.device, options: Mapping[str, Any] | None) -> Backend:
    strict = name != "auto"
    if device.type == "cpu":
        keep_freed_memory()
    if not strict:
        name = _FASTEST.get(device.type, "inductor")
    backend = _load(name)(device, strict)
    log_of(backend).name = name
    if (obstacle := backend.obstacle()) is None:
        if options:
            backend.configure(options)
        return backend
    problem = f"The {name} backend cannot run on {device}: {obstacle}"
    if "xla" in (name, device.type):  # where there is nothing to fall back to
        raise BackendError(f"{problem}.")
    if strict:
        raise BackendError(f"{problem}. Use backend='auto' or backend='eager'.")
    backend = _load("eager")(device, strict)
    backend.warn_once(f"{problem}. The step runs on the eager backend.")
    return backend


@attrs.frozen(repr=False)
class CompileReport:
    """`backend` is the one that was chosen, and `None` until one is.

    `staged` says why the step, or some of its calls, run in stages and not as one graph.
    """

    backend: str | None
    graphs: int
    graph_breaks: tuple[str, ...]
    recompilations: tuple[str, ...]
    fallbacks: tuple[str, ...]
    staged: tuple[str, ...] = ()

    def __repr__(self) -> str:
        lines = [
            f"backend: {self.backend or 'none yet; call the step first'}",
            f"graphs: {self.graphs}",
        ]
        for name in ("graph_breaks", "recompilations", "fallbacks"):
            lines.append(f"{name.replace('_', ' ')}: {len(getattr(self, name))}")
            lines += [f"  {cause}" for cause in getattr(self, name)]
        return "\n".join([*lines, *self.staged])


def compile_report(step: Step | CompiledForward) -> CompileReport:
    """What a compiled step has compiled so far, and why anything runs more slowly than it could.

    The result prints as a report. It has the chosen `backend`, the count of `graphs`, and the
    causes of `graph_breaks`, `recompilations` and `fallbacks`. `staged` says why the step is not
    one graph.

    Args:
        step: The result of `compile`.

    Raises:
        CompositionError: For any other step.

    Examples:
        >>> step = sf.compile(sf.make_step(torch.mul, optim.sgd(1.0)), "eager")
        >>> _ = step(step.init(torch.zeros(())), torch.tensor(2.0))
        >>> sf.compile_report(step).backend, sf.compile_report(step).fallbacks
        ('eager', ())
    """
    if not isinstance(step, Compiled | CompiledForward):
        raise CompositionError(
            f"compile_report() takes a compiled step, but got {sketch(step)}.\nPass the result of "
            "compile(step)."
        )
    logs = list(dict.fromkeys(log_of(chosen.backend) for chosen in step.chosen.values()))
    events = [event for log in logs for event in log.events]

    def causes(kind: str) -> tuple[str, ...]:
        return tuple(event.what for event in events if event.kind == kind)

    return CompileReport(
        backend=", ".join(log.name for log in logs) or None,
        graphs=len(causes("graph") + causes("recompilation")),
        graph_breaks=tuple(dict.fromkeys(causes("break"))),
        recompilations=causes("recompilation"),
        fallbacks=causes("fallback"),
        staged=causes("staged"),
    )
