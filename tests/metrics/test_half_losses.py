"""A loss in half precision is widened before it is weighted and merged."""

import pytest
import torch

import stepfn as sf
from stepfn import optim
from support import t, weight


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
@pytest.mark.parametrize("form", ["total", "mean"])
def test_merging_half_precision_losses_loses_nothing(dtype, form):
    """Each part fits the dtype. Their sum overflows fp16, and bf16 would round the 1 away."""

    def loss_fn(model, x):
        value = (model["w"] * x).sum().to(dtype)
        metrics = {"same": value}
        return (
            sf.Loss(value, 1, metrics) if form == "total" else sf.Loss.from_mean(value, 3, metrics)
        )

    step = sf.make_step(loss_fn, optim.sgd(0.0), microbatches=4)
    _, metrics = step(step.init(weight(1.0)), t(2**15, 2**15, 1, 0))
    assert metrics["applied"] and metrics["loss"].dtype == torch.float32
    assert metrics["loss"].item() == metrics["same"].item() == (2**16 + 1) / 4
