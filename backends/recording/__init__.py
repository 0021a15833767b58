"""Running a whole step as one call, for both the CPU's compiled graph and a CUDA graph.

A state becomes a short list of tensors (`signature`). Dynamo's guards say which calls a recording
serves (`trace`), and `cache` finds it. A device supplies only the `Program` that runs.
"""
