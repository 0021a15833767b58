"""The private parts of Dynamo and inductor, but for those of `capture` and `whole_graph`."""

import functools
import inspect
import itertools
import logging
import os
import re
import threading
import traceback
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from types import CodeType, FunctionType
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch._dynamo import config, convert_frame, exc, guards, symbolic_convert, utils
from torch._dynamo.variables import base, constant, misc, torch_function, user_defined
from torch._functorch import config as aot_config
from torch._inductor import config as inductor_config
from torch._inductor import exc as inductor_exc
from torch.utils import _pytree
from torch.utils.checkpoint import CheckpointPolicy

from stepfn._backend_api import CannotCompile, torch_private, users_line


def missing_compiler(device: torch.device) -> str | None:
    """What inductor lacks to build kernels for the device, if anything."""
    if device.type == "cpu":
        from torch._inductor.cpp_builder import get_cpp_compiler

        try:
            get_cpp_compiler()
        except RuntimeError:
            return "no C++ compiler was found (install g++ or clang++, or set CXX)"
        return None
    from torch.utils._triton import has_triton

    return None if has_triton() else f"Triton is missing or does not support {device}"


_autograd: Any = torch._C._autograd

Rewrites = dict[Any, Callable[..., Tensor | None]]
MEMORY_BUDGET = "activation_memory_budget"


def unknown_options(options: Iterable[str]) -> list[str]:

    return sorted(set(options) - {MEMORY_BUDGET, *inductor_config.get_config_copy()})


def compile_graph(
    compiler: str,
    graph: torch.fx.GraphModule,
    inputs: Sequence[Any],
    options: dict[str, Any],
    rewrites: Rewrites,
) -> Callable[..., Any]:
    """Compile a graph that Dynamo has traced, for a backward pass outside autocast."""
    from torch._inductor.compile_fx import compile_fx

    # Without the second, a recomputed random operator on CUDA would have a generator of its own.
    settings: dict[str, Any] = {
        "backward_pass_autocast": "off",
        "graphsafe_rng_functionalization": False,
    }
    if torch.__version__ >= "2.15" and aot_config.joint_custom_pass is None:
        settings["joint_custom_pass"] = _keep_random_attention
    if MEMORY_BUDGET in options:
        settings[MEMORY_BUDGET] = (options := dict(options)).pop(MEMORY_BUDGET)
    if any(map(_may_be_float, inputs)):
        # An operator that needs a number, as `huber_loss` does, has the float's value compiled in.
        # This cache would hand out that code for any value, and without its guard.
        settings |= {"enable_autograd_cache": False, "enable_remote_autograd_cache": False}
    compiled: Any
    with decompositions(rewrites), aot_config.patch(settings):
        if compiler == "inductor":
            compiled = compile_fx(graph, inputs, config_patches=options)
        else:
            compiled = torch._dynamo.lookup_backend(compiler)(graph, list(inputs))
    return compiled  # type: ignore[no-any-return]


def _keep_random_attention(joint: torch.fx.GraphModule, _: object) -> torch.fx.GraphModule:
    """To recompute it, torch 2.16 would run a GPU's kernel on a seed that is on the host."""
    attention = torch.ops.aten._scaled_dot_product_efficient_attention.default
    for node in joint.graph.find_nodes(op="call_function", target=attention):
        has_dropout = len(node.args) > 5 and node.args[5]
        for kept in (node, *node.users) if has_dropout and "recompute" in node.meta else ():
            kept.meta["recompute"] = CheckpointPolicy.MUST_SAVE
    return joint


def _may_be_float(value: object) -> bool:
    """Dynamo passes a Python float that has changed as an fp64 scalar."""
    if isinstance(value, Tensor):
        return value.dtype == torch.float64 and value.ndim == 0
    return isinstance(value, float | torch.SymFloat)


@contextmanager
def decompositions(rewrites: Rewrites) -> Iterator[dict[Any, Any]]:
    """Inductor's own table, changed for a block: passing in another would turn its cache off.

    A rewrite replaces the decomposition of an operator wherever it returns a tensor, and only in
    this thread.
    """
    from torch._inductor.decomposition import select_decomp_table

    thread = threading.get_ident()

    def decompose(operator: Any, /, *args: Any, **kwargs: Any) -> Any:
        result = rewrites[operator](*args, **kwargs) if threading.get_ident() == thread else None
        return usual[operator](*args, **kwargs) if result is None else result

    table = select_decomp_table()
    usual = {operator: table[operator] for operator in rewrites}
    table.update({operator: functools.partial(decompose, operator) for operator in rewrites})
    try:
        yield table
    finally:
        table.update(usual)


