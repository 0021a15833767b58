"""Randomness as state: the global generators, seeded from `state.rng` for the length of a block."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext

from stepfn.compat import torch_private
from stepfn.core.state import TrainState, check_state
from stepfn.tensors import ops, prng
from stepfn.trial.compare import is_running

_EVALUATION = ("evaluation",)


def seeded(state: TrainState, tag: str | int) -> AbstractContextManager[None]:
    """Make the random numbers in a `with` block a function of the state and a tag.

    It is like `torch.random.fork_rng` with `manual_seed`, for `random` and NumPy too. The numbers
    differ by step, inside `accumulate` by microbatch, and inside `all_reduce` by rank. Outside
    `all_reduce` all ranks get the same, so that replicas stay equal.

    Args:
        state: The state that your combinator was given.
        tag: Any string or int. Each gives other numbers.

    Examples:
        >>> state = sf.grad(torch.mul).init(torch.zeros(()), seed=1)
        >>> def jitter():
        ...     with sf.seeded(state, "jitter"):
        ...         return torch.rand(())
        >>> jitter() == jitter()
        tensor(True)
    """
    check_state(state)
    prng.check_tag("seeded", tag)
    return borrow_generators(state, tag)


def borrow_generators(state: TrainState, tag: prng.Tag = None) -> AbstractContextManager[None]:
    """`seeded`, for our own layers. In a graph or a user's transform, `rng` cannot be read."""
    if (recording := ops.AMBIENT.recording) is not None:
        marking: AbstractContextManager[None] = recording.seeded(state, tag)
        return marking
    if torch_private.tracing() and (torch_private.is_compiling() or not state._scope.own_vmap):
        return nullcontext()
    if (live := state._scope.live) is not None and not (live.seeded or is_running()):
        return nullcontext()
    return _borrow(state, tag)


def stream_of(state: TrainState, tag: prng.Tag = None) -> prng.Stream:
    position = state._scope.position
    tags = position.tags + position.next_tags
    # Evaluation must not replay the numbers of the training steps that follow it.
    return prng.Stream(
        position.rank, position.microbatch, tag, tags if state.training else (*tags, _EVALUATION)
    )


def seed_of(state: TrainState, tag: prng.Tag) -> int:
    return prng.derive(state.rng.tolist(), stream_of(state, tag))


@contextmanager
def _borrow(state: TrainState, tag: prng.Tag) -> Iterator[None]:
    stream = stream_of(state, tag)
    seed = prng.derive(state.rng.tolist(), stream)
    # A backend that counts the draws of a call must not hear of a trial's.
    executor = None if is_running() else state._scope.executor
    seed_device = prng.device_generator if executor is None else executor.seed_device
    with prng.LOCK, prng.host_generators(seed), seed_device(state.device, seed, stream):
        yield
