"""The slots in `state.extras` that stepfn itself uses."""

INITIAL_CARRY = "initial_carry"  # what a carry is reset to
LR_SCALE = "lr_scale"  # the multiplier of every learning rate
EMA = "ema"  # the averaged parameters
MASKS = "masks"  # false where a weight is pruned
PENDING = "pending"  # the gradients of earlier calls, which wait for their update
SPIKES = "spikes/"  # before a metric's name, its running statistics
