"""The recipe for histograms of gradients, as docs/metrics.md has it."""

import re

import pytest
import torch

import stepfn as sf
from processes import ROOT
from stepfn import loop, optim
from support import mse, on
from zoo import mlp, pairs


@pytest.fixture
def report_gradients():
    page, names = (ROOT / "docs/metrics.md").read_text("utf-8"), {"sf": sf}
    exec(re.search(r"def report_gradients.*?\n\n", page, re.S)[0], names)
    return names["report_gradients"]


@on("eager", "blind")
def test_a_hook_gets_each_gradient_before_clipping_and_no_log_does(backend, report_gradients):
    model, batch, seen = mlp(), pairs(), []
    grads = sf.wrap(sf.all_reduce(sf.accumulate(sf.grad(mse), 4)), report_gradients)
    step = sf.optimize(grads, optim.chain(optim.clip_by_global_norm(1e-3), optim.sgd(1.0)))
    step = sf.compile(step, backend, donate=True)
    options = {"hooks": loop.every(1, lambda _, metrics: seen.append(metrics)), "progress": False}
    _, history = sf.fit(
        step, step.init(model), [batch], max_updates=2, validation=[batch], **options
    )

    mse(model, batch).backward()
    for name, param in model.named_parameters():
        torch.testing.assert_close(seen[0][f"grad/{name}"], param.grad.flatten())
    assert not any("grad/" in name for record in history.records for name in record)
