"""Making an optimizer's state, and checking and flattening one that a user has had in hand."""

import torch

from stepfn.compat import torch_private
from stepfn.core import TrainState
from stepfn.errors import StateError
from stepfn.model.skeleton import Skeleton
from stepfn.optim._transform import Transform
from stepfn.tensors import ops, pytree
from stepfn.tensors.flat import FlatTree, Layout, unpack
from stepfn.tensors.forms import MISFIT, pack_like
from stepfn.tensors.pytree import Tree


class OptStates:
    def __init__(self, optimizer: Transform) -> None:
        self.optimizer = optimizer
        self._forms: dict[Layout, Tree] = {}  # on the meta device

    def first(self, skeleton: Skeleton, params: FlatTree) -> Tree:
        """`params` are those that this rank updates."""
        if not torch.compiler.is_compiling():
            self.optimizer.check_names(skeleton.trained_names())
        opt_state = self.optimizer.init_state(params)
        if not torch_private.tracing():
            self._forms[params.layout] = ops.map(
                lambda x: torch.empty(x.shape, dtype=x.dtype, device="meta"), opt_state
            )
        return opt_state

    def flattened(self, state: TrainState, params: FlatTree) -> Tree:
        """`state.opt_state` as flat as `first` makes it, if it is this optimizer's."""
        form = None if torch.compiler.is_compiling() else self._forms.get(params.layout)
        if form is None:
            form = self.first(state._skeleton, params)
        flat = pack_like(form, state._opt_state)
        if flat is MISFIT:
            fault = pytree.mismatch("state.opt_state", unpack(state._opt_state), unpack(form))
            raise StateError(
                f"{fault or 'state.opt_state has another form'}: the state is not from a step with "
                f"{self.optimizer}. Make one with this step's init(); to keep the weights, "
                "step.init(to_module(state))."
            )
        return flat
