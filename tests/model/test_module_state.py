"""What a module keeps beside its parameters: attributes, which a step undoes, and buffers."""

import copy
import time
from collections import deque
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from torch import nn

import stepfn as sf
from stepfn import optim
from support import assert_holds, assert_same, library, mse, on, plain_loop, run, values
from zoo import Net, mlp, pairs


def set_to(value):
    return lambda m: setattr(m, "kept", value)


# A first value, a change, and a number that is read from it.
CHANGES = {
    "a number": (4, set_to(8), float),
    "a counter": (0, lambda m: setattr(m, "kept", m.kept + 1), float),
    "a flag": (False, set_to(True), float),
    "a memory": (None, set_to(torch.ones(())), lambda x: 0 if x is None else x),
    "a list": ([], lambda m: m.kept.append(torch.ones(1)), len),
    "a deque": (deque([1]), lambda m: m.kept.append(2), len),
    "a set": (set(), lambda m: m.kept.add(2), len),
    "a tensor in place": (torch.zeros(1), lambda m: m.kept.add_(1), sum),
    "a tensor's data": (torch.zeros(1), lambda m: m.kept.data.add_(1), sum),
    "a large tensor's data": (torch.zeros(9999), lambda m: m.kept.data.add_(1), torch.mean),
    "a tensor in a dict": ({"n": torch.zeros(1)}, lambda m: m.kept["n"].add_(1), lambda x: x["n"]),
    "an array": (np.zeros(2), lambda m: m.kept.__setitem__(0, m.kept[0] + 1), lambda x: x[0]),
}


def changing(name, is_read):
    """Only batches of under six examples make the change."""
    first, change, read = CHANGES[name]

    def run_net(self, x):
        scale = 1 + read(self.kept) if is_read else 1
        if len(x) < 6:
            change(self)
        return self.body(x) * scale

    return Net(run_net, body=mlp(), kept=copy.deepcopy(first))


def sgd(params):
    return torch.optim.SGD(params, 0.1)


@pytest.mark.parametrize("name", CHANGES)
@on("eager", "aot_eager", "recorded")
@pytest.mark.in_turn(6)
def test_a_change_that_a_later_pass_would_read_is_refused(name, backend):
    step, (x, y) = sf.compile(sf.make_step(mse, optim.sgd(0.1)), backend), pairs()
    state, _ = step(step.init(changing(name, is_read=True)), (x, y))
    for _ in range(2):
        with pytest.raises(sf.ModelError, match=r"'kept.*register_buffer"):
            run(step, state, [(x[:3], y[:3])] * 2)
    assert repr(sf.to_module(state).kept) == repr(CHANGES[name][0])


@pytest.mark.parametrize("name", CHANGES)
@on("eager", "aot_eager")
@pytest.mark.in_turn(6)
def test_a_change_that_is_only_logged_is_quiet_and_reaches_no_state(name, backend):
    step, (x, y) = sf.compile(sf.make_step(mse, optim.sgd(0.1)), backend), pairs()
    model, batches = changing(name, is_read=False), [(x, y), *[(x[:3], y[:3])] * 4]
    state, _ = run(step, step.init(model), batches)
    assert_holds(state, plain_loop(model, mse, batches, sgd)[0])
    assert repr(sf.to_module(state).kept) == repr(CHANGES[name][0])


def late_warm_up(self, x):
    self.calls += 1
    return self.body(x) * (2 if self.calls > 1000 else 1)


def reversed_gradient(self, x):
    self.calls += 1
    out, share = self.body(x), self.calls / 1000
    out.register_hook(lambda gradient: -share * gradient)
    return out


def first_batch(self, x):
    if not hasattr(self, "centre"):
        self.centre = x.mean(0)
    return self.body(x - self.centre)


def first_batch_as_a_buffer(self, x):
    if not hasattr(self.body[0], "centre"):
        self.body[0].register_buffer("centre", x.mean(0))
    return self.body(x - self.body[0].centre)


def queue_made_on_first_use(self, x):
    vars(self).setdefault("queue", []).append(x)
    return self.body(x - (torch.cat(self.queue).mean(0) if len(self.queue) > 50 else 0))


def late_sum_of_a_queue(self, x):
    self.history.append(x.mean())
    return self.body(x - (sum(self.history) if len(self.history) > 50 else 0))


def meter_made_on_first_use(self, x):
    if not hasattr(self, "meter"):
        self.meter = SimpleNamespace(count=0)
    self.meter.count += 1
    return self.body(x) * (2 if self.meter.count > 1000 else 1)


def memory_in_the_dict(self, x):
    return self.body(x - vars(self).setdefault("first", x.mean(0)))


def initialised_by_data(self, x):
    if not self.calls:
        self.shift.copy_(x.mean(0))
        self.calls = True
    return self.body(x - self.shift)


def codebook_by_assignment(self, x):
    self.body[-1].bias = nn.Parameter(0.5 * self.body[-1].bias.detach())
    return self.body(x)


def layer_built_on_first_use(self, x):
    if not hasattr(self, "head"):
        self.head = nn.Linear(4, 4)
    return self.body(self.head(x))


