"""An `nn.Module` without its tensors, and taking a model apart."""

import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from types import SimpleNamespace
from typing import Any, NamedTuple
from weakref import WeakValueDictionary

import torch
from torch import Tensor, nn

from stepfn.compat import torch_private
from stepfn.errors import ArgumentError, ModelError
from stepfn.model import frozen
from stepfn.model.attributes import Change, OnDemand, Tables
from stepfn.model.lost_state import LostState
from stepfn.model.skeleton import Buffers, Fetch, Forwards, Skeleton, digest
from stepfn.model.structure import copy_module, fingerprint, placeholder, try_eval
from stepfn.model.validate import check_module, check_pytree
from stepfn.tensors import pytree
from stepfn.tensors.flat import FlatTree, layout_of
from stepfn.tensors.sharding import shard_spec_in
from stepfn.tensors.subclasses import is_subclass

_LARGE_BYTES = 2**18

_CASTING = nn.Linear, nn.Conv1d, nn.Conv2d, nn.Conv3d


class Site(NamedTuple):
    """An entry of some module's parameters or buffers, and the tensor that belongs in it."""

    table: dict[str, Any]
    key: str
    name: str


class Holder(NamedTuple):
    """An ordinary attribute with parameters or buffers in it, such as a list of them."""

    module: nn.Module
    key: str
    names: tuple[str | None, ...]  # of its leaves

    def filled(self, tensor: Callable[[str], Tensor]) -> Any:
        names = iter(self.names)

        def swap(leaf: Any) -> Any:
            return leaf if (name := next(names)) is None else tensor(name)

        return pytree.map_leaves(swap, getattr(self.module, self.key))


