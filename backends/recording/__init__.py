"""Running a whole step as one call, for both the CPU's compiled graph and a CUDA graph.

A state becomes a short list of tensors (`state_form`), and the step a function of such lists
(`flat_step`). A device runs its own program for that function, and `replay` reads the outputs.
"""

from .flat_step import FlatStep, Plan, Result, next_packed, result_of, returned, try_recording
from .signature import PackedState, StateForm, describe_batch, fill_batch, pack

__all__ = [
    "FlatStep",
    "PackedState",
    "Plan",
    "Result",
    "StateForm",
    "describe_batch",
    "fill_batch",
    "next_packed",
    "pack",
    "result_of",
    "returned",
    "try_recording",
]
