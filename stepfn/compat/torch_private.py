"""Every private PyTorch API that stepfn touches, so that a new release breaks only this file."""

import functools
import inspect
import re
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import Any, NamedTuple
from unittest import mock

import torch
from torch import Tensor, nn
from torch.utils import _pytree

# Tracing


def transforming() -> bool:
    """Whether a `torch.func` transform is active."""
    return bool(torch._C._are_functorch_transforms_active())


def tracing() -> bool:
    """Whether tensors may be stand-ins, with no memory or value to look at."""
    return torch.compiler.is_compiling() or transforming()


def graph_break() -> None:
    if torch.compiler.is_compiling():
        torch._dynamo.graph_break()


def is_batched(tensor: Tensor) -> bool:
    """Whether `vmap` hides several values behind it, under whatever other transforms."""
    functorch = torch._C._functorch
    while functorch.is_functorch_wrapped_tensor(tensor):
        if functorch.is_batchedtensor(tensor):
            return True
        tensor = functorch.get_unwrapped(tensor)
    return False


# Tensors and autograd


def version(tensor: Tensor) -> int:
    """A count that every in-place write raises."""
    return 0 if tensor.is_inference() else tensor._version


def backward_pass_id() -> int:
    """Of the one that is running, and -1 if none is."""
    return int(torch._C._current_graph_task_id())


def aten_overrides() -> Any:
    """A context with a `Library`, whose kernels stand in for torch's until it ends."""
    return torch.library._scoped_library("aten", "IMPL")


def copy_all(targets: list[Tensor], sources: list[Tensor]) -> None:
    torch._foreach_copy_(targets, sources)


def fused_adam(decoupled: bool, tensors: Sequence[list[Tensor]], **settings: Any) -> None:
    """torch's in-place kernel, on parameters, gradients, three moments and step counts."""
    kernel: Any = torch._fused_adamw_ if decoupled else torch._fused_adam_
    kernel(*tensors, **settings)


def gradient_hooks(parameter: Tensor) -> list[Callable[[Tensor], Any]]:
    return list((parameter._backward_hooks or {}).values())


def has_accumulation_hooks(parameter: Tensor) -> bool:
    return bool(parameter._post_accumulate_grad_hooks)


def is_custom_function(node: object) -> bool:
    """Whether an autograd node runs a user's Python, and not a kernel or a compiled graph."""
    cls = getattr(node, "_forward_cls", None)
    return cls is not None and not cls.__module__.startswith("torch._functorch")


def copy_on_write(tensor: Tensor) -> Tensor:
    """A clone that takes memory of its own only when it, or the tensor, is written."""
    try:
        return torch._lazy_clone(tensor)
    except RuntimeError:  # memory that is not torch's own, or a tensor without any
        return tensor.clone()


def is_unwritten(clone: Tensor) -> bool:
    """Whether a `copy_on_write` clone still shares its memory."""
    return type(clone) is Tensor and not clone.is_sparse and torch._C._is_cow_tensor(clone)  # type: ignore[attr-defined]


def watching_operators(note: Callable[[Any, Any, Any], None]) -> Any:
    """A context that calls `note(operator, arguments, result)` after each kernel."""
    from torch.utils._python_dispatch import TorchDispatchMode

    class Watch(TorchDispatchMode):
        def __torch_dispatch__(
            self, operator: Any, types: Any, args: Any = (), kwargs: Any = None
        ) -> Any:
            note(operator, (args, kwargs), result := operator(*args, **(kwargs or {})))
            return result

    watch: Callable[[], Any] = Watch
    return watch()


@contextmanager
def watching_cross_entropies(note: Callable[[Tensor, Tensor | None, int], None]) -> Iterator[None]:
    """Call `note(labels, class_weights, ignore_index)` for each one that takes a mean.

    A `TorchFunctionMode` would switch off the fast path of attention, and so change results.
    """

    def watched(kernel: Any, scores: Tensor, *args: Any, **kwargs: Any) -> Any:
        if len(args) > 3 and args[2] == nn._reduction.get_enum("mean"):
            note(args[0], args[1], args[3])
        return kernel(scores, *args, **kwargs)

    names = "cross_entropy_loss", "nll_loss_nd"
    patches: Any = {n: functools.partial(watched, getattr(torch._C._nn, n)) for n in names}
    with mock.patch.multiple(torch._C._nn, **patches):
        yield


