"""A model's blocks: the submodules whose parameters are gathered, or first made, together."""

from collections.abc import Iterator

from torch import nn

from stepfn.model.skeleton import Skeleton

_CONTAINERS = (nn.ModuleList, nn.Sequential, nn.ModuleDict)


def blocks_of(root: nn.Module) -> dict[str, nn.Module]:
    """The outermost submodules that are no container and hold at most a third of the model."""

    def size(module: nn.Module) -> int:
        return sum(param.numel() for param in module.parameters())

    def visit(prefix: str, module: nn.Module) -> Iterator[tuple[str, nn.Module]]:
        for name, child in module.named_children():
            large = isinstance(child, _CONTAINERS) or 3 * size(child) > total
            if large and next(child.children(), None) is not None:
                yield from visit(f"{prefix}{name}.", child)
            elif size(child):
                yield prefix + name, child

    total = size(root)
    return dict(visit("", root))


def block_names(skeleton: Skeleton) -> list[str]:
    """For each trained parameter its block's name, or its own if it is in none."""
    blocks = blocks_of(skeleton.root) if hasattr(skeleton, "root") else {}

    def block(name: str) -> str:
        parts = name.split(".")
        prefixes = (".".join(parts[:length]) for length in range(1, len(parts)))
        return next((prefix for prefix in prefixes if prefix in blocks), name)

    return [block(name) for name in skeleton.layout.names]