class ModuleSkeleton(Skeleton):
    """A private copy of a module, with meta tensors in place of its parameters and buffers."""

    def __init__(self, model: nn.Module) -> None:
        params, buffers = _named_tensors(model)
        super().__init__(layout_of(params, shard_spec_in(params)))
        self.name = type(model).__name__
        self.frozen = frozenset(n for n, p in model.named_parameters() if not p.requires_grad)
        self.originals.update(params)
        self._hooks = {name: torch_private.gradient_hooks(param) for name, param in params.items()}

        tensors = {**params, **buffers}
        self._holes = {name: placeholder(tensor) for name, tensor in tensors.items()}
        # In an object that is not ours, since a backend drops the guards on our own containers.
        self._users = {
            name: SimpleNamespace(attributes=tuple(vars(self._holes[name]).items()), hooks=hooks)
            for name, hooks in self._hooks.items()
        }
        self.buffers_like = {name: self._holes[name] for name in buffers}
        self.root = copy_module(model, [(tensors[n], hole) for n, hole in self._holes.items()])
        self.ties = tuple((x, y) for x, y in self.trained_names().items() if y and y != x)
        self.structure = fingerprint(self.root)
        self.digest = digest((self.layout.like, self.buffers_like))

        self._survey()
        self._patches = [patch for name in self._modules for patch in self._patch(name)]
        self._tables = Tables(self.root)
        self._buffer_keys = {(id(site.table), site.key) for site in self._buffer_sites}
        self._evaluation = try_eval(self.root, self._tables)
        self.lost = LostState(self._modules, self._tables)
        self.traceable = not (any(self._hooks.values()) or self.layout.shard_spec)

    def _survey(self) -> None:
        """Find the places of the `_holes` in `root`."""
        self._names = {id(hole): name for name, hole in self._holes.items()}
        self._marked = any(x.attributes or x.hooks for x in self._users.values())
        self.large_buffers = frozenset(n for n, x in self.buffers_like.items() if _is_large(n, x))
        self._modules = dict(self.root.named_modules())
        self._param_sites = self._sites(torch_private.own_parameters)
        self._buffer_sites = self._sites(torch_private.own_buffers)
        sites = enumerate(self._param_sites + self._buffer_sites)
        self._one_a_table = tuple({id(site.table): index for index, site in sites}.values())
        attributes = [
            Holder(module, key, tuple(self._names.get(id(x)) for x in pytree.leaves(value)))
            for module in self._modules.values()
            for key, value in vars(module).items()
            if key not in torch_private.MODULE_ATTRIBUTES and self._may_hold_tensors(value)
        ]
        self._holders = [holder for holder in attributes if any(holder.names)]

    def _may_hold_tensors(self, attribute: object) -> bool:
        return True

    def __reduce__(self) -> tuple[Any, ...]:
        return ModuleSkeleton, (self.hollow(),)

    def hollow(self) -> nn.Module:
        """A copy of the module on the meta device."""
        return self._fill({name: hole.detach().clone() for name, hole in self._holes.items()})

    def trained_names(self) -> dict[str, str | None]:
        names, first = super().trained_names(), dict[int, str]()
        for name, param in self.root.named_parameters(remove_duplicate=False):
            names[name] = names.get(first.setdefault(id(param), name))
        return names

    def tensors_in(self, submodule: str) -> dict[str, tuple[str, Tensor]]:
        """By their names in a submodule, its tensors' names in the state, and their forms."""
        try:
            module = self.root.get_submodule(submodule)
        except AttributeError:
            known = [name for name, _ in self.root.named_children()]
            raise ArgumentError(
                f"The model has no submodule {submodule!r}; it has {known}."
            ) from None
        holes = [
            *module.named_parameters(remove_duplicate=False),
            *module.named_buffers(remove_duplicate=False),
        ]
        return {key: (self._names[id(hole)], hole) for key, hole in holes}

    def _sites(self, table_of: Callable[[nn.Module], dict[str, Any]]) -> list[Site]:
        return [
            Site(table, key, self._names[id(hole)])
            for table in map(table_of, self._modules.values())
            for key, hole in table.items()
            if id(hole) in self._names
        ]

    def _patch(self, name: str) -> Iterator[tuple[str, str, Any]]:
        """Switch off what flat buffers cannot serve, and say what `rebuild` must switch on."""
        module = self._modules[name]
        if isinstance(module, nn.Embedding | nn.EmbeddingBag) and module.sparse:
            module.sparse = False  # the same gradient, dense
            yield name, "sparse", True
        if isinstance(module, nn.RNNBase):
            vars(module)["flatten_parameters"] = _do_nothing  # it would move the state's memory
            # So cuDNN copies the weights for each call, and would say so each time.
            warnings.filterwarnings("ignore", "RNN module weights are not part of single")
            yield name, "flatten_parameters", None

    def replace_forward(self, name: str, forward: Callable[..., Any]) -> None:
        """For all later passes, but not in the modules that `rebuild` makes."""
        vars(self._modules[name])["forward"] = forward
        self._patches.append((name, "forward", None))

    def trainable(self, leaves: Sequence[Tensor]) -> list[Tensor]:
        return self.hooked([x.view_as(x) if x.requires_grad else nn.Parameter(x) for x in leaves])

    def hooked(self, aliases: list[Tensor], first: bool = True) -> list[Tensor]:
        if self._marked:
            for index, alias in enumerate(aliases):
                self.hook(index, alias, first)
        return aliases

    def after_hooks(self, gradients: list[Tensor]) -> list[Tensor]:
        def passed(name: str, gradient: Tensor) -> Tensor:
            for hook in self._users[name].hooks:
                gradient = gradient if (new := hook(gradient.clone())) is None else new
            return gradient

        return gradients if self.traceable else list(map(passed, self.layout.names, gradients))

    def hook(self, index: int, alias: Tensor, first: bool = True) -> None:
        name = self.layout.names[index]
        for key, value in self._users[name].attributes:
            setattr(alias, key, value)
        for hook in self._hooks[name] if first else ():
            alias.register_hook(hook)

    @contextmanager
    def bound(self, params: Sequence[Tensor], buffers: Buffers, training: bool) -> Iterator[Any]:
        tensors = {
            **dict(zip(self.layout.names, self.layout.dressed(params), strict=True)),
            **buffers,
        }
        if not training and self._evaluation.touches_tensors:
            tensors = {name: x if is_subclass(x) else x.clone() for name, x in tensors.items()}
        undone = self._undone_in_a_trace if torch_private.is_compiling() else self._undone
        sites = self._param_sites + self._buffer_sites
        with self._holding(sites, lambda name: tensors[name]), undone(training):
            yield self.root

    @contextmanager
    def lent(
        self, fetch: Fetch, buffers: Buffers, training: bool, forwards: Forwards
    ) -> Iterator[Any]:
        places = {name: index for index, name in enumerate(self.layout.names)}
        if not training and self._evaluation.touches_tensors:
            raise ModelError(
                "The model's train() or eval() computes with its tensors, but under shard(grads, "
                "'params') it sees only temporary copies. Use shard(grads, 'optimizer')."
            )

        def tensor(name: str) -> Tensor:
            return fetch(places[name]) if name in places else buffers[name]

        with self._tables.restored(), self._holding(self._buffer_sites, tensor):
            tables = {}
            for prefix, module in self._modules.items():
                if holes := torch_private.own_parameters(module):
                    tables[prefix] = OnDemand(holes, self._swap(tensor))
                    torch_private.set_own_parameters(module, tables[prefix])
            for name, function in forwards.items():
                vars(self._modules[name])["forward"] = function
            with self._undone(training):
                yield self.root
            for prefix, table in tables.items():
                for key, value in dict.items(table):
                    if isinstance(value, nn.Parameter) and id(value) not in self._names:
                        raise _new_parameter(f"{prefix}.{key}".lstrip("."))

    def cast_weights(self) -> dict[str, int]:
        if any(self._hooks.values()):  # which would see gradients in half precision
            return {}
        found, tied = {}, {first for _, first in self.ties}
        for index, like in enumerate(pytree.leaves(self.layout.like)):
            layer, _, key = (name := self.layout.names[index]).rpartition(".")
            is_own = key == "weight" and like.dtype == torch.float32 and name not in tied
            if is_own and type(self._modules.get(layer)) in _CASTING:
                found[layer] = index
        return found

    def _swap(self, tensor: Callable[[str], Tensor]) -> Callable[[Any], Any]:
        return lambda x: tensor(self._names[id(x)]) if id(x) in self._names else x

    @contextmanager
    def _holding(self, sites: list[Site], tensor: Callable[[str], Tensor]) -> Iterator[None]:
        before = [site.table[site.key] for site in sites]
        held = [getattr(module, key) for module, key, _ in self._holders]
        try:
            for table, key, name in sites:
                table[key] = tensor(name)
            for holder in self._holders:
                object.__setattr__(holder.module, holder.key, holder.filled(tensor))
            yield
        finally:
            for site, saved in zip(sites, before, strict=True):
                site.table[site.key] = saved
            for (module, key, _), value in zip(self._holders, held, strict=True):
                object.__setattr__(module, key, value)

    @contextmanager
    def _undone(self, training: bool) -> Iterator[None]:
        """Around a pass. All that it does to the module's Python state ends with it."""
        assert self.lost is not None
        with self._tables.restored() if self.lost.on_trial or not training else nullcontext():
            for change in self.lost.on_trial:
                change.make()
            if not training:
                self.root.eval()
            with self._tables.restored() as changes:
                yield
        if changes:
            changes = [x for x in changes if (id(x.holder), x.key) not in self._buffer_keys]
            self._refuse_new_parameters(changes)
        self.lost.note(changes)

    def _refuse_new_parameters(self, changes: list[Change]) -> None:
        """Those of a layer that is built on first use too. To tie two anew makes none."""
        for change in changes:
            if isinstance(change.new, nn.Module):
                made = list(change.new.parameters())
            elif isinstance(change.new, nn.Parameter):
                made = [change.new]
            else:
                continue
            held = [site.table[site.key] for site in self._param_sites]
            if any(id(x) not in self._names and all(x is not y for y in held) for x in made):
                raise _new_parameter(change.name)

    @contextmanager
    def _undone_in_a_trace(self, training: bool) -> Iterator[None]:
        """A backend refuses to trace a change to anything but the tables of tensors."""
        if not training and self._evaluation.switches is None:
            torch_private.graph_break()
        switches = [] if training else self._evaluation.switches or []
        sites = self._param_sites + self._buffer_sites
        before = [(index, dict(sites[index].table)) for index in self._one_a_table]
        try:
            for module, key, _, value in switches:
                setattr(module, key, value)
            yield
            for index, saved in before:
                is_param, site = index < len(self._param_sites), sites[index]
                fixed = [key for key, x in saved.items() if is_param or x is None]
                kept = [site.table.get(key) is saved[key] for key in fixed]
                if len(site.table) != len(saved) or False in kept:
                    torch_private.graph_break()  # so that `_undone` sees it
        finally:
            for module, key, value, _ in switches:
                setattr(module, key, value)

    def buffers_after(self, buffers: Buffers) -> Buffers:
        moved = dict(buffers)
        for table, key, name in self._buffer_sites:
            if table.get(key) is not buffers[name]:
                if fault := pytree.mismatch(f"buffer {name!r}", table.get(key), buffers[name]):
                    raise ModelError(
                        f"After the forward pass {fault}. A state keeps its shapes and dtypes: "
                        "register the buffer in its final form before step.init()."
                    )
                moved[name] = table[key]
        return moved

    def rebuild(self, params: Sequence[Tensor], buffers: Buffers) -> nn.Module:
        copies = [param.detach().clone() for param in self.layout.dressed(params)]
        model = self._fill({**dict(zip(self.layout.names, copies, strict=True)), **buffers})
        for module in model.modules():
            torch_private.refresh_derived(module)
        return model

    def _fill(self, tensors: Buffers) -> nn.Module:
        pairs = []
        for name, hole in self._holes.items():
            tensor = tensors[name]
            if isinstance(hole, nn.Parameter) and not is_subclass(tensor):
                tensor = nn.Parameter(tensor, hole.requires_grad)
                vars(tensor).update(vars(hole))
                for hook in self._hooks.get(name, ()):
                    tensor.register_hook(hook)
            pairs.append((hole, tensor))
        model = copy_module(self.root, pairs)
        for name, key, value in self._patches:
            table = vars(model.get_submodule(name))
            if value is None:
                del table[key]
            else:
                table[key] = value
        return model


