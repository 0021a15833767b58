"""Reading a checkpoint into a state of a known form, after checking every file that it needs."""

import math
from collections.abc import Collection, Iterable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import torch
from safetensors import safe_open
from torch import Tensor, nn

from stepfn.checkpoint import state_dict
from stepfn.checkpoint.files import Damaged, damaged, explained, sha256
from stepfn.checkpoint.manifest import TENSOR_FILE, Manifest, read_manifest
from stepfn.checkpoint.state_dict import Piece
from stepfn.comm.group import RankGroup
from stepfn.compat import torch_private
from stepfn.core import TrainState
from stepfn.core.slots import COUNTERS, INITIAL_CARRY, LR_SCALE, MASTER, SPIKES
from stepfn.errors import CheckpointError, warn
from stepfn.model import frozen
from stepfn.tensors import ops, pytree
from stepfn.tensors.flat import unpack
from stepfn.tensors.names import by_name
from stepfn.tensors.pytree import Tree
from stepfn.tensors.subclasses import plain_parts


def read(
    path: Path,
    manifest: Manifest,
    like: TrainState,
    group: RankGroup,
    unmoved: Collection[str] = (),
) -> TrainState:
    """Of the `unmoved` buffers, those that `like` does not hold as persistent ones are not read."""
    if (fetched := like._fetched()) is not like:
        return read(path, manifest, fetched, group, unmoved)._to(like.device)
    unread = {n for n in unmoved if n in like._skeleton.non_persistent or n not in like.buffers}
    saved = manifest["leaves"]
    leaves = {name: x for name, x in saved.items() if name.removeprefix("buffers/") not in unread}
    if f"extras/{LR_SCALE}" in leaves:  # which a step needs no layer to follow
        like = like.with_lr_scale(1.0)
    elif LR_SCALE in like._extras:
        like = like._evolve(extras={k: v for k, v in like._extras.items() if k != LR_SCALE})
    ranks, same_ranks = len(manifest["info"]), len(manifest["info"]) == group.size
    with torch.inference_mode(False), torch.no_grad():
        _check_base(path, manifest.get("frozen", {}), like.buffers)
        left_out = {*manifest.get("frozen", {}), *unread}
        state = state_dict.blank(like, keep=left_out)
        rank = group.rank if same_ranks else 0
        wanted, copies = _migrated(state, leaves, state_dict.pieces(state, rank, without=left_out))
        if for_evaluation := like._opt_state is None:
            leaves, wanted = _without_optimizer(leaves, wanted)
        _check_forms(path, leaves, wanted, f"carry@{rank}", casts=for_evaluation)
        _fill(path, manifest, wanted)
        for target, source in copies:
            state_dict.put(target, source)
        state = state_dict.finished(state, like)
    if state.carry is None or same_ranks:
        return state
    warn(
        f"{path} has the carries of {ranks} ranks, and there are {group.size} now, so each starts "
        "from its first value."
    )
    return state._evolve(carry=ops.clone(state._slot(INITIAL_CARRY)))


def read_into(path: Path, manifest: Manifest, model: nn.Module) -> None:
    """Nothing is written unless all fits, and all files are sound."""
    tensors = {**dict(model.named_parameters()), **dict(model.named_buffers())}
    if hollow := [name for name, x in tensors.items() if nn.parameter.is_lazy(x) or x.is_meta]:
        raise CheckpointError(
            f"{hollow[0]!r} has no memory to load {path} into. Make the model on a real device, "
            "and run one forward pass if it is lazy."
        )
    _check_base(path, manifest.get("frozen", {}), tensors)
    own = torch_private.non_persistent_buffers(model)
    unread = {name for name in manifest.get("unmoved", ()) if name in own or name not in tensors}
    leaves = {
        n: x for n, x in manifest["leaves"].items() if n.removeprefix("buffers/") not in unread
    }
    left_out = {*manifest.get("frozen", {}), *unread}
    with torch.no_grad():
        dense = {name: x.to_dense() for name, x in tensors.items() if name not in left_out}
        pieces = state_dict.pieces_of({"params": {n: plain_parts(x) for n, x in dense.items()}})
        leaves, wanted = _without_optimizer(leaves, pieces)
        _check_forms(path, leaves, wanted, "", casts=True)
        _fill(path, manifest, wanted, live=True)
        for name, values in dense.items():
            if (layout := tensors[name].layout) != torch.strided:
                tensors[name].copy_(values.to_sparse(layout=layout))


