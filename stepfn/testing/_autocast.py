"""`check_autocast`: whether a device's autocast does what torch documents, operator by operator."""

import contextlib
import warnings
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from stepfn.errors import ArgumentError
from stepfn.tensors import prng, pytree
from stepfn.testing._compare import Leaves, differ, leaves

Call = Callable[..., Any]
Operator = str | tuple[Call, tuple[Any, ...]]


def check_autocast(
    device: torch.device | str = "cpu",
    dtype: torch.dtype = torch.bfloat16,
    operators: Mapping[str, Iterable[Operator]] | None = None,
) -> None:
    """Check that autocast gives each operator the result of inputs that are cast by hand.

    Args:
        device: The device.
        dtype: The dtype for autocast.
        operators: For the policies `"lower"`, `"fp32"` and `"promote"`, names or pairs of a
            function and its fp32 arguments. By default, torch's list for the CPU, or else for CUDA.

    Raises:
        AssertionError: With each operator that is wrong.

    Examples:
        >>> testing.check_autocast("cpu", operators={"lower": ["mm"]})
    """
    device = torch.device(device)
    if operators is None:
        operators = CPU_POLICIES if device.type == "cpu" else CUDA_POLICIES
    if unknown := set(operators) - {"lower", "fp32", "promote"}:
        raise ArgumentError(
            f"The policies are 'lower', 'fp32' and 'promote', not {min(unknown)!r}."
        )
    faults = []
    with prng.host_generators(0), warnings.catch_warnings():
        warnings.simplefilter("ignore")  # Some of the documented operators are deprecated.
        for policy, listed in operators.items():
            for operator in listed:
                name, calls, arguments = _resolve(operator)
                arguments = pytree.map_tensors(lambda x: x.to(device), arguments)
                if fault := _fault(calls, arguments, policy, device.type, dtype):
                    faults.append(f"{name} ({policy}): {fault}")
        faults += _nesting_faults(device, dtype)
    if faults:
        raise AssertionError(
            f"Autocast to {dtype} on {device.type} is wrong:\n" + "\n".join(faults)
        )


def _resolve(operator: Operator) -> tuple[str, dict[str, Call], tuple[Any, ...]]:
    if not isinstance(operator, str):
        return operator[0].__name__, {"function": operator[0]}, operator[1]
    if operator not in ARGUMENTS:
        raise ArgumentError(f"No arguments are known for {operator!r}. Pass (function, arguments).")
    return operator, forms(operator), ARGUMENTS[operator]()


def _fault(
    calls: dict[str, Call], arguments: Any, policy: str, kind: str, low: torch.dtype
) -> str | None:
    given, target = _inputs(arguments, policy, low), low if policy == "lower" else torch.float32
    try:
        expected = _result(next(iter(calls.values())), _cast(given, target))
    except RuntimeError as error:
        return f"it does not run in {target}: {error}"
    if policy == "lower" and any(_is_float(x) and x.dtype != low for x in expected.values()):
        return f"with inputs in {low}, its result is not"
    for form, call in calls.items():
        try:
            with torch.autocast(kind, low):
                found = _result(call, given)
        except RuntimeError as error:
            return f"as a {form}, it raises: {error}"
        if changed := differ(found, expected):
            return f"as a {form}, against inputs cast by hand, {changed}"
    return None


def _inputs(arguments: Any, policy: str, low: torch.dtype) -> Any:
    """In the dtypes that autocast has to change: for a promotion, all but the first are low."""
    if policy != "promote":
        return arguments if policy == "lower" else _cast(arguments, low)
    first = next(x for x in pytree.tensors(arguments) if _is_float(x))
    return pytree.map_tensors(lambda x: x if x is first else _cast(x, low), arguments)


def _result(call: Call, arguments: Any) -> Leaves:
    with prng.host_generators(1):  # for fractional pooling, which draws
        return leaves("the result", call(*arguments))


