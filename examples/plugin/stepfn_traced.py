"""A backend as a plug-in. It traces each stage, and runs the graph with torch's own kernels.

Install this folder, and `sf.compile(step, "traced")` finds it through pyproject.toml's entry point.
It raises Dynamo's errors for a loss that is not one graph, and after eight recompilations.
"""

from collections.abc import Callable
from typing import Any

import torch

import stepfn as sf


class Traced(sf.Backend):
    def obstacle(self) -> str | None:
        return None if self.device.type in ("cpu", "cuda") else "it knows only the CPU and CUDA"

    def compile_stage(self, stage: Callable[..., Any]) -> Callable[..., Any]:
        # One graph or an error: across a graph break, a compiled gradient can be wrong in silence.
        return torch.compile(stage, backend="aot_eager", fullgraph=True)