def split_by_parameters(
    graph: torch.fx.GraphModule, inputs: Sequence[Any], least_bytes: int, compile: Any
) -> Callable[..., Any]:
    """Compile the graph in parts, as `torch.compile` does under `DistributedDataParallel`."""
    from torch._dynamo.backends.distributed import DDPOptimizer

    class OfViews(DDPOptimizer):
        def add_param(self, bucket: Any, param: Any, name: str) -> None:
            bucket.size += param.numel() * param.element_size()  # and not the whole flat buffer
            bucket.params.append(name)

    return OfViews(least_bytes, compile, first_bucket_cap=least_bytes).compile_fn(graph, [*inputs])


@contextmanager
def compiling() -> Iterator[None]:
    """The lock and the bookkeeping that the parts of `torch.compile` expect around them."""
    with (
        convert_frame.compile_lock,
        utils.get_metrics_context(),
        utils.dynamo_timed("stepfn", log_pt2_compile_event=True),
    ):
        yield


def why_not_traced(error: Exception) -> str:
    """With the innermost line of the user's own code, if Dynamo knows one."""
    cause = compiler_cause(error)
    if isinstance(cause, CannotCompile):
        return str(cause)
    return f"it cannot be traced as one graph: {first_line_and_place(cause)}"


def first_line_and_place(error: BaseException) -> str:
    stack = getattr(error, "real_stack", None) or traceback.extract_tb(error.__traceback__)
    return str(error).strip().partition("\n")[0] + users_line(stack)


def is_compiler_error(error: BaseException) -> bool:
    return isinstance(error, exc.TorchDynamoException | exc.FailOnRecompileLimitHit)


def is_crash(error: BaseException) -> bool:
    """Whether Dynamo or inductor has failed in its own code, where it might have refused ours."""

    return isinstance(error, exc.InternalTorchDynamoError | inductor_exc.InductorError)


def is_backend_failure(error: BaseException) -> bool:
    """Whether a traced graph failed to compile. Errors in tracing are often the user's own."""

    return isinstance(error, exc.BackendCompilerFailed)


def compiler_cause(error: Exception) -> Exception:
    """The error that a compiler raised, where Dynamo has wrapped it."""
    cause: Exception = getattr(error, "inner_exception", error)
    return cause


def traced_value(node: torch.fx.Node) -> Any:
    """The stand-in that Dynamo computed for a node."""
    return node.meta.get("example_value")


def carries_gradient(node: torch.fx.Node) -> bool:
    """Whether a value in a Dynamo graph carries a gradient."""
    values = _pytree.tree_leaves(traced_value(node))
    return any(isinstance(value, Tensor) and value.requires_grad for value in values)


def _traced_frame() -> Any:
    """The frame that Dynamo is compiling."""
    return symbolic_convert.InstructionTranslator.current_tx()


def is_whole(graph: torch.fx.GraphModule, function: str) -> bool:
    """Whether the graph that Dynamo is compiling covers all of `function`, with no break."""
    reason: Any = graph.compile_subgraph_reason
    return not reason.graph_break and began_in(function)


def began_in(function: str) -> bool:
    """Whether that is the frame that Dynamo is compiling, with all that it has inlined."""
    return bool(_traced_frame().f_code.co_name == function)


def replace_inference_mode(graph: torch.fx.GraphModule) -> None:
    """By `no_grad`. A compiler fails inside such a block, and then leaves the thread in it."""
    ours = {"_enter_inference_mode": _enter_no_grad, "_exit_inference_mode": _leave_no_grad}
    for node in graph.graph.nodes:
        if node.op == "call_function" and getattr(node.target, "__name__", "") in ours:
            node.target = ours[node.target.__name__]
            graph.recompile()


def _enter_no_grad(mode: bool) -> bool:
    was_enabled = torch.is_grad_enabled()
    torch.set_grad_enabled(not mode)
    return was_enabled


def _leave_no_grad(was_enabled: bool) -> None:
    torch.set_grad_enabled(was_enabled)


def graph_break_cause(graph: torch.fx.GraphModule) -> str | None:
    reason: Any = graph.compile_subgraph_reason
    return _described(reason) if reason.graph_break else None