def _cast(tree: Any, dtype: torch.dtype) -> Any:
    return pytree.map_tensors(lambda x: x.to(dtype) if _is_float(x) else x, tree)


def _is_float(value: Any) -> bool:
    return isinstance(value, Tensor) and value.is_floating_point()


def _nesting_faults(device: torch.device, low: torch.dtype) -> list[str]:
    kind, x = device.type, torch.ones(2, 2, device=device)
    other = torch.float16 if low == torch.bfloat16 else torch.bfloat16
    before = torch.is_autocast_enabled(kind), torch.get_autocast_dtype(kind)
    seen = []
    with torch.autocast(kind, low):
        for inner, dtype in (({"enabled": False}, torch.float32), ({"dtype": other}, other)):
            with contextlib.suppress(KeyError), torch.autocast(kind, **inner):
                seen.append((f"inside a block with {inner}", (x @ x).dtype, dtype))
                raise KeyError
            seen.append((f"after a block with {inner} has raised", (x @ x).dtype, low))
    faults = [f"nesting: {where}, a product is {a}, not {b}" for where, a, b in seen if a != b]
    if (torch.is_autocast_enabled(kind), torch.get_autocast_dtype(kind)) != before:
        faults.append("nesting: the settings are not restored at the end")
    return faults


# The operators that torch documents for autocast, and small arguments for each. Those that are
# private, or that have no Python function, are left out.


def _names(text: str) -> list[str]:
    return text.split()


_TRANSFORMS = "fft ifft fft2 ifft2 fftn ifftn hfft ihfft rfft irfft rfft2 irfft2 rfftn irfftn"
_FFTS = [f"fft_{name}" for name in _names(_TRANSFORMS)]
_CONVOLUTIONS = _names("conv1d conv2d conv3d conv_transpose1d conv_transpose2d conv_transpose3d")
_LOWER = [*_CONVOLUTIONS, *_names("addbmm addmm baddbmm bmm linear matmul mm prelu")]
_LOSSES = _names("""
    binary_cross_entropy_with_logits cosine_embedding_loss cross_entropy hinge_embedding_loss kl_div
    l1_loss margin_ranking_loss mse_loss multi_margin_loss multilabel_margin_loss nll_loss
    poisson_nll_loss soft_margin_loss triplet_margin_loss cdist prod
""")

_GONE_IN_2_14 = ["cholesky", "qr"] if torch.__version__ < "2.14" else []

CPU_POLICIES = {
    "lower": [*_LOWER, "conv_tbc", "linalg_vecdot", "scaled_dot_product_attention"],
    "fp32": _LOSSES
    + _FFTS
    + _GONE_IN_2_14
    + _names("""
        adaptive_avg_pool3d adaptive_max_pool3d avg_pool3d binary_cross_entropy
        cholesky_inverse cholesky_solve ctc_loss fake_quantize_per_tensor_affine
        fractional_max_pool2d fractional_max_pool3d geqrf grid_sample huber_loss inverse
        linalg_cholesky linalg_cholesky_ex linalg_cond linalg_eig linalg_eigh linalg_eigvals
        linalg_eigvalsh linalg_householder_product linalg_inv linalg_inv_ex linalg_lstsq
        linalg_matrix_rank linalg_qr linalg_solve linalg_svd linalg_svdvals linalg_tensorinv
        linalg_tensorsolve lu_solve max_pool3d max_unpool2d max_unpool3d nanquantile orgqr ormqr
        pinverse polar quantile reflection_pad1d reflection_pad2d replication_pad1d
        replication_pad2d replication_pad3d stft svd trace triangular_solve view_as_complex
    """),
    "promote": ["cat", "stack", "index_copy"],
}
CUDA_POLICIES = {
    "lower": _LOWER
    + _names("""
        __matmul__ addmv addr chain_matmul linalg_multi_dot mv gru_cell lstm_cell rnn_tanh_cell
    """),
    # torch lists cross_entropy too, but on a GPU its result has the rounding of half precision.
    "fp32": [name for name in _LOSSES if name != "cross_entropy"]
    + _names("""
        __pow__ __rpow__ __rtruediv__ acos asin cosh cosine_similarity cumprod cumsum dist erfinv
        exp expm1 group_norm layer_norm log log10 log1p log2 log_softmax norm normalize pdist pow
        reciprocal renorm rsqrt sinh smooth_l1_loss softmax softmin softplus sum tan
    """),
    "promote": _names("""
        addcdiv addcmul atan2 bilinear cross dot grid_sample index_put scatter_add tensordot
    """),
}