def register_device_module(kind: str, module: Any) -> None:
    torch._register_device_module(kind, module)


# Modules


MODULE_ATTRIBUTES = frozenset(vars(nn.Module()))


def module_hooks(module: nn.Module) -> list[Any]:
    forward = *module._forward_pre_hooks.values(), *module._forward_hooks.values()
    return [*forward, *module._backward_pre_hooks.values(), *module._backward_hooks.values()]


def own_parameters(module: nn.Module) -> dict[str, Any]:
    return module._parameters


def set_own_parameters(module: nn.Module, table: dict[str, Any]) -> None:
    vars(module)["_parameters"] = table


def own_buffers(module: nn.Module) -> dict[str, Any]:
    return module._buffers


def uncompiled(module: nn.Module) -> nn.Module:
    """The module inside a `torch.compile` wrapper, or the module itself."""
    inner: nn.Module = module._modules.get("_orig_mod") or module
    return inner


def is_dropout(module: nn.Module) -> bool:
    return isinstance(module, nn.modules.dropout._DropoutNd) and module.p > 0


def mixes_examples(module: nn.Module) -> bool:
    if not isinstance(module, nn.modules.batchnorm._BatchNorm):
        return False
    return module.training or not module.track_running_stats


def refresh_derived(module: nn.Module) -> None:
    """Recompute the attributes that a module derives from its parameters."""
    from torch.nn.utils.prune import BasePruningMethod
    from torch.nn.utils.weight_norm import WeightNorm

    for hook in module._forward_pre_hooks.values():
        if isinstance(hook, WeightNorm | BasePruningMethod):
            hook(module, ())
    if isinstance(module, nn.RNNBase):
        module._init_flat_weights()


def is_derived(module: nn.Module, attribute: str) -> bool:
    """Whether torch rebuilds the attribute from parameters, as for an RNN, a norm or pruning."""
    sources = {f"{attribute}_v", f"{attribute}_orig"}
    return attribute.startswith("_flat_weight") or not sources.isdisjoint(module._parameters)


# Pytrees


def registered_children(node: object) -> list[tuple[Any, Any]] | None:
    """The keys and children of a node whose class is registered as a torch pytree."""
    if type(node) not in _pytree.SUPPORTED_NODES:
        return None
    children, _ = _pytree.SUPPORTED_NODES[type(node)].flatten_fn(node)
    return list(enumerate(children))


def registered_rebuild(node: object, children: Sequence[Any]) -> Any:
    rule = _pytree.SUPPORTED_NODES[type(node)]
    return rule.unflatten_fn(list(children), rule.flatten_fn(node)[1])


def register_pytree(
    cls: type,
    flatten: Callable[[Any], tuple[dict[str, Any], Any]],
    unflatten: Callable[[dict[str, Any], Any], Any],
) -> None:
    """Register a class that flattens into a dict of named children and some static data."""

    def flatten_plain(node: Any) -> tuple[list[Any], Any]:
        children, static = flatten(node)
        return list(children.values()), (tuple(children), static)

    def flatten_with_keys(node: Any) -> tuple[list[Any], Any]:
        children, context = flatten_plain(node)
        return list(zip(map(_pytree.GetAttrKey, context[0]), children, strict=True)), context

    _pytree.register_pytree_node(
        cls,
        flatten_plain,
        lambda children, context: unflatten(
            dict(zip(context[0], children, strict=True)), context[1]
        ),
        serialized_type_name=f"stepfn.{cls.__name__}",
        flatten_with_keys_fn=flatten_with_keys,
    )


# The compiler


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


