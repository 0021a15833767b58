"""Every private PyTorch API that stepfn touches, so that a new release breaks only this file."""

import functools
import re
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any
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


def side_effect(but: str) -> str | None:
    """A change to a Python object in the function that Dynamo is compiling, if there is one.

    Objects whose source matches the pattern `but` do not count.
    """
    from torch._dynamo.symbolic_convert import InstructionTranslator
    from torch._dynamo.variables.base import AttributeMutationExisting, ValueMutationExisting
    from torch._dynamo.variables.torch_function import TorchFunctionModeStackVariable

    for variable in InstructionTranslator.current_tx().output.side_effects._get_modified_vars():
        if isinstance(variable.mutation_type, AttributeMutationExisting | ValueMutationExisting):
            if isinstance(variable, TorchFunctionModeStackVariable):  # which `with` has restored
                continue
            name = getattr(variable.source, "name", "an object")
            source = name() if callable(name) else name  # a method in torch 2.9
            if not re.match(but, source):
                return f"it changes {source}"
    return None


CAN_TRACE_AUTOGRAD = torch.__version__ >= "2.13"


@functools.cache  # building it costs a small step 1%
def tracing_autograd() -> Any:
    """A context in which Dynamo traces `torch.autograd.grad`, and replays no side effect."""
    return torch._dynamo.config.patch(trace_autograd_ops=True, replay_side_effects=False)


def has_subgraphs(graph: torch.fx.GraphModule) -> bool:
    return any(isinstance(n.target, torch._ops.HigherOrderOperator) for n in graph.graph.nodes)


def writes_to_inputs(graph: torch.fx.GraphModule) -> bool:
    """Whether the graph that Dynamo is compiling may write to one of its inputs."""
    # A write through `.data` leaves no trace, so any use of it counts.
    if any(getattr(node.target, "__name__", "") == "_get_data_attr" for node in graph.graph.nodes):
        return True
    values = [traced_value(node) for node in graph.graph.find_nodes(op="placeholder")]
    return any(isinstance(x, Tensor) and x._version > 0 for x in values)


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