def forms(name: str) -> dict[str, Callable[..., Any]]:
    """The function, and the method if there is one."""
    prefix, _, rest = name.partition("_")
    if prefix in ("fft", "linalg"):
        return {"function": getattr(getattr(torch, prefix), rest)}
    homes: list[Any] = [] if name.startswith("__") else [F, torch, torch.ops.aten]
    functions = [getattr(home, name) for home in homes if hasattr(home, name)]
    found = {"function": functions[0]} if functions else {}
    return found | ({"method": getattr(Tensor, name)} if hasattr(Tensor, name) else {})


def _x(*shape: int) -> Tensor:
    """In (0, 1), where every operator is defined."""
    return 0.05 + 0.9 * torch.rand(shape or (4, 4))


def _definite() -> Tensor:
    x = _x()
    return x + x.T + 4 * torch.eye(4)


def _labels(*shape: int) -> Tensor:
    return torch.randint(4, shape or (4,))


def _cell(gates: int, hidden: Any) -> tuple[Any, ...]:
    return _x(), hidden, _x(4 * gates, 4), _x(4 * gates, 4), _x(4 * gates), _x(4 * gates)


def _unpooling(*shape: int) -> tuple[Any, ...]:
    return _x(*shape), torch.zeros(shape, dtype=torch.int64), 2