def _without_optimizer(
    leaves: Manifest, wanted: dict[str, Piece]
) -> tuple[Manifest, dict[str, Piece]]:
    """The leaves that matter without one, and the pieces by the names that they were saved with.

    A weight is the same whether it was trained or frozen. A Schedule-Free optimizer has the ones
    to evaluate in its own state.
    """

    def weight(name: str) -> str | None:
        field, _, rest = name.partition("/")
        return rest.replace("/", ".") if field in ("params", "buffers") else None

    sources = {weight(name): name for name in leaves if weight(name) is not None}
    for name in leaves:
        _, found, rest = name.partition("/eval_params/")
        sources.update({rest: name} if found and name.startswith("opt_state/") else {})
    wanted = {sources.get(weight(name), name): piece for name, piece in wanted.items()}
    kept = {*wanted, *sources.values()}
    return {name: leaf for name, leaf in leaves.items() if name in kept}, wanted


def verify(path: Path) -> None:
    """Raise `Damaged` unless every file is as the manifest says."""
    for name, expected in read_manifest(path)["files"].items():
        _verify(path, name, expected, needed=True)


def _check_base(path: Path, checksums: dict[str, str], tensors: Mapping[str, Tensor]) -> None:
    for name, checksum in checksums.items():
        tensor = tensors.get(name)
        if tensor is None or not frozen.is_whole(tensor) or frozen.checksum(tensor) != checksum:
            fault = "is not frozen there" if tensor is None else "differs"
            raise CheckpointError(
                f"{path} was saved without its frozen parameters, and takes them from `like`, but "
                f"{name!r} {fault}. Make that from the same base model, in the same dtype."
            )


def _check_forms(
    path: Path, leaves: Manifest, wanted: dict[str, Piece], carry: str, casts: bool = False
) -> None:
    def misfit(fault: str) -> CheckpointError:
        return CheckpointError(
            f"{path} does not fit `like`: {fault}. Make that with the model and the step that "
            "wrote the checkpoint, or for the weights alone, with eval_step(grads).init(model). To "
            "go on with another model or step, give the loaded state to transfer()."
        )

    for name, piece in wanted.items():
        if name not in leaves:
            raise misfit(f"it has no leaf {name!r}")
        form = {key: leaves[name][key] for key in piece.form}
        if form != piece.form and not (casts and form["shape"] == piece.form["shape"]):
            found, expected = ("{dtype} of shape {shape}".format(**x) for x in (form, piece.form))
            raise misfit(f"its leaf {name!r} is {found}, not {expected}")
    for name in leaves:
        if name not in wanted and not (name.startswith("carry@") and name.split("/")[0] != carry):
            raise misfit(f"`like` has no place for its leaf {name!r}")


def _fill(path: Path, manifest: Manifest, wanted: dict[str, Piece], live: bool = False) -> None:
    """`live` pieces are the user's own, and are written only when all files have passed."""
    by_file: dict[str, list[tuple[str, Any, Any]]] = {name: [] for name in manifest["files"]}
    for name, target in wanted.items():
        missing = target.tensor.numel()
        for piece in manifest["leaves"][name]["pieces"]:
            source, into, size = _overlap(piece["start"], piece["shape"], target)
            if size:
                by_file[piece["file"]].append((name, source, target.tensor[into]))
                missing -= size
        if missing:
            raise Damaged(f"{path} lacks a part of the leaf {name!r}.")

    with ThreadPoolExecutor(4) as pool:
        checks = {
            name: pool.submit(_verify, path, name, manifest["files"][name], bool(copies))
            for name, copies in by_file.items()
        }
        for check in checks.values() if live else ():
            check.result()
        for name, copies in by_file.items():
            checks[name].result()
            with explained("read", path / name), safe_open(path / name, "pt") as file:
                for leaf, source, target in copies:
                    if not _copy(file.get_tensor(leaf), manifest["leaves"][leaf], source, target):
                        raise damaged(path / name, f"{leaf!r} is not as the manifest says")