def compile_graph(
    compiler: str,
    graph: torch.fx.GraphModule,
    inputs: Sequence[Any],
    options: dict[str, Any],
    rewrites: dict[Any, Callable[..., Tensor | None]],
) -> Callable[..., Any]:
    """Compile a graph that Dynamo has traced, for a backward pass outside autocast.

    A rewrite replaces inductor's decomposition of an operator wherever it returns a tensor.
    """
    from torch._functorch import config
    from torch._inductor.compile_fx import compile_fx
    from torch._inductor.decomposition import select_decomp_table

    def rewritten(operator: Any) -> Callable[..., Any]:
        def decompose(*args: Any, **kwargs: Any) -> Any:
            result = rewrites[operator](*args, **kwargs)
            return usual[operator](*args, **kwargs) if result is None else result

        return decompose

    # Inductor's own table is changed for the moment, since passing one in turns its cache off.
    table = select_decomp_table()
    usual = {operator: table[operator] for operator in rewrites}
    table.update({operator: rewritten(operator) for operator in rewrites})
    compiled: Any
    try:
        with config.patch(backward_pass_autocast="off"):
            if compiler == "inductor":
                compiled = compile_fx(graph, inputs, config_patches=options)
            else:
                compiled = torch._dynamo.lookup_backend(compiler)(graph, list(inputs))
    finally:
        table.update(usual)
    return compiled  # type: ignore[no-any-return]


def is_compiler_error(error: BaseException) -> bool:
    exceptions = sys.modules.get("torch._dynamo.exc")
    return exceptions is not None and isinstance(
        error, exceptions.TorchDynamoException | exceptions.FailOnRecompileLimitHit
    )


def is_backend_failure(error: BaseException) -> bool:
    """Whether a traced graph failed to compile. Errors in tracing are often the user's own."""
    from torch._dynamo.exc import BackendCompilerFailed

    return isinstance(error, BackendCompilerFailed)


def compiler_cause(error: Exception) -> Exception:
    """The error that a compiler raised, where Dynamo has wrapped it."""
    cause: Exception = getattr(error, "inner_exception", error)
    return cause


def traced_value(node: torch.fx.Node) -> Any:
    """The stand-in that Dynamo computed for a node."""
    return node.meta.get("example_value")


def traced_needs_grad(node: torch.fx.Node) -> bool:
    """Whether a value in a Dynamo graph carries a gradient."""
    values = _pytree.tree_leaves(traced_value(node))
    return any(isinstance(value, Tensor) and value.requires_grad for value in values)


def is_whole(graph: torch.fx.GraphModule, function: str) -> bool:
    """Whether the graph that Dynamo is compiling covers all of `function`, with no break."""
    from torch._dynamo.symbolic_convert import InstructionTranslator

    reason: Any = graph.compile_subgraph_reason
    return not reason.graph_break and InstructionTranslator.current_tx().f_code.co_name == function


def graph_break_cause(graph: torch.fx.GraphModule) -> str | None:
    reason: Any = graph.compile_subgraph_reason
    if not reason.graph_break:
        return None
    places = [f"{frame.filename}:{frame.lineno}" for frame in reason.user_stack[-1:]]
    return ": ".join([*places, str(reason.reason).strip().partition("\n")[0]])


def recompilation_cause() -> str | None:
    """The guard that failed, if Dynamo is compiling a function for a second time."""
    from torch._dynamo.symbolic_convert import InstructionTranslator

    failures = torch._dynamo.utils.guard_failures.get(InstructionTranslator.current_tx().f_code)
    return (
        re.sub(r"^[\d/]+: ", "", str(getattr(failures[-1], "reason", failures[-1]))).partition(
            "\n"
        )[0][:300]
        if failures
        else None
    )


def graphs_compiled() -> int:
    utils = sys.modules.get("torch._dynamo.utils")
    return 0 if utils is None else int(utils.counters["stats"]["unique_graphs"])


class Access(NamedTuple):
    """How traced code has reached a value: for `a.b[0]`, the objects `a`, `a.b` and `a.b[0]`."""

    objects: list[object]  # those that are known
    from_argument: bool  # rather than from a global, or a variable of the user's code


def _source_name(source: Any) -> str:
    name: str = source.name() if callable(source.name) else source.name  # a method in torch 2.9
    return name


def _access(source: Any, value_of: Callable[[str], object], arguments: Sequence[str]) -> Access:
    objects: list[object] = []
    while True:
        with suppress(Exception):
            objects.insert(0, value_of(_source_name(source)))
        if getattr(source, "base", None) is None:
            return Access(objects, getattr(source, "local_name", None) in arguments)
        source = source.base