def last_graph_break() -> str | None:
    """Even one that left no graph behind."""
    return next(map(_described, reversed(utils.graph_break_reasons)), None)


def _described(reason: Any) -> str:
    if any(f"stepfn{os.sep}logits{os.sep}" in frame.filename for frame in reason.user_stack):
        place = users_line(reason.user_stack).removeprefix(" at ")
        return f"{place}: a fused head runs between the graphs, since the loss breaks elsewhere"
    places = [f"{frame.filename}:{frame.lineno}" for frame in reason.user_stack[-1:]]
    return ": ".join([*places, str(reason.reason).strip().partition("\n")[0]])


def recompilation_cause() -> str | None:
    """The guard that failed, if Dynamo is compiling a function for a second time."""
    if not (failures := utils.guard_failures.get(_traced_frame().f_code)):
        return None
    reason = str(getattr(failures[-1], "reason", failures[-1]))
    return readable_cause(re.sub(r"^[\d/]+: ", "", reason))


def readable_cause(guard: str) -> str:
    """A guard that has failed, with the line of code that has asked for it."""
    line = re.sub(r"[LG]\['(?:__import_)?(\w+)'\]", r"\1", guard.partition("\n")[0])
    return " ".join(line.replace("_dot_", ".").split())[:300]


class Access(NamedTuple):
    """How traced code has reached a value: for `a.b[0]`, the objects `a`, `a.b` and `a.b[0]`."""

    objects: list[object]  # those that are known, and a stand-in for the first if it is not
    argument: str | None  # from which it starts, unless it starts from a global


def source_name(source: Any) -> str:
    name: str = source.name() if callable(source.name) else source.name  # a method in torch 2.9
    return name


def source_scope(globals_: dict[str, Any]) -> dict[str, Any]:
    """In which the name of a source can be evaluated, with the arguments as `L`."""

    return {**guards._get_closure_vars(), "G": globals_}


def _access(source: Any, value_of: Callable[[str], object], arguments: Sequence[str]) -> Access:
    objects: list[object] = []
    while True:
        is_root = getattr(source, "base", None) is None
        try:
            objects.insert(0, value_of(source_name(source)))
        except Exception:
            objects[:0] = [object()] * is_root
        if is_root:
            name = getattr(source, "local_name", None)
            return Access(objects, name if name in arguments else None)
        source = source.base


def _keyword(guard: Any, name: str) -> Any:
    return getattr(guard.create_fn, "keywords", {}).get(name)


def _sources(guard: Any) -> list[Any]:
    """Two, if it says that they lead to the same object."""
    other = _keyword(guard, "source_b")
    return [guard.originating_source, *([] if other is None else [other])]


GuardFilter = Callable[[Access, str], bool]  # from what a guard looks at, and its kind


def guard_filter(arguments: Sequence[str], keep: GuardFilter) -> Callable[..., list[bool]]:
    def wanted(entries: Sequence[Any]) -> list[bool]:
        values = {
            source_name(source): x.value
            for x in entries
            if x.has_value
            for source in _sources(x.orig_guard)
        }
        values |= {f"type({name})": type(value) for name, value in values.items()}
        for entry in entries:
            # Guards are built again after a filter, and this is compared by `==` with the new one.
            # For a NumPy array those are two tensors.
            entry.orig_guard.obj_weakref = None
        kept = [
            any(
                keep(_access(source, values.__getitem__, arguments), x.guard_type)
                for source in _sources(x.orig_guard)
            )
            for x in entries
        ]
        _guard_classes(list(itertools.compress(entries, kept)))
        return kept

    return wanted


def _guard_classes(entries: Sequence[Any]) -> None:
    """Dynamo checks which class an object has, but not all that it has found in that class."""
    classes = {x.value if issubclass(type(x.value), type) else type(x.value) for x in entries}
    read = {(type(x.value), _keyword(x.orig_guard, "attr")) for x in entries}

    def build(builder: Any, _: object) -> None:
        traced = set(builder.check_fn_manager.output_graph.tracing_context.traced_code)
        places = list(_unguarded_places(classes, traced, read))
        scope: dict[str, Any] = {f"table{i}": vars(owner) for i, (owner, _) in enumerate(places)}
        scope |= {f"old{i}": vars(owner).get(name) for i, (owner, name) in enumerate(places)}
        checks = [f"table{i}.get({name!r}) is old{i}" for i, (_, name) in enumerate(places)]
        cause = "a method or an attribute of a class was replaced"
        builder.add_python_lambda_leaf_guard_to_root(checks, [cause], scope)

    # A filter cannot add a guard. This one is always there, and checks nothing by itself.
    guard = next(x.orig_guard for x in entries if x.guard_type == "GRAD_MODE")
    guard.create_fn = functools.wraps(inspect.unwrap(guard.create_fn))(build)