_BY_ARGUMENTS: dict[str, Callable[[], tuple[Any, ...]]] = {
    " ".join(_FFTS): lambda: (_x(),),
    """acos asin cosh erfinv exp expm1 log log10 log1p log2 norm normalize pdist prod reciprocal
    rsqrt sinh softplus sum tan trace geqrf qr svd linalg_qr linalg_svd linalg_svdvals linalg_eig
    linalg_eigvals linalg_matrix_rank pinverse""": lambda: (_x(),),
    """cholesky cholesky_inverse inverse linalg_cholesky linalg_cholesky_ex linalg_cond linalg_eigh
    linalg_eigvalsh linalg_inv linalg_inv_ex""": lambda: (_definite(),),
    """mm matmul __matmul__ linalg_vecdot linear atan2 cdist dist polar cosine_similarity pow
    __pow__ chain_matmul tensordot binary_cross_entropy binary_cross_entropy_with_logits huber_loss
    kl_div l1_loss mse_loss poisson_nll_loss smooth_l1_loss soft_margin_loss
    hinge_embedding_loss""": lambda: (_x(), _x()),
    "linalg_solve": lambda: (_definite(), _x()),
    "linalg_lstsq": lambda: (2 * torch.eye(4), _x()),  # Otherwise its last bit varies by itself.
    "cholesky_solve triangular_solve": lambda: (_x(), _definite()),
    "addmm addcdiv addcmul margin_ranking_loss triplet_margin_loss": lambda: (_x(), _x(), _x()),
    "cumprod cumsum log_softmax softmax softmin": lambda: (_x(), 1),
    "quantile nanquantile __rpow__ __rtruediv__": lambda: (_x(), 0.5),
    "cross_entropy multi_margin_loss nll_loss": lambda: (_x(), _labels()),
    "mv prelu orgqr linalg_householder_product": lambda: (_x(), _x(4)),
    "cat stack linalg_multi_dot": lambda: ([_x(), _x(), _x()],),
    "conv1d conv_transpose1d": lambda: (_x(1, 2, 4), _x(2, 2, 3)),
    "conv2d conv_transpose2d": lambda: (_x(1, 2, 4, 4), _x(2, 2, 3, 3)),
    "conv3d conv_transpose3d": lambda: (_x(1, 2, 4, 4, 4), _x(2, 2, 3, 3, 3)),
    "adaptive_avg_pool3d adaptive_max_pool3d avg_pool3d max_pool3d": lambda: (_x(1, 4, 4, 4), 2),
    "reflection_pad1d replication_pad1d": lambda: (_x(), (1, 1)),
    "reflection_pad2d replication_pad2d": lambda: (_x(1, 4, 4), (1, 1, 1, 1)),
    "replication_pad3d": lambda: (_x(1, 4, 4, 4), (1, 1, 1, 1, 1, 1)),
    "bmm": lambda: (_x(2, 4, 4), _x(2, 4, 4)),
    "addbmm": lambda: (_x(), _x(2, 4, 4), _x(2, 4, 4)),
    "baddbmm scaled_dot_product_attention": lambda: (_x(2, 4, 4), _x(2, 4, 4), _x(2, 4, 4)),
    "addmv": lambda: (_x(4), _x(), _x(4)),
    "addr": lambda: (_x(), _x(4), _x(4)),
    "bilinear": lambda: (_x(), _x(), _x(2, 4, 4)),
    "conv_tbc": lambda: (_x(4, 1, 2), _x(3, 2, 2), _x(2)),
    "cosine_embedding_loss": lambda: (_x(), _x(), torch.ones(4)),
    "cross dot": lambda: (_x(3), _x(3)),
    "ctc_loss": lambda: (_x(6, 1, 4).log_softmax(2), torch.tensor([[1, 2]]), [6], [2]),
    "fake_quantize_per_tensor_affine": lambda: (_x(), 0.1, 0, 0, 255),
    "fractional_max_pool2d": lambda: (_x(1, 1, 4, 4), 2, 2),
    "fractional_max_pool3d": lambda: (_x(1, 1, 4, 4, 4), 2, 2),
    "grid_sample": lambda: (_x(1, 1, 4, 4), _x(1, 2, 2, 2)),
    "group_norm": lambda: (_x(), 2),
    "gru_cell": lambda: _cell(3, _x()),
    "lstm_cell": lambda: _cell(4, (_x(), _x())),
    "rnn_tanh_cell": lambda: _cell(1, _x()),
    "index_copy": lambda: (_x(), 0, torch.tensor([2, 0]), _x(2, 4)),
    "index_put": lambda: (_x(), (torch.tensor([2, 0]),), _x(2, 4)),
    "scatter_add": lambda: (_x(), 0, _labels(1, 4), _x(1, 4)),
    "layer_norm": lambda: (_x(), (4,)),
    "linalg_tensorinv": lambda: (_definite().view(2, 2, 4),),
    "linalg_tensorsolve": lambda: (_definite().view(2, 2, 4), _x(2, 2)),
    "lu_solve": lambda: (_x(), *torch.linalg.lu_factor(_definite())),
    "max_unpool2d": lambda: _unpooling(1, 1, 1),
    "max_unpool3d": lambda: _unpooling(1, 1, 1, 1),
    "multilabel_margin_loss": lambda: (_x(), _labels(4, 4)),
    "ormqr": lambda: (_x(), _x(4), _x()),
    "renorm": lambda: (_x(), 2, 0, 0.5),
    "stft": lambda: (_x(16), 4, 2, 4, _x(4), False, "reflect", False, True, True),
    "view_as_complex": lambda: (_x(4, 2),),
}
ARGUMENTS = {name: make for names, make in _BY_ARGUMENTS.items() for name in names.split()}