def _new_parameter(name: str) -> ModelError:
    return ModelError(
        f"The forward pass puts a new parameter at {name!r}, which a step would lose. Make all "
        "parameters before step.init(). One that the forward pass updates must be a buffer."
    )


def _is_large(name: str, buffer: Tensor) -> bool:
    """Normalisation layers write their statistics in a way that a compiler does not see."""
    return buffer.nbytes >= _LARGE_BYTES and not is_statistic(name)


def is_statistic(buffer_name: str) -> bool:
    return buffer_name.endswith(("running_mean", "running_var"))


def _do_nothing() -> None:
    pass


def _named_tensors(model: nn.Module) -> tuple[Buffers, Buffers]:
    params = {name: param for name, param in model.named_parameters() if param.requires_grad}
    others = {name: param for name, param in model.named_parameters() if not param.requires_grad}
    return dict(params), {**others, **dict(model.named_buffers())}


def take_apart(model: Any, meta: bool, share_frozen: bool) -> tuple[Skeleton, FlatTree, Buffers]:
    """A model's skeleton, with copies of its parameters and of its buffers."""
    if isinstance(model, nn.Module):
        model = torch_private.uncompiled(model)
        check_module(model, meta)
        params, buffers = _named_tensors(model)
        skeleton: Skeleton = ModuleSkeleton(model)
    else:
        check_pytree(model)
        params, buffers = model, {}
        skeleton = Skeleton(layout_of(model))
        skeleton.originals.update(zip(skeleton.layout.names, pytree.leaves(model), strict=True))
    if is_real := not torch_private.transforming():
        params = pytree.map_tensors(Tensor.detach, params)
    copies = frozen.copied(buffers, skeleton.constants(buffers), share_frozen, "init")
    if isinstance(model, nn.Module) and is_real:
        skeleton.bases += [WeakValueDictionary(skeleton.constants(x)) for x in (copies, buffers)]
        names = torch_private.non_persistent_buffers(model)
        skeleton.non_persistent.update({name: copies[name] for name in copies if name in names})
    return skeleton, skeleton.layout.params(params), copies