def _overlap(start: list[int], shape: list[int], target: Piece) -> tuple[Any, Any, int]:
    """Where a stored box meets the target: as an index into each, and its count of elements."""
    source, into, sizes = [], [], []
    axes = zip(start, shape, target.start, target.tensor.shape, strict=True)
    for first, size, own, length in axes:
        low, high = max(first, own), min(first + size, own + length)
        source.append(slice(low - first, high - first))
        into.append(slice(low - own, high - own))
        sizes.append(max(high - low, 0))
    return tuple(source), tuple(into), math.prod(sizes)


def _copy(stored: Tensor, leaf: Manifest, box: tuple[slice, ...], target: Tensor) -> bool:
    """Whether it has the leaf's dtype, and the box fits the target with no broadcast."""
    if leaf["dtype"].startswith("complex") and stored.shape[-1:] == (2,):
        stored = torch.view_as_complex(stored) if stored.is_floating_point() else stored
    fits = (str(stored.dtype), stored.ndim) == (f"torch.{leaf['dtype']}", target.ndim)
    if fits := fits and stored[box].shape == target.shape:
        target.copy_(stored[box])
    return fits


def _verify(path: Path, name: str, expected: Manifest, needed: bool) -> None:
    file = path / name
    with explained("read", file):
        if not TENSOR_FILE.fullmatch(name) or not file.is_file():
            raise Damaged(f"{file} is missing.")
        if (size := file.stat().st_size) != expected["bytes"]:
            raise damaged(file, f"it has {size} bytes, not {expected['bytes']}")
        if needed and sha256(file) != expected["sha256"]:
            raise Damaged(f"{file} has been altered: its checksum does not match.")


# Migration: reading a checkpoint of a state that has since gained leaves, or moved them.

_HALVES = {"bfloat16": torch.bfloat16, "float16": torch.float16}


def _migrated(
    state: TrainState, saved: Manifest, wanted: dict[str, Piece]
) -> tuple[dict[str, Piece], list[tuple[Tensor, Tensor]]]:
    """For the pieces of a `blank` state, and the `leaves` of a manifest.

    Returns the pieces to read, by the names and in the dtypes that they were saved with; and each
    leaf to fill afterwards, with its source. A new leaf starts as another's copy.
    """
    copies: dict[str, tuple[Tensor, Tensor]] = {}
    opt_state, lacking = unpack(state._opt_state), []
    as_saved = {name: name for name in saved}
    if not _saved_names(opt_state, saved):
        as_saved = _with_group_names(saved, state._skeleton.group_names)
        saved = {name: saved[old] for name, old in as_saved.items()}
    if not (renamed := _saved_names(opt_state, saved)):
        # The optimizer's state may fit but for masters that were not saved.
        params, known = by_name(state._params), set(map(_unnumbered, saved))
        for prefix, node in _with_masters(opt_state, "opt_state"):
            masters = [(list(map(str, path)), x) for path, x in pytree.walk(node["master"])]
            if _unnumbered("/".join([prefix, "master", *masters[0][0]])) not in known:
                lacking.append(prefix)
                for keys, master in masters:
                    copies["/".join([prefix, "master", *keys])] = master, params[".".join(keys)]
        renamed = _saved_names(opt_state, saved, unwrapped=lacking)
    for slot, tree in state._extras.items():
        for name, pair in _slot_sources(state, slot, tree).items():
            if f"extras/{slot}/{name}" not in saved:
                copies[f"extras/{slot}/{name}"] = pair

    found, inside = {}, tuple(f"{prefix}/inner/" for prefix in lacking)
    for name, piece in wanted.items():
        if name in copies:
            continue
        old_name = renamed.get(name, name)
        # A user's optimizer may have kept its state in the dtype of the weights.
        half = _HALVES.get(saved.get(old_name, {}).get("dtype"))
        if half and name.startswith(inside) and piece.tensor.dtype == torch.float32:
            copies[name] = piece.tensor, piece.tensor.to(half)
            piece = piece._replace(tensor=copies[name][1])
        found[as_saved.get(old_name, old_name)] = piece
    return found, list(copies.values())


