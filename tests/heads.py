"""Training under `fuse_head`, against the plain loop with all of its logits."""

from contextlib import contextmanager
from unittest import mock

import pytest
import torch
import torch.nn.functional as F

import stepfn as sf
from padded import VOCABULARY, tokens
from stepfn import optim
from stepfn.logits import chunked
from support import assert_holds, assert_near, plain_loop, run

V = VOCABULARY
SLICE, BLOCK = 4, 8


@pytest.fixture(autouse=True)
def small_chunks():
    with mock.patch.multiple(chunked, _MOST_ROWS=SLICE, _LEAST_ROWS=(BLOCK, BLOCK), _MOST_BYTES=0):
        yield


@contextmanager
def head_products():
    """A list with the rows of each block of logits that is computed."""
    rows, logits = [], chunked._logits

    def counting(*args):
        found = logits(*args)
        if type(found) is torch.Tensor:
            rows.append(len(found))
        return found

    with mock.patch.object(chunked, "_logits", counting):
        yield rows


def flat(logits, labels, **options):
    return F.cross_entropy(logits.reshape(-1, V), labels.reshape(-1), **options)


def picked(scores, labels):
    return scores.gather(-1, labels.clamp(min=0)[..., None])[..., 0]


def with_head(loss):
    return lambda m, b: sf.Loss(loss(m(b["input_ids"], b["attention_mask"]), b["labels"]), 1)


def train(model, loss, backend, head="head", precision="fp32", batches=None, **tolerances):
    """Two updates, which must be the plain loop's. A head that is not fused warns, and so fails."""
    batches = batches or [tokens(7, 3, 5) for _ in range(2)]
    step = sf.make_step(loss, optim.sgd(0.1, weight_decay=0.1), head=head, precision=precision)
    step = sf.compile(step, backend, donate=True)
    state, history = run(step, step.init(model), batches)
    expected, losses = plain_loop(
        model,
        loss,
        batches,
        lambda p: torch.optim.SGD(p, 0.1, weight_decay=0.1),
        autocast={"fp32": None, "bf16": torch.bfloat16}[precision],
    )
    assert_holds(state, expected, **tolerances)
    assert_near([m["loss"] for m in history], list(torch.tensor(losses)), **tolerances)
    return sf.compile_report(step)


def is_fused(*args, **options):
    """Whether it trains in blocks, and with no graph break or fallback."""
    with head_products() as rows:
        report = train(*args, **options)
    return 0 < max(rows) <= BLOCK and report.fallbacks + report.graph_breaks == ()