def with_state(run_net):
    model = Net(run_net, body=mlp(), calls=0, history=[])
    model.register_buffer("shift", torch.zeros(4))
    return model


@pytest.mark.parametrize(
    "run_net",
    [
        late_warm_up,
        reversed_gradient,
        first_batch,
        first_batch_as_a_buffer,
        queue_made_on_first_use,
        late_sum_of_a_queue,
        meter_made_on_first_use,
        memory_in_the_dict,
        initialised_by_data,
        codebook_by_assignment,
        layer_built_on_first_use,
    ],
)
@pytest.mark.filterwarnings("ignore:.*(runs uncompiled|in stages)")
@on("eager", "recorded")
@pytest.mark.in_turn(3)
def test_state_outside_buffers_is_refused_before_it_changes_a_result(run_net, backend):
    step = sf.compile(sf.make_step(mse, optim.sgd(0.1)), backend)
    with pytest.raises(sf.ModelError, match="buffer"):
        run(step, step.init(with_state(run_net)), [pairs(), pairs()])


def test_a_memory_that_is_seldom_read_is_refused_when_it_is():
    def run_net(self, x):
        shift = self.calls if self.shift.add_(1)[0] == 7 else 0
        self.calls = x.mean()
        return self.body(x - shift)

    step = sf.make_step(mse, optim.sgd(0.1))
    state, _ = run(step, step.init(with_state(run_net)), [pairs() for _ in range(6)])
    with pytest.raises(sf.ModelError, match="'calls'"):
        step(state, pairs())


def test_a_pass_that_only_sets_an_attribute_runs_once():
    def run_net(self, x):
        self.last = self.body(x)
        return self.last

    seen = []
    step = sf.make_step(lambda m, b: seen.append(1) or sf.Loss(mse(m, b), 1), optim.sgd(0.1))
    state, _ = run(step, step.init(with_state(run_net)), [pairs()] * 5)
    sf.evaluate(sf.eval_step(step.grads), state, [pairs()] * 3)
    assert len(seen) == 8 and not hasattr(Net, "last")


def test_it_is_refused_under_vmap_too():
    step = sf.make_step(mse, optim.sgd(0.1))
    state = sf.stack([step.init(with_state(late_warm_up)) for _ in range(2)])
    with pytest.raises(sf.ModelError, match="'calls'"):
        sf.vmap(step)(state, pairs())


def test_statistics_that_only_evaluation_reads_are_refused_there():
    def run_net(self, x):
        if self.training:
            self.mean = 0.9 * self.mean + 0.1 * x.mean()
        return self.body(x - (x.mean() if self.training else self.mean))

    step = sf.make_step(mse, optim.sgd(0.1))
    state, _ = step(step.init(Net(run_net, body=mlp(), mean=torch.zeros(()))), pairs())
    with pytest.raises(sf.ModelError, match="'mean'"):
        sf.evaluate(sf.eval_step(step.grads), state, [pairs()])


def growing_cache(self, x):
    if len(x) > self.calls:
        self.calls = max(len(x), 2 * self.calls)
        self.table = torch.arange(self.calls).sin()[:, None]
    return self.body(x + self.table[: len(x)])


def cache_in_a_buffer(self, x):
    """As rotary embeddings keep one."""
    if len(x) > self.calls:
        self.table[: len(x)] = torch.arange(len(x)).sin()[:, None]
        self.calls = len(x)
    return self.body(x + self.table[: len(x)])


def logged_at_times(self, x):
    self.calls += 1
    self.history.append(len(x) / max(self.calls, 1))
    if self.calls % 100 == 0 and len(self.history) > 10:
        self.text = f"{self.calls:d}: {self.history.pop(0)}"
    return self.body(x)


def cache_by_length(self, x):
    tables = vars(self).setdefault("tables", {})
    if len(x) not in tables:
        tables[len(x)] = torch.arange(len(x)).sin()[:, None]
    return self.body(x + tables[len(x)])


def logged_outputs(self, x):
    self.last = self.body(x)
    self.average = 0.9 * getattr(self, "average", 0.0) + 0.1 * self.last.mean().item()
    self.finished = time.perf_counter()
    return self.last


def logged_in_a_window(self, x):
    self.history.append(len(x))
    while len(self.history) > 5:
        self.history.pop(0)
    while len(self.history) < 1:
        self.history.append(0)
    self.average = round(sum(self.history) / len(self.history), 2), max(self.history)
    return self.body(x)


@pytest.mark.parametrize(
    "run_net",
    [
        growing_cache,
        cache_in_a_buffer,
        cache_by_length,
        logged_outputs,
        logged_at_times,
        logged_in_a_window,
    ],
)
def test_caches_and_logs_are_quiet(run_net):
    model, (x, y) = with_state(run_net), pairs()
    if run_net is cache_in_a_buffer:
        model.register_buffer("table", torch.zeros(6, 1))
    batches = [(x[:n], y[:n]) for n in (2, 3, 1, 6, 4)]
    step = sf.make_step(mse, optim.sgd(0.1))
    state, _ = run(step, step.init(model), batches)
    expected, _ = plain_loop(model, mse, batches, sgd)
    assert_holds(state, expected)
    score = sf.evaluate(sf.eval_step(step.grads), state, [(x, y)])["loss"]
    assert score == pytest.approx(mse(expected.eval(), (x, y)).item())


