"""The random numbers of a whole step's graph, which is given them as inputs.

The host draws them block by block, each from its own seed. So they are those of the stages, and no
global generator moves. Of inductor's own operators it draws only the seeds.
"""

from collections import defaultdict
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor, fx

from stepfn._backend_api import BLOCK, CannotCompile, prng, torch_private

from ..recording.signature import PackedState

Sampler = Callable[..., Tensor]  # which takes a `generator`

_SEEDS = torch.iinfo(torch.int64)  # the range from which inductor draws its own
_aten = torch.ops.aten
# These take no tensor, or only the form of their first.
_OF_A_SHAPE = _aten.rand, _aten.randn, _aten.randint, _aten.randperm, _aten.normal
_IN_PLACE: dict[Any, Sampler] = {
    _aten.randn_like.default: Tensor.normal_,
    _aten.rand_like.default: Tensor.uniform_,
    _aten.normal_functional.default: Tensor.normal_,
    _aten.uniform.default: Tensor.uniform_,
    _aten.exponential.default: Tensor.exponential_,
    _aten.bernoulli.p: Tensor.bernoulli_,
}


def mark_of(node: fx.Node, key: str) -> int | None:
    number: int | None = node.meta.get("custom", {}).get(key)
    return number


class Draws:
    def __init__(self, blocks: Sequence[tuple[int, prng.Stream]]) -> None:
        self._blocks, self._generator = blocks, torch.Generator()
        self.samplers: list[tuple[int, prng.Stream, list[Sampler]]] = []

    def take_from(self, graph: fx.GraphModule, passes: bool) -> None:
        """Those of the passes, or else those of other blocks, which in stages are not compiled."""
        by_block: dict[int, list[fx.Node]] = defaultdict(list)
        for node in filter(draws, graph.graph.nodes):
            if (block := mark_of(node, BLOCK)) is None:
                raise CannotCompile("it draws random numbers outside the loss and seeded()")
            if passes == (self._blocks[block][1].tag is None):
                by_block[block].append(node)
        for block, nodes in by_block.items():
            lookups = [x for x in nodes if _is_lookup(x)]
            samplers = [_seeds_as_input(graph, lookups)] if lookups else []
            samplers += [_as_input(graph, x) for x in nodes if x not in lookups]
            self.samplers.append((*self._blocks[block], samplers))
        graph.recompile()

    def __call__(self, state: PackedState, ahead: int = 0) -> list[Tensor]:
        """For the call that begins when `rng` has advanced by `ahead`."""
        drawn = []
        with prng.LOCK:
            for later, stream, samplers in self.samplers:
                self._generator.manual_seed(prng.derive(state.shared_rng(ahead + later), stream))
                drawn += [sampler(generator=self._generator) for sampler in samplers]
        return drawn


def _is_lookup(node: fx.Node) -> bool:
    return str(node.target) == "prims.inductor_lookup_seed.default"


def draws(node: fx.Node) -> bool:
    if getattr(node.target, "namespace", "") != "aten":
        return _is_lookup(node)
    if torch.Tag.nondeterministic_seeded not in getattr(node.target, "tags", ()):
        return False
    names = torch_private.signature_of(node.target)[0]
    given = {**dict(zip(names, node.args, strict=False)), **node.kwargs}
    return "dropout_p" not in names or bool(given.get("dropout_p"))  # as in attention


def _new_input(graph: fx.GraphModule, example: Tensor) -> fx.Node:
    inputs = graph.graph.find_nodes(op="placeholder")
    with graph.graph.inserting_after(inputs[-1]):
        node = graph.graph.placeholder(f"drawn_{len(inputs)}")
    node.meta["val"] = example
    return node


def _seeds_as_input(graph: fx.GraphModule, lookups: list[fx.Node]) -> Sampler:
    shared: Any = lookups[0].args[0]
    with shared.meta["val"].fake_mode:
        own = _new_input(graph, shared.meta["val"].new_empty(len(lookups)))
    for index, lookup in enumerate(lookups):
        lookup.args = own, index
    if not shared.users:
        graph.graph.erase_node(shared)
    return partial(torch.randint, _SEEDS.min, _SEEDS.max, (len(lookups),), device="cpu")


def _as_input(graph: fx.GraphModule, node: fx.Node) -> Sampler:
    target: Any = node.target
    fill, value = _IN_PLACE.get(target), node.meta["val"]
    args, kwargs = node.args[bool(fill) :], dict(node.kwargs)
    is_known = (fill or target.overloadpacket in _OF_A_SHAPE) and not kwargs.get("generator")
    if not is_known or any(isinstance(x, fx.Node) for x in args):
        raise CannotCompile(f"it takes random numbers from torch's own generator, in {target}")
    node.replace_all_uses_with(_new_input(graph, value))
    graph.graph.erase_node(node)
    if fill is None:
        return partial(getattr(torch, target.overloadpacket.__name__), *args, **kwargs)
    empty = partial(
        torch.empty_strided, value.shape, value.stride(), dtype=value.dtype, device="cpu"
    )
    return lambda generator: fill(empty(), *args, generator=generator)
