"""`fuse_head`: a cross-entropy that never holds all of its logits."""

import functools

import attrs
from torch import nn

from stepfn.core import Batch, GradFn, Grads, Rules, TrainState, Traits
from stepfn.errors import ArgumentError
from stepfn.execution.executor import executor_of
from stepfn.model.module import ModuleSkeleton
from stepfn.model.skeleton import Skeleton


def fuse_head(grads: GradFn, head: str) -> GradFn:
    """Compute a linear head and its cross-entropy together, a chunk of rows at a time.

    The result is that of `F.cross_entropy(head(hidden), labels)`, and neither the model nor its
    loss has to change. All the logits are never held at once, and on the CPU those of ignored
    labels are not computed. They may be sliced, reshaped, cast, scaled or capped on their way. Any
    other use gets the real logits, and `compile_report` names it.

    Args:
        grads: The gradient function.
        head: The name of an `nn.Linear` in the model, such as `"lm_head"`.

    Raises:
        ArgumentError: From `init`, if the model has no plain `nn.Linear` of that name.

    Examples:
        >>> model = nn.Sequential(nn.Embedding(50, 8), nn.Linear(8, 50))
        >>> def loss_fn(model, ids):
        ...     return F.cross_entropy(model(ids), ids)
        >>> grads, ids = sf.fuse_head(sf.grad(loss_fn), "1"), torch.arange(6)
        >>> torch.allclose(grads(grads.init(model), ids).total, 6 * loss_fn(model, ids))
        True
    """
    if not isinstance(head, str):
        raise ArgumentError(f"head must be a submodule's name, such as 'lm_head', not {head!r}.")
    return FuseHead(grads, head)


@attrs.frozen
class FuseHead(GradFn):
    inner: GradFn
    head: str

    _rules = Rules("fuse_head")
    _traits = Traits(decides=True)

    def __call__(self, state: TrainState, batch: Batch) -> Grads:
        executor = executor_of(state)

        def report(reason: str) -> None:
            executor.report(f"The logits of {self.head!r} are made whole, as {reason}.")

        fused = functools.partial(executor.fusing, lambda: self._layer(state._skeleton), report)
        with fused():
            grads = self.inner(state, batch)
        # The trial of a bare loss comes later, and must not hold all logits either.
        return grads if grads._guess is None else grads._evolve(guess=grads._guess.within(fused))

    def init_slots(self, state: TrainState) -> TrainState:
        if "forward" in vars(self._layer(state._skeleton)):
            raise ArgumentError(f"{self.head!r} has a forward() of its own, so it cannot be fused.")
        return state

    def _layer(self, skeleton: Skeleton) -> nn.Linear:
        if not isinstance(skeleton, ModuleSkeleton):
            raise ArgumentError("fuse_head() needs a model that is an nn.Module.")
        try:
            layer = skeleton.root.get_submodule(self.head)
        except AttributeError:
            layer = None
        if isinstance(layer, nn.Linear) and type(layer).forward is nn.Linear.forward:
            return layer
        found = "no such submodule" if layer is None else f"a {type(layer).__qualname__} there"
        linear = [name for name, x in skeleton.root.named_modules() if type(x) is nn.Linear]
        raise ArgumentError(
            f"fuse_head() needs a plain nn.Linear at {self.head!r}, but the model has {found}. "
            f"Its last linear layers are {linear[-3:]}."
        )
