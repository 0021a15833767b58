"""The slots in `state.extras` that stepfn itself uses."""

INITIAL_CARRY = "initial_carry"  # what a carry is reset to
LR_SCALE = "lr_scale"  # the multiplier of every learning rate
EMA = "ema"  # the averaged parameters
OF_BUFFERS = ".buffers"  # after the name of an average, that of the buffers
MASKS = "masks"  # false where a weight is pruned
PENDING = "pending"  # the gradients of earlier calls, which wait for their update
SPIKES = "spikes/"  # before a metric's name, its running statistics
MASTER = "master/"  # before the name of a target of `track`, its half-precision tensors in fp32
CALLS = "every/calls"  # how often `every` has been called
# After the name of a part of a `sequence`:
COUNTERS = "counters"
SCALER = "scaler"

RESERVED_SLOTS = (INITIAL_CARRY, LR_SCALE, MASKS, PENDING, CALLS, COUNTERS, SCALER)


def moves_on_a_skip(name: str) -> bool:
    return name in (PENDING, CALLS) or name.endswith(
        tuple(f"/{slot}" for slot in (PENDING, CALLS, COUNTERS, SCALER))
    )
