"""What a module keeps beside its parameters: attributes, which a step undoes, and buffers."""

from collections import deque

import pytest
import torch
import torchmetrics
from torch import nn
from transformers import BertConfig, BertForSequenceClassification

import stepfn as sf
from stepfn import optim
from support import assert_holds, assert_same, mse, on, plain_loop, run, values
from zoo import Net, mlp, pairs

CHANGES = {
    "a number": (4, lambda m: setattr(m, "kept", 8)),
    "a flag": (False, lambda m: setattr(m, "kept", True)),
    "a memory": (None, lambda m: setattr(m, "kept", torch.ones(1))),
    "a list": ([], lambda m: m.kept.append(torch.ones(1))),
    "a deque": (deque([1]), lambda m: m.kept.append(2)),
    "a set": (set(), lambda m: m.kept.add(2)),
    "a tensor in place": (torch.zeros(1), lambda m: m.kept.add_(1)),
    "a tensor's data": (torch.zeros(1), lambda m: m.kept.data.add_(1)),
    "a tensor in a dict": ({"n": torch.zeros(1)}, lambda m: m.kept["n"].add_(1)),
}


@pytest.mark.parametrize(("first", "change"), CHANGES.values(), ids=CHANGES)
@on("eager", "aot_eager")
@pytest.mark.in_turn(3)
def test_a_change_in_a_later_pass_is_told_and_reaches_no_state(first, change, backend):
    def run_net(self, x):
        if len(x) < 6:
            change(self)
        return self.body(x)

    step, (x, y) = sf.compile(sf.make_step(mse, optim.sgd(0.1)), backend), pairs()
    early, _ = step(step.init(Net(run_net, body=mlp(), kept=first)), (x, y))
    with pytest.warns(sf.StepfnWarning, match="'kept.*buffer") as caught:
        late, _ = run(step, early, [(x[:3], y[:3])] * 2)
    assert len([w for w in caught if w.category is sf.StepfnWarning]) == 1
    assert repr(sf.to_module(early).kept) == repr(sf.to_module(late).kept) == repr(first)


def test_a_stock_classifier_is_quiet():
    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_attention_heads": 1}
    model = BertForSequenceClassification(BertConfig(vocab_size=9, num_hidden_layers=1, **sizes))
    batch = {"input_ids": torch.ones(2, 3, dtype=torch.long), "labels": torch.tensor([0, 1])}
    step = sf.make_step(lambda m, b: m(**b).loss, optim.adamw(), microbatches=2)
    assert run(step, step.init(model.train()), [batch] * 2)[0].counters.updates == 2


def test_a_metric_that_would_lose_its_counts_is_refused():
    def loss_fn(model, x):
        model.error.update(model(x), x)
        return model(x).mean()

    model, grads = nn.Linear(2, 2), sf.grad(loss_fn)
    model.error = torchmetrics.MeanSquaredError()
    state = grads.init(model)
    for _ in range(2):
        with pytest.raises(sf.ModelError, match=r"'error'.*Sum\("):
            grads(state, torch.ones(3, 2))
    assert sf.to_module(state).error.total == 0


def test_a_metric_can_be_the_loss():
    model = Net(lambda s, x: s.body(x), body=mlp(), error=torchmetrics.MeanSquaredError())
    step, batches = sf.make_step(lambda m, b: m.error(m(b[0]), b[1]), optim.sgd(0.1)), [pairs()] * 2
    with pytest.warns(sf.StepfnWarning, match="'error"):
        state, _ = run(step, step.init(model), batches)
    assert_holds(state, plain_loop(model, mse, batches, lambda p: torch.optim.SGD(p, 0.1))[0])


@pytest.mark.filterwarnings("ignore:.*runs uncompiled")
@pytest.mark.parametrize("move", [lambda m: m.to(torch.float32), nn.Module.float, nn.Module.cpu])
@on("eager", "aot_eager")
def test_a_move_that_changes_nothing_is_allowed(move, backend):
    model = Net(lambda s, x: move(s.body)(x), body=mlp(nn.BatchNorm1d(5)))
    step, batches = sf.compile(sf.make_step(mse, optim.sgd(0.1)), backend), [pairs()] * 2
    state, _ = run(step, step.init(model), batches)
    assert_holds(state, plain_loop(model, mse, batches, lambda p: torch.optim.SGD(p, 0.1))[0])


def test_a_move_that_changes_the_dtype_is_refused():
    grads = sf.grad(lambda m, x: m.double()(x.double()).mean())
    with pytest.raises(sf.ModelError, match="'weight'"):
        grads(grads.init(nn.Linear(1, 1)), torch.ones(1, 1))


def with_table(run_net):
    model = Net(run_net, body=mlp())
    model.register_buffer("table", torch.rand(2**15, 4))
    return model


@on("eager", "aot_eager")
def test_a_large_buffer_that_is_only_read_is_not_copied(backend):
    step = sf.compile(sf.make_step(mse, optim.sgd(0.1), microbatches=2), backend)
    state = step.init(with_table(lambda s, x: s.body(x + s.table[:1])))
    with torch.profiler.profile(profile_memory=True) as profile:
        new, _ = step(step(state, pairs())[0], pairs())
    assert new.buffers["table"] is state.buffers["table"]
    assert max(event.cpu_memory_usage for event in profile.events()) < 2**19 or backend != "eager"


@pytest.mark.parametrize(
    "write",
    [
        lambda m: m.table.add_(1),
        lambda m: m.table.data[:2].add_(1),
        lambda m: setattr(m, "table", m.table + 1),
    ],
)
@on("eager", "aot_eager")
@pytest.mark.in_turn(3)
def test_a_large_buffer_may_be_written_in_a_later_pass(write, backend):
    def run_net(self, x):
        if len(x) < 6:
            write(self)
        return self.body(x + self.table[:1])

    model, (x, y) = with_table(run_net), pairs()
    step, batches = sf.compile(sf.make_step(mse, optim.sgd(0.1)), backend), [(x, y), (x[:3], y[:3])]
    early, _ = step(step.init(model), batches[0])
    before = values(early)
    late, _ = step(early, batches[1])
    assert_same(values(early), before)
    assert_holds(late, plain_loop(model, mse, batches, lambda p: torch.optim.SGD(p, 0.1))[0])


def test_a_large_sparse_table_is_told_of():
    with pytest.warns(sf.StepfnWarning, match="sparse=True.*dense.*65,536 rows"):
        sf.grad(mse).init(nn.Embedding(2**16, 64, sparse=True))
