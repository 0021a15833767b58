"""Where a trial's plain runs take place. It sees each operator, so that a run leaves no trace.

It can also make random numbers the same for every example, whatever the shape of the batch.
"""

import functools
import re
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple
from weakref import WeakSet

import torch
from torch import Tensor, UntypedStorage

from stepfn.compat import torch_private
from stepfn.tensors import pytree

# Operators whose result is a sample and nothing else, so that another can be written over it.
_SAMPLER = re.compile(
    r"aten\._?(rand|randn|randint|randperm|random|normal|log_normal|uniform|exponential|cauchy"
    r"|geometric|bernoulli|binomial|multinomial|poisson|standard_gamma|sample_dirichlet)(_like)?_?\."
)
_MOST_DRAWS = 20_000  # A loop that draws until it has different numbers would never end.


class CannotCompare(Exception):
    """With the reason."""


class Sandbox:
    def __init__(
        self, quantile: float | None = None, sharded: bool = False, saves: bool = True
    ) -> None:
        """With a `quantile`, each random number is at that point of its distribution.

        A `sharded` pass talks to other ranks, through memory that is not to be put back.
        Without `saves`, the runs put back themselves what they write.
        """
        self._quantile, self.sharded, self._saves = quantile, sharded, saves and not sharded
        self.dtypes: set[torch.dtype] = set()  # those that the runs have computed in
        self.may_use_tf32 = torch.backends.cuda.matmul.fp32_precision == "tf32"
        self.normalises_by_batch = self.has_drawn = False
        self._made: WeakSet[UntypedStorage] = WeakSet()
        self._saved: dict[object, tuple[Any, Tensor]] = {}  # tensors and generators, as they were
        self._draws = 0

    @contextmanager
    def watching(self) -> Iterator[None]:
        self._draws = 0
        with torch_private.intercepting_operators(self._run):
            yield

    def restore(self) -> None:
        """Undo what a run has done to tensors and generators that the loss closes over."""
        for target, old in reversed(self._saved.values()):
            if isinstance(target, Tensor):
                target.copy_(old)
            else:
                target.set_state(old)

    def _run(self, operator: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        facts = _facts(operator)
        if facts.talks and not self.sharded:  # The other ranks may be making no trial now.
            raise CannotCompare("the loss calls a collective")
        given = {**dict(zip(facts.names, args, strict=False)), **kwargs} if facts.names else {}
        if given:
            self._save(facts, given)
        if facts.rate and self._quantile is not None:
            args = [0.0 if n == facts.rate else x for n, x in zip(facts.names, args, strict=False)]
            kwargs = {n: 0.0 if n == facts.rate else x for n, x in kwargs.items()}
        self.may_use_tf32 |= facts.is_cudnn
        result = operator(*args, **kwargs)
        for tensor in [result] if isinstance(result, Tensor) else pytree.tensors(result):
            self.dtypes.add(tensor.dtype)
            if facts.allocates and _is_dense(tensor):
                self._made.add(tensor.untyped_storage())
        self.has_drawn |= bool(facts.sampler or (facts.rate and given.get(facts.rate)))
        if facts.sampler and self._quantile is not None:
            self._draws += 1
            if self._draws > _MOST_DRAWS:
                raise CannotCompare("the loss draws until it finds a random number that suits it")
            result.copy_(_fixed(facts.sampler, given, result, self._quantile))
        return result

    def _save(self, facts: "_Facts", given: dict[str, Any]) -> None:
        written = [given.get(name) for name in facts.written]
        if given.get("training") and "running_mean" in given:  # whose schema shows no write
            written += [given["running_mean"], given["running_var"]]
            self.normalises_by_batch |= len(given["input"]) > 1  # An instance norm has one row.
        for x in pytree.tensors(written) if self._saves else ():
            if _is_dense(x) and x.untyped_storage() not in self._made and id(x) not in self._saved:
                self._saved[id(x)] = x.detach(), x.detach().clone()
        if (generator := given.get("generator")) is not None:
            key = torch_private.address_of(generator)
            self._saved.setdefault(key, (generator, generator.get_state()))


class _Facts(NamedTuple):
    names: list[str]  # of the arguments, if any of them is of interest
    written: list[str]
    allocates: bool
    sampler: str | None
    rate: str | None  # the argument for the dropout inside a kernel
    talks: bool
    is_cudnn: bool  # on a GPU, where it takes TF32 by default


@functools.cache
def _facts(operator: Any) -> _Facts:
    names, written, aliases = torch_private.signature_of(operator)
    name = str(operator)
    if torch.Tag.inplace_view in getattr(operator, "tags", ()):
        written = []
    rates = ["p"] if "native_dropout." in name else ["dropout_p", "dropout"]
    rate, sampler = next((x for x in rates if x in names), None), sampler_name(operator)
    matters = written or rate or sampler or {"generator", "running_mean"} & set(names)
    allocates = not aliases or "lift_fresh" in name
    talks, is_cudnn = name.startswith(("c10d", "_c10d")), "convolution" in name or "cudnn" in name
    return _Facts(names if matters else [], written, allocates, sampler, rate, talks, is_cudnn)


@functools.cache
def sampler_name(operator: Any) -> str | None:
    match = _SAMPLER.match(str(operator))
    return match[1] if match else None


def _fixed(sampler: str, given: dict[str, Any], drawn: Tensor, quantile: float) -> Any:
    """A value that the sampler could give, and that depends on no shape. Dropout keeps all."""
    first: Any = given.get("self")
    if sampler == "bernoulli":
        return given.get("p", 0.5 if drawn is first else first) > 0
    if sampler in ("rand", "uniform", "randint", "random"):
        low, high = given.get("low", given.get("from", 0)), given.get("high", given.get("to")) or 1
        return low + quantile * (high - low)
    if sampler in ("randn", "normal"):
        return given.get("mean", 0) + given.get("std", 1) * (quantile - 0.5) * 5
    if sampler == "randperm":
        return torch.arange(len(drawn), device=drawn.device)
    if sampler == "multinomial":
        return first.topk(1 if given.get("replacement") else drawn.shape[-1]).indices
    if sampler in ("poisson", "standard_gamma", "sample_dirichlet"):
        return first.round() if sampler == "poisson" else first / first.sum(-1, keepdim=True)
    return 1


def _is_dense(tensor: Tensor) -> bool:
    is_plain = isinstance(tensor, torch.nn.Parameter) or type(tensor) is Tensor
    return is_plain and tensor.layout == torch.strided