def compile_with_guards(
    function: Callable[..., Any],
    backend: Callable[..., Any],
    fullgraph: bool,
    keep: Callable[[Access, bool], bool],
) -> Any:
    """`torch.compile`, with the guards for which `keep(access, is_on_hooks)` is true."""
    arguments = list(inspect.signature(function).parameters)

    def guard_filter(entries: Sequence[Any]) -> list[bool]:
        values = {entry.orig_guard.name: entry.value for entry in entries if entry.has_value}
        for entry in entries:
            # Guards are built again after a filter, and this is compared by `==` with the new one.
            # For a NumPy array those are two tensors.
            entry.orig_guard.obj_weakref = None
        return [
            keep(
                _access(entry.orig_guard.originating_source, values.__getitem__, arguments),
                entry.guard_type == "EMPTY_NN_MODULE_HOOKS_DICT",
            )
            for entry in entries
        ]

    settings: dict[str, Any] = {"options": {"guard_filter_fn": guard_filter}}
    if "isolate_recompiles" in inspect.signature(torch.compile).parameters:
        settings["isolate_recompiles"] = True  # or all steps with one loss would share its limit
    return torch.compile(function, backend=backend, fullgraph=fullgraph, **settings)


def side_effect(but: Callable[[Access], bool]) -> str | None:
    """A change to a Python object in the function that Dynamo is compiling, if there is one."""
    from torch._dynamo.symbolic_convert import InstructionTranslator
    from torch._dynamo.variables.base import AttributeMutationExisting, ValueMutationExisting
    from torch._dynamo.variables.torch_function import TorchFunctionModeStackVariable

    frame = InstructionTranslator.current_tx()
    scope = {"L": frame.f_locals, "G": frame.f_globals}
    for variable in frame.output.side_effects._get_modified_vars():
        if isinstance(variable.mutation_type, AttributeMutationExisting | ValueMutationExisting):
            if isinstance(variable, TorchFunctionModeStackVariable):  # which `with` has restored
                continue
            if variable.source is None:
                return "it changes an object"
            if not but(_access(variable.source, lambda x: eval(x, scope), list(frame.f_locals))):
                return f"it changes {_source_name(variable.source)}"
    return None


CAN_TRACE_AUTOGRAD = torch.__version__ >= "2.13"


# By default Dynamo misses a hook that is added later, and gives NumPy torch's random numbers.
_FAITHFUL = {"skip_nnmodule_hook_guards": False, "use_numpy_random_stream": True}


@functools.cache  # `config.patch` would cost a small step 4%
def _dynamo_settings(**settings: bool) -> Callable[[], Callable[[], None]]:
    """A function that makes these settings and `_FAITHFUL`, and returns one that undoes them."""
    config: Any = torch._dynamo.config
    return config._make_closure_patcher(**settings, **_FAITHFUL)  # type: ignore[no-any-return]


@contextmanager
def tracing_autograd() -> Iterator[None]:
    """A context in which Dynamo traces `torch.autograd.grad`, and replays no side effect."""
    restore = _dynamo_settings(trace_autograd_ops=True, replay_side_effects=False)()
    try:
        yield
    finally:
        restore()


@contextmanager
def tracing_faithfully() -> Iterator[None]:
    """A context in which Dynamo guards on hooks, and leaves `random` and NumPy's to Python.

    It would pass on `random.uniform()` in the wrong dtype, and never advance a `random.Random`.
    """
    patches, restore = _random_patches(), _dynamo_settings()()
    try:
        for owner, name, _, replacement in patches:
            setattr(owner, name, replacement)
        yield
    finally:
        for owner, name, original, _ in patches:
            setattr(owner, name, original)
        restore()


@functools.cache
def _random_patches() -> list[tuple[Any, str, Any, Any]]:
    from torch._dynamo.variables import user_defined
    from torch._dynamo.variables.misc import RandomVariable

    def break_graph(*_: object) -> None:
        raise torch._dynamo.exc.Unsupported("a number from Python's random module")

    replacements: list[tuple[Any, str, Any]] = [
        (user_defined, "call_random_fn", break_graph),
        (RandomVariable, "is_supported_random_obj", staticmethod(lambda _: False)),
        (RandomVariable, "_supported_fn_names", set()),
    ]
    return [(c, name, vars(c)[name], new) for c, name, new in replacements if name in vars(c)]