def _unguarded_places(
    classes: Iterable[type], traced: set[CodeType], read: set[tuple[type, str]]
) -> set[tuple[type, str]]:
    """Where the traced methods are, and where a subclass would override what was read."""
    places: set[tuple[type, str]] = set()
    owners: dict[tuple[int, str], type] = {}
    for own in classes:
        for depth, owner in enumerate(own.__mro__):
            for name, member in vars(owner).items():
                code = _code_of(member)  # Dynamo skips a module's `__call__`.
                if code and (code in traced or name == "__call__"):
                    places.update((x, name) for x in own.__mro__[: depth + 1])
                elif (own, name) in read:
                    places.update((x, name) for x in own.__mro__[:depth])
                    # torch 2.13 has one guard for two classes' attributes of one name and value.
                    if (first := owners.setdefault((id(member), name), owner)) is not owner:
                        places.update([(first, name), (owner, name)])
    return places


def _code_of(member: Any) -> CodeType | None:
    if type(member) in (classmethod, staticmethod, property):
        member = member.fget if type(member) is property else member.__func__
    return member.__code__ if type(member) is FunctionType else None


def compile_with_guards(
    function: Callable[..., Any], backend: Callable[..., Any], fullgraph: bool, keep: GuardFilter
) -> Any:
    """`torch.compile`, with the guards that `keep` wants."""
    wanted = guard_filter(list(inspect.signature(function).parameters), keep)
    settings: dict[str, Any] = {"options": {"guard_filter_fn": wanted}}
    if "isolate_recompiles" in inspect.signature(torch.compile).parameters:
        settings["isolate_recompiles"] = True  # or all steps with one loss would share its limit
    return torch.compile(function, backend=backend, fullgraph=fullgraph, **settings)


def side_effect(but: Callable[[Access], bool]) -> str | None:
    """A change to a Python object in the function that Dynamo is compiling, if there is one."""

    frame = _traced_frame()
    scope = source_scope(frame.f_globals) | {"L": frame.f_locals}
    for variable in frame.output.side_effects._get_modified_vars():
        if isinstance(
            variable.mutation_type, base.AttributeMutationExisting | base.ValueMutationExisting
        ):
            if isinstance(
                variable, torch_function.TorchFunctionModeStackVariable
            ):  # which `with` has restored
                continue
            if variable.source is None:
                return "it changes an object"
            access = _access(variable.source, lambda x: eval(x, scope), list(frame.f_locals))
            if not (but(access) or _is_put_back(frame.output.side_effects, variable, scope)):
                return f"it changes {readable_cause(source_name(variable.source))}"
    return None


def _is_put_back(effects: Any, variable: Any, scope: dict[str, Any]) -> bool:
    """Whether all that was done to an object was to set attributes, last to their first values.

    One that a module derives from its parameters in each pass, as an RNN does, may have any.
    """

    def is_as_it_was(name: str, new: Any) -> bool:
        old = getattr(value, name, variable)
        if isinstance(new, constant.ConstantVariable):
            return new.value is old
        try:
            return eval(source_name(new.source), scope) is old
        except Exception:  # It was made in the trace.
            return False

    if not (stores := effects.store_attr_mutations.get(variable)):
        return False  # before `value` is asked for, which raises for a list of tensors
    value = getattr(variable, "value", None)
    if isinstance(value, torch.nn.Module):
        stores = {n: x for n, x in stores.items() if not torch_private.is_derived(value, n)}
    elif not isinstance(variable, user_defined.UserDefinedObjectVariable) or isinstance(
        value, Collection
    ):
        return False
    return all(is_as_it_was(name, new) for name, new in stores.items())


CAN_TRACE_AUTOGRAD = torch.__version__ >= "2.13"


# By default Dynamo misses a hook that is added later, and gives NumPy torch's random numbers.
_FAITHFUL = {"skip_nnmodule_hook_guards": False, "use_numpy_random_stream": True}