def _with_group_names(saved: Iterable[str], names: dict[str, str]) -> dict[str, str]:
    """Each saved leaf, by its name with the `names` of groups where it has their patterns."""

    def renamed(leaf: str) -> str:
        for patterns, name in names.items() if leaf.startswith("opt_state/") else ():
            leaf = leaf.replace(f"/{patterns}/", f"/{name}/", 1)
        return leaf

    return {renamed(leaf): leaf for leaf in saved}


def _unnumbered(name: str) -> tuple[str, ...]:
    """Without the positions in chains, which shift when a clip comes or goes."""
    return tuple(key for key in name.split("/") if not key.isdecimal())


def _with_masters(tree: Tree, name: str) -> list[tuple[str, Tree]]:
    if isinstance(tree, dict) and tree.keys() == {"master", "inner"}:
        return [(name, tree)]
    children = pytree.children(tree) or ()
    return [x for key, child in children for x in _with_masters(child, f"{name}/{key}")]


def _slot_sources(state: TrainState, slot: str, tree: Tree) -> dict[str, tuple[Tensor, Tensor]]:
    kind = slot.rpartition("/")[0] + "/"  # after the names of the parts that it is in
    if f"/{kind}".endswith(f"/{MASTER}") and isinstance(tree, dict):
        return {name: (x, state.buffers[name]) for name, x in tree.items() if name in state.buffers}
    if f"/{kind}".endswith(f"/{SPIKES}") and isinstance(tree, dict) and "skipped" in tree:
        counters = state._extras.get(kind.removesuffix(SPIKES) + COUNTERS, state.counters)
        return {"skipped": (tree["skipped"], counters.skipped)}
    return {}


# Leaf names as nested dicts. A position that is known to be one in a chain is an int.
Trie = dict[Any, Any]
_NAME = None  # the key under which a leaf has its whole name


class _Differ(Exception):
    pass


def _saved_names(
    opt_state: Tree, saved: Iterable[str], unwrapped: Collection[str] = ()
) -> dict[str, str]:
    """The saved name for each leaf of `opt_state`; empty unless all of both can be paired.

    A transform without state shifts the positions in a `chain`: with a clip in front,
    `opt_state/exp_avg/w` becomes `opt_state/1/exp_avg/w`. So the links that have state are paired
    in order, whatever their positions and nesting. All other keys must be equal.

    `unwrapped` names the `master_weights` of which only the optimizer inside was saved.
    """
    wanted = _trie(_paths(opt_state, [], "opt_state", unwrapped))
    found = _trie((n.split("/")[1:], n) for n in saved if n.split("/")[0] == "opt_state")
    try:
        return dict(_pairs(wanted, found))
    except _Differ:
        return {}


def _paths(
    tree: Tree, keys: list[Any], name: str, unwrapped: Collection[str]
) -> Iterator[tuple[list[Any], str]]:
    if name in unwrapped:
        tree, name = tree["inner"], f"{name}/inner"
    if isinstance(tree, Tensor):
        yield keys, name
    is_chain = type(tree) is tuple and all(link is not None for link in tree)
    for key, child in pytree.children(tree) or ():
        own = [key] if is_chain else str(key).split("/")
        yield from _paths(child, keys + own, f"{name}/{key!s}", unwrapped)


def _trie(paths: Iterable[tuple[list[Any], str]]) -> Trie:
    root: Trie = {}
    for keys, name in paths:
        node = root
        for key in keys:
            node = node.setdefault(key, {})
        node[_NAME] = name
    return root


def _links(node: Trie) -> list[Trie]:
    """The links of a chain, and of those nested in it. Anything else is one link."""
    if all(isinstance(key, int) for key in node):
        return [link for child in node.values() for link in _links(child)]
    return [node]


def _pairs(wanted: Trie, found: Trie) -> Iterator[tuple[str, str]]:
    left = [found]
    for link in _links(wanted):
        # In a saved name, a number is a position unless the link has it as a key.
        while left and left[-1].keys() != link.keys():
            node = left.pop()
            if not all(key and key.isdecimal() for key in node):
                raise _Differ
            left += [node[key] for key in sorted(node, key=int, reverse=True)]
        if not left:
            raise _Differ
        node = left.pop()
        for key, child in link.items():
            yield from [(child, node[key])] if key is _NAME else _pairs(child, node[key])
    if any(left):
        raise _Differ