def test_looking_into_a_change_moves_no_random_number():
    def logging(self, x):
        self.calls = getattr(self, "calls", 0) + 1
        return self.body(x)

    body, batches = mlp(nn.Dropout(0.5)), [pairs()] * 4
    step = sf.make_step(mse, optim.sgd(0.1), microbatches=2)
    models = [Net(run_net, body=body) for run_net in (logging, lambda self, x: self.body(x))]
    assert_same(*[run(step, step.init(model, seed=0), batches) for model in models])


LATE_WRITES = {
    "data": lambda w: w.data.mul_(2),
    "an item of data": lambda w: w.data.__setitem__(0, 100.0),
    "new data": lambda w: setattr(w, "data", 2 * w.data),
    "no_grad": torch.no_grad()(lambda w: w.clamp_(0, 0.01)),
}


@pytest.mark.parametrize("name", LATE_WRITES)
@pytest.mark.parametrize("frozen", [False, True])
@on("eager", "aot_eager")
def test_a_late_write_to_a_parameter_is_refused_and_reaches_no_state(name, frozen, backend):
    def run_net(self, x):
        if self.age.add_(1) == 3:
            LATE_WRITES[name](self.body[0].weight)
        return self.body(x)

    model = Net(run_net, body=mlp())
    model.register_buffer("age", torch.zeros(()))
    model.body[0].weight.requires_grad_(not frozen)
    step = sf.compile(sf.make_step(mse, optim.sgd(0.1)), backend)
    state, _ = run(step, step.init(model), [pairs()] * 2)
    before = values(state)
    with pytest.raises(sf.ModelError, match=r"wrote to.*'body\.0\.weight'"):
        step(state, pairs())
    assert_same(values(state), before)


class Tempered(nn.Linear):
    """Its train() sets an attribute, and leaves dropout on."""

    def __init__(self):
        super().__init__(4, 2)
        self.temperature, self.dropout = 1.0, nn.Dropout(1.0)

    def train(self, mode=True):
        self.temperature, self.training = 1.0 if mode else 0.1, mode
        return self

    def forward(self, x):
        return super().forward(self.dropout(x)) / self.temperature


class Merging(nn.Linear):
    """As loralib's layers do, it merges its adapter for evaluation."""

    def __init__(self):
        super().__init__(4, 2)
        self.delta, self.merged = nn.Parameter(torch.randn(2, 4)), False

    def train(self, mode=True):
        if self.merged == mode:
            self.weight.data += -self.delta.data if mode else self.delta.data
            self.merged = not mode
        return super().train(mode)

    def forward(self, x):
        return super().forward(x) + (0 if self.merged else x @ self.delta.T)


@pytest.mark.parametrize("cls", [Tempered, Merging])
@on("eager", "aot_eager", "recorded")
def test_evaluation_calls_the_modules_own_eval(cls, backend):
    model, batch, step = cls(), pairs(), sf.make_step(mse, optim.sgd(0.1))
    state = step.init(model)
    score = sf.evaluate(sf.compile(sf.eval_step(step.grads), backend), state, [batch] * 2)["loss"]
    assert score == pytest.approx(mse(copy.deepcopy(model).eval(), batch).item(), rel=1e-5)
    assert_holds(step(state, batch)[0], plain_loop(model, mse, [batch], sgd)[0])


def test_a_stock_classifier_is_quiet():
    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_attention_heads": 1}
    transformers = library("transformers")
    config = transformers.BertConfig(vocab_size=9, num_hidden_layers=1, **sizes)
    model = transformers.BertForSequenceClassification(config)
    batch = {"input_ids": torch.ones(2, 3, dtype=torch.long), "labels": torch.tensor([0, 1])}
    step = sf.make_step(lambda m, b: m(**b).loss, optim.adamw(), microbatches=2)
    assert run(step, step.init(model.train()), [batch] * 2)[0].counters.updates == 2


def test_a_metric_that_would_lose_its_counts_is_refused():
    def loss_fn(model, x):
        model.error.update(model(x), x)
        return model(x).mean()

    model, grads = nn.Linear(2, 2), sf.grad(loss_fn)
    model.error = library("torchmetrics").MeanSquaredError()
    state = grads.init(model)
    for _ in range(2):
        with pytest.raises(sf.ModelError, match=r"'error'.*Sum\("):
            grads(state, torch.ones(3, 2))
    assert sf.to_module(state).error.total == 0


def test_a_metric_can_be_the_loss():
    model = Net(
        lambda s, x: s.body(x), body=mlp(), error=library("torchmetrics").MeanSquaredError()
    )
    step, batches = sf.make_step(lambda m, b: m.error(m(b[0]), b[1]), optim.sgd(0.1)), [pairs()] * 2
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
