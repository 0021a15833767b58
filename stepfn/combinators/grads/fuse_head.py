"""`fuse_head`: a loss that never holds all of its logits."""

import functools
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager

import attrs
from torch import nn

from stepfn.core import Batch, GradFn, Grads, Rules, TrainState, Traits
from stepfn.errors import ArgumentError, warn
from stepfn.execution.executor import Executor, executor_of
from stepfn.logits.head import deferring, forward_slot
from stepfn.logits.lazy import Watch
from stepfn.model.module import ModuleSkeleton
from stepfn.model.skeleton import Skeleton

Head = str | nn.Module


def fuse_head(grads: GradFn, head: Head | Sequence[Head]) -> GradFn:
    """Compute a linear head together with its loss, a few tokens at a time.

    Neither the model nor its loss has to change, and the result is the same. The logits may go
    into `F.cross_entropy`, `log_softmax` and `gather`, `logsumexp`, `argmax` and the like, or into
    any function through `per_token`. They are then never all held at once. Any other use gets the
    full logits, and one warning names its line.

    - The head may be tied or frozen, and may have a bias, an Accelerate hook or a peft LoRA
      adapter. If the first batch does not call it, you get a warning.
    - If a compiled loss has a graph break, the head runs between the graphs, and is still fused.
    - On a GPU, the operations on large logits are compiled even in an uncompiled step, which takes
      some seconds, once. If Triton fails, they run one by one, with a warning.

    Args:
        grads: The gradient function.
        head: The name of an `nn.Linear` in the model, such as `"lm_head"`, or of a module around
            one, such as an adapter. For a model that the loss closes over, such as a teacher, the
            module itself. For several heads, a list of those.

    Raises:
        ArgumentError: From `init`, if there is no plain `nn.Linear` at that place.

    Examples:
        >>> model = nn.Sequential(nn.Embedding(50, 8), nn.Linear(8, 50))
        >>> def loss_fn(model, ids):
        ...     return F.cross_entropy(model(ids), ids)
        >>> grads, ids = sf.fuse_head(sf.grad(loss_fn), "1"), torch.arange(6)
        >>> torch.allclose(grads(grads.init(model), ids).total, 6 * loss_fn(model, ids))
        True
    """
    heads = tuple(head) if isinstance(head, list | tuple) else (head,)
    if not heads or not all(isinstance(x, Head) for x in heads):
        raise ArgumentError(
            f"head must be a submodule's name, such as 'lm_head', a module, or a list of those, "
            f"not {head!r}."
        )
    return FuseHead(grads, heads if len(heads) > 1 else heads[0])


@attrs.frozen
class FuseHead(GradFn):
    inner: GradFn
    head: Head | tuple[Head, ...]
    # For each head that a call has used, whether a warning has been given.
    warned: dict[str, bool] = attrs.field(init=False, factory=dict, eq=False)

    _rules = Rules("fuse_head")
    _traits = Traits(decides=True)

    def __call__(self, state: TrainState, batch: Batch) -> Grads:
        executor = executor_of(state)
        defer = functools.partial(self._deferring, executor, state._skeleton, batch is not None)
        fused = functools.partial(executor.fusing, defer, functools.partial(self._refuse, executor))
        with fused():
            grads = self.inner(state, batch)
        # The trial of a bare loss comes later, and must not hold all logits either.
        return grads if grads._guess is None else grads._evolve(guess=grads._guess.within(fused))

    def init_slots(self, state: TrainState) -> TrainState:
        for head in self._heads().values():
            _layers(head, state._skeleton)
        return state

    def _heads(self) -> dict[str, Head]:
        """By how a message names them."""
        heads = self.head if isinstance(self.head, tuple) else (self.head,)
        return {
            repr(x) if isinstance(x, str) else f"the {type(x).__name__} given as head {n}": x
            for n, x in enumerate(heads, 1)
        }

    @contextmanager
    def _deferring(
        self,
        executor: Executor,
        skeleton: Skeleton,
        has_data: bool,
        on_call: Callable[..., None] | None = None,
    ) -> Iterator[None]:
        watches = []
        with ExitStack() as stack:
            for name, head in self._heads().items():
                layers = _layers(head, skeleton)
                width = max(x.in_features for x in layers)
                watches.append(Watch(name, width, name not in self.warned, on_call))
                stack.enter_context(deferring(layers, watches[-1]))
            yield
        # Only now, since a warning that is made an error would look like a compiler's.
        for watch in watches if has_data else ():
            self.warned.setdefault(watch.name, False)
            if watch.fault is not None:
                self._tell(executor, watch.name, _IN_FULL.format(watch.name, watch.fault))
            elif watch.is_first and not watch.was_called:
                self._tell(executor, watch.name, _NOT_CALLED.format(watch.name))

    def _refuse(self, executor: Executor, reason: str) -> None:
        for name in self._heads():
            self._tell(executor, name, f"The logits of {name} are computed in full, as {reason}.")

    def _tell(self, executor: Executor, name: str, message: str) -> None:
        executor.report(message)
        if not self.warned.get(name):
            self.warned[name] = True
            warn(message)


_IN_FULL = "The logits of {} are computed in full, as {}, or leave this head out of fuse_head()."
_NOT_CALLED = (
    "Nothing is fused, as the loss did not call {}, or only inside a torch.compile of its own. "
    "Give fuse_head() the layer that makes the logits: by its name if it is in the step's model, "
    "and as the module if it is in another. If the model only takes that layer's weight, it cannot "
    "be fused."
)


def _layers(head: Head, skeleton: Skeleton) -> list[nn.Linear]:
    """The widest linear layers in a head. An adapter has a second, whose output it adds."""
    if isinstance(head, nn.Module):
        root = module = head
    elif not isinstance(skeleton, ModuleSkeleton):
        raise ArgumentError("fuse_head() needs a model that is an nn.Module.")
    else:
        try:
            module = (root := skeleton.root).get_submodule(head)
        except AttributeError:
            module = nn.Module()
    linear = [x for x in module.modules() if isinstance(x, nn.Linear)]
    if not linear:
        names = [name for name, x in root.named_modules() if isinstance(x, nn.Linear)]
        raise ArgumentError(
            f"fuse_head() finds no nn.Linear at {head!r}. The model's last linear layers are "
            f"{names[-3:]}."
        )
    widest = max(x.out_features for x in linear)
    layers = [x for x in linear if x.out_features == widest]
    for layer in layers:
        if forward_slot(layer) is None:
            raise ArgumentError(
                f"The {type(layer).__qualname__} at {head!r} has a forward() of its own, so it "
                "cannot be fused. Make the head a module that calls a plain nn.Linear."
            )
    return layers
