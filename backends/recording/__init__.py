"""Running a whole step as one call, for both the CPU's compiled graph and a CUDA graph.

A state becomes a short list of tensors (`signature`), and the step a function of such lists
(`flat_step`). A device runs its own program for that function.
"""