def traced_python_random() -> bool:
    """Whether the graph that Dynamo is compiling takes a number from Python's `random`."""
    from torch._dynamo.symbolic_convert import InstructionTranslator

    return bool(InstructionTranslator.current_tx().output.random_calls)


def recompile_limits_hit() -> int:
    """How often Dynamo has given up on a function that it had compiled too many times."""
    reasons = torch._dynamo.utils.counters["unimplemented"]
    return sum(n for reason, n in reasons.items() if _LIMIT_HIT.match(reason))


_LIMIT_HIT = re.compile(r"Dynamo (recompile|cache) limit|\w*recompile_limit reached")


def is_request_to_retrace(error: BaseException) -> bool:
    """Whether it is how a compiler asks Dynamo to trace again, as with a float held constant."""
    return isinstance(error, torch._dynamo.exc.RestartAnalysis)


def keeping_saved_tensors() -> Any:
    """A context for compiling a backward pass that does not write over what was saved for it."""
    from torch._functorch import config

    return config.patch(donated_buffer=False)


def copy_saved_tensors(node: Any, wanted: Callable[[Tensor], bool]) -> None:
    """Replace some of an autograd node's saved tensors by copies, unless a hook has taken them."""
    from torch._prims_common import clone_preserve_strides

    autograd: Any = torch._C._autograd
    if autograd._top_saved_tensors_default_hooks(False) is None:
        for tensor, slot in zip(node.saved_tensors, node._raw_saved_tensors, strict=True):
            if wanted(tensor):
                slot.register_hooks(clone_preserve_strides, lambda copy: copy)


def global_hook_counts() -> tuple[int, ...]:
    """Of the hooks for all modules. Dynamo has no guard that fails when the first is added."""
    module = nn.modules.module
    forward = len(module._global_forward_pre_hooks), len(module._global_forward_hooks)
    return *forward, len(module._global_backward_pre_hooks), len(module._global_backward_hooks)


def view_base(tensor: Tensor) -> Tensor | None:
    return tensor._base


def is_module_parameter(placeholder: torch.fx.Node) -> bool:
    """Whether an input of a Dynamo graph is some module's parameter, trained or frozen."""
    source = getattr(placeholder.meta.get("grapharg"), "source", None)
    return getattr(getattr(source, "base", None), "member", None) == "_parameters"


def traced_is_written(node: torch.fx.Node) -> bool:
    value = traced_value(node)
    return isinstance(value, Tensor) and value._version > 0


def inputs_written_through_data(graph: torch.fx.GraphModule) -> set[torch.fx.Node]:
    """Of a Dynamo graph. A tensor's `.data` shares its memory, but counts its own writes."""
    aliases = graph.graph.find_nodes(op="call_function", target=torch._C._autograd._get_data_attr)  # type: ignore[attr-defined]
    written = [traced_value(node) for node in aliases if traced_is_written(node)]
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
    return any(isinstance(n.target, torch._ops.HigherOrderOperator) for n in graph.graph.nodes)


def writes_to_inputs(graph: torch.fx.GraphModule) -> bool:
    """Whether the graph that Dynamo is compiling may write to one of its inputs."""
    # A write through `.data` leaves no trace, so any use of it counts.
    if any(getattr(node.target, "__name__", "") == "_get_data_attr" for node in graph.graph.nodes):
        return True
    written = any(map(traced_is_written, graph.graph.find_nodes(op="placeholder")))
    return written or bool(inputs_with_new_data(graph))


# Process groups


def gloo_twin(group: Any, name: str) -> "torch.distributed.ProcessGroup":
    """A gloo group with the same ranks and timeout. Only they call this, all with one new name.

    torch would name it by how many groups a rank is in, so ranks that differ in that never meet.
    """
    c10d = torch.distributed.distributed_c10d
    options = group._get_backend(group._device_types[0]).options
    with mock.patch.object(c10d, "_hash_ranks_to_str", return_value=name):
        twin: torch.distributed.ProcessGroup = c10d.new_group(
            c10d.get_process_group_ranks(group),
            getattr(options, "_timeout", None),
            "gloo",
            use_local_synchronization=True,
        )
    return twin