def _dynamo_settings(**settings: bool) -> Callable[[], Callable[[], None]]:
    """A function that makes these settings and `_FAITHFUL`, and returns one that undoes them.

    Hugging Face models log hints with `warning_once`, which would break their graphs.
    """
    hints = [getattr(logging.Logger, name, None) for name in ("warning_once", "info_once")]
    ignored = frozenset([*getattr(config, _IGNORED_LOGS), *filter(None, hints)])
    return _patcher(ignored, **settings)


_IGNORED_LOGS = (
    "ignore_logging_functions" if torch.__version__ >= "2.11" else "ignore_logger_methods"
)


class _Unlisted(tuple[()]):
    """Empty but to `in`. torch 2.11 logs that setting as JSON, and fails on functions."""

    members: frozenset[object]

    def __contains__(self, value: object) -> bool:
        return value in self.members


@functools.cache  # `config.patch` would cost a small step 4%
def _patcher(ignored: frozenset[object], **settings: object) -> Callable[[], Callable[[], None]]:
    unlisted = _Unlisted()
    unlisted.members = ignored
    settings[_IGNORED_LOGS] = unlisted if "2.11" <= torch.__version__ < "2.13" else ignored
    return config._make_closure_patcher(**settings, **_FAITHFUL)  # type: ignore[no-any-return]


@contextmanager
def tracing_autograd(whole: bool = False) -> Iterator[None]:
    """A context in which Dynamo traces `torch.autograd.grad`, and replays no side effect.

    The graph of a `whole` step runs a checkpointed block only once, so that may have side effects.
    """
    more = {"allow_rnn": whole, "skip_fwd_side_effects_in_bwd_under_checkpoint": whole}
    restore = _dynamo_settings(trace_autograd_ops=True, replay_side_effects=False, **more)()
    try:
        yield
    finally:
        restore()


@contextmanager
def tracing_faithfully() -> Iterator[None]:
    """A context in which Dynamo guards on hooks, and leaves `random` and NumPy's to Python.

    It would pass on `random.uniform()` in the wrong dtype, and never advance a `random.Random`.
    """
    _teach_dynamo_to_leave_random()
    token, restore = _leaves_random.set(True), _dynamo_settings()()
    try:
        yield
    finally:
        _leaves_random.reset(token)
        restore()


_leaves_random = ContextVar("leaves_random", default=False)


@functools.cache
def _teach_dynamo_to_leave_random() -> None:
    """There is no setting for it. Only a thread inside `tracing_faithfully` sees a change."""

    def break_graph(*_: object) -> None:
        raise exc.Unsupported("a number from Python's random module")

    def either(ours: Callable[..., Any], usual: Callable[..., Any]) -> Callable[..., Any]:
        return lambda *args, **kwargs: (ours if _leaves_random.get() else usual)(*args, **kwargs)

    class Names(set[str]):
        def __contains__(self, name: object) -> bool:
            return not _leaves_random.get() and super().__contains__(name)

    variable: Any = misc.RandomVariable
    for owner, name in (
        (user_defined, "call_random_fn"),
        (misc.RandomClassVariable, "call_function"),
    ):
        if name in vars(owner):
            setattr(owner, name, either(break_graph, vars(owner)[name]))
    supported = either(lambda _: False, variable.is_supported_random_obj)
    variable.is_supported_random_obj = staticmethod(supported)
    variable._supported_fn_names = Names(variable._supported_fn_names)


def traced_python_random() -> bool:
    """Whether the graph that Dynamo is compiling takes a number from Python's `random`."""
    return bool(_traced_frame().output.random_calls)


def recompile_limits_hit() -> int:
    """How often Dynamo has given up on a function that it had compiled too many times."""
    reasons = utils.counters["unimplemented"]
    return sum(n for reason, n in reasons.items() if _LIMIT_HIT.match(reason))


_LIMIT_HIT = re.compile(r"Dynamo (recompile|cache) limit|\w*recompile_limit reached")


def is_request_to_retrace(error: BaseException) -> bool:
    """Whether it is how a compiler asks Dynamo to trace again, as with a float held constant."""
    return isinstance(error, exc.RestartAnalysis)


def keeping_saved_tensors() -> Any:
    """A context for compiling a backward pass that does not write over what was saved for it."""

    return aot_config.patch(donated_buffer=False)


def copy_saved_tensors(node: Any, wanted: Callable[[Tensor], bool]) -> None:
    """Replace some of an autograd node's saved tensors by copies, unless a hook has taken them."""
    from torch._prims_common import clone_preserve_strides

    if _autograd._top_saved_tensors_default_hooks(False) is None:
        for tensor, slot in zip(node.saved_tensors, node._raw_saved_tensors, strict=True):
            if wanted(tensor):
                slot.register_hooks(clone_preserve_strides, lambda copy: copy)


