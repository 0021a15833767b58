"""One definition of a step, in each of the ways to run it."""

import random
import re
import threading
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import stepfn as sf
from stepfn import optim
from support import assert_same, mse, on
from zoo import mlp, pairs

ASKS = re.compile(
    r"is_compiling\(|tracing\(|transforming\(|readable\(|known\(|needs_grad\(|\.concrete"
    r"|\.differentiated|isinstance\(executor"
)


def test_few_lines_of_combinators_ask_how_they_are_run():
    files = list((Path(sf.__file__).parent / "combinators").rglob("*.py"))
    asking = [line for file in files for line in file.read_text().splitlines() if ASKS.search(line)]
    assert files and len(asking) <= 10, asking


@pytest.mark.parametrize("microbatches", [1, 2])
def test_a_loss_that_begins_to_take_a_cross_entropy_counts_by_its_labels(microbatches):
    def loss_fn(model, batch):
        x, y = batch
        return mse(model, batch) if y.is_floating_point() else F.cross_entropy(model(x), y)

    torch.manual_seed(0)
    model, x, labels = nn.Linear(2, 3), torch.randn(4, 2), torch.tensor([0, -100, 2, 1])
    grads = sf.accumulate(sf.grad(loss_fn), microbatches)
    state = grads.init(model)
    for _ in range(2):
        for _ in range(3):
            assert grads(state, (x, torch.ones(4, 3))).weight == 4
        found = grads(state, (x, labels))
        expected = torch.autograd.grad(F.cross_entropy(model(x), labels), model.weight)[0]
        assert found.weight == 3
        torch.testing.assert_close(found.mean()["weight"], expected)


@on("blind")
def test_class_weights_with_a_negative_sum_are_a_skip_where_they_cannot_raise(backend):
    def loss_fn(model, x):
        return F.cross_entropy(model(x), torch.tensor([0, 1]), torch.tensor([-3.0, 1.0]))

    step = sf.make_step(loss_fn, optim.sgd(0.1))
    _, metrics = step(step.init(nn.Linear(2, 2)), torch.ones(2, 2))
    assert metrics["skipped"] and metrics["loss"].isnan()


def in_a_thread(work):
    results = []
    thread = threading.Thread(target=lambda: results.append(work()))
    thread.start()
    thread.join()
    return results[0]


def test_a_cross_entropy_in_another_thread_is_not_the_losss():
    def loss_fn(model, x):
        in_a_thread(lambda: F.cross_entropy(torch.ones(3, 2), torch.zeros(3).long()))
        return model(x).mean()

    grads = sf.grad(loss_fn)
    assert grads(grads.init(nn.Linear(2, 1)), torch.ones(4, 2)).weight == 4


@on("staged")
def test_another_thread_compiles_as_ever_while_a_stage_runs(backend):
    def jitter(x):
        return x + random.uniform(2, 3)

    def one_graph():
        try:
            return torch.compile(jitter, backend="eager", fullgraph=True)(torch.zeros(())).item()
        except Exception as error:
            return error

    seen = []

    @torch.compiler.disable
    def beside():
        seen.append(in_a_thread(one_graph))

    def loss_fn(model, batch):
        beside()
        return mse(model, batch)

    step = sf.compile(sf.make_step(loss_fn, optim.sgd(0.1)), backend, verify=False)
    step(step.init(mlp()), pairs())
    assert seen and all(isinstance(x, float) and 2 <= x <= 3 for x in seen), seen


def test_a_step_is_uncompiled_while_another_thread_compiles():
    step, batch = sf.make_step(mse, optim.sgd(0.1)), pairs()
    state, found = step.init(mlp(nn.Dropout(0.5))), []

    def compiler(graph, inputs):
        found.extend(in_a_thread(lambda: step(state, batch)) for _ in range(2))
        return graph.forward

    torch.compile(lambda x: x + 1, backend=compiler)(torch.ones(1))
    assert_same(found, [step(state, batch)] * 2)