def view_base(tensor: Tensor) -> Tensor | None:
    return tensor._base


def is_module_parameter(placeholder: torch.fx.Node) -> bool:
    """Whether an input of a Dynamo graph is some module's parameter, trained or frozen."""
    source = getattr(placeholder.meta.get("grapharg"), "source", None)
    return getattr(getattr(source, "base", None), "member", None) == "_parameters"


def traced_is_written(node: torch.fx.Node) -> bool:
    if not isinstance(value := traced_value(node), Tensor):
        return False
    # The stand-in for an input that starts inside its storage is made by a write, with `set_`.
    root = value if value._base is None else value._base
    return value._version > bool(node.op == "placeholder" and root.storage_offset() != 0)


def inputs_written_through_data(graph: torch.fx.GraphModule) -> set[torch.fx.Node]:
    """Of a Dynamo graph. A tensor's `.data` shares its memory, but counts its own writes."""
    aliases = graph.graph.find_nodes(op="call_function", target=_autograd._get_data_attr)
    return _inputs_behind(graph, [traced_value(x) for x in aliases if traced_is_written(x)])


_IN_PLACE = re.compile(
    r"(?!requires_grad_|detach_|and_|or_|not_|is_)[a-z]\w*_|setitem|i(add|sub|mul|truediv)"
)


def inputs_changed_in_place(graph: torch.fx.GraphModule) -> set[torch.fx.Node]:
    """By the operators' names. Versions cannot tell for inputs that are views of one buffer."""
    targets = [
        traced_value(node.args[0])
        for node in graph.graph.nodes
        if node.args
        and isinstance(node.args[0], torch.fx.Node)
        and _IN_PLACE.fullmatch(getattr(node.target, "__name__", str(node.target)))
    ]
    return _inputs_behind(graph, [x for x in targets if isinstance(x, Tensor)])


def _inputs_behind(graph: torch.fx.GraphModule, written: list[Tensor]) -> set[torch.fx.Node]:
    return {
        node
        for node in graph.graph.find_nodes(op="placeholder")
        if isinstance(value := traced_value(node), Tensor)
        and any(torch._C._is_alias_of(value, alias) for alias in written)  # type: ignore[attr-defined]
    }


def inputs_with_new_data(graph: torch.fx.GraphModule) -> set[torch.fx.Node]:
    """Those of a Dynamo graph whose `.data` is assigned to, which raises no version."""
    calls = graph.graph.find_nodes(op="call_function", target=Tensor.set_)
    return {call.args[0] for call in calls if call.args[0].op == "placeholder"}


def has_subgraphs(graph: torch.fx.GraphModule) -> bool:
    return any(torch_private.is_higher_order(n.target) for n in graph.graph.nodes)


RNNS = torch.gru, torch.lstm, torch.rnn_tanh, torch.rnn_relu


def is_checkpoint(target: object) -> bool:
    return target is torch.ops.higher_order.tag_activation_checkpoint


def has_custom_function(graph: torch.fx.GraphModule) -> bool:
    """Dynamo's copy of its backward pass is a constant to a second derivative."""
    return any(str(node.target) == "autograd_function_apply" for node in all_nodes(graph))


def reaches_a_gradient(start: torch.fx.Node) -> bool:
    """Whether a call of `autograd.grad` in the graph would pass through this value."""
    reached = [start]
    for node in reached:
        if any(user.target is torch.autograd.grad for user in node.users):
            return True
        reached += [user for user in node.users if carries_gradient(user) and user not in reached]
    return False


def all_nodes(graph: torch.nn.Module) -> Iterator[torch.fx.Node]:
    """With those of checkpointed blocks and custom functions."""
    parts = [x for x in graph.modules() if isinstance(x, torch.fx.GraphModule)]
    return (node for part in parts for node in part.graph.nodes)


def writes_to_inputs(graph: torch.fx.GraphModule) -> bool:
    """Whether the graph that Dynamo is compiling may write to one of its inputs."""
    # A write through `.data` leaves no trace, so any use of it counts.
    if any(getattr(node.target, "__name__", "") == "_get_data_attr" for node in all_nodes(graph)):
        return True
    written = any(map(traced_is_written, graph.graph.find_nodes(op="placeholder")))
    return written or bool(inputs_with_new_data(graph))
