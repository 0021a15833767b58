"""Models are taken as they are, and give the plain loop's numbers (law 9)."""

import copy
import threading
import warnings
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

import stepfn as sf
from stepfn import optim
from stepfn_backends.tracing import dynamo
from support import (
    assert_holds,
    assert_near,
    assert_same,
    if_exhaustive,
    mse,
    on,
    plain_loop,
    run,
    values,
)
from zoo import ZOO, Net, mlp, pairs

SETTINGS = {"lr": 0.1, "momentum": 0.9, "weight_decay": 0.1}


def check_against_plain_loop(name, backend):
    model, loss_fn, make_batch = ZOO[name]()
    batches = [make_batch() for _ in range(4)]
    untouched = values(model.state_dict())
    step = sf.compile(sf.make_step(loss_fn, optim.sgd(**SETTINGS)), backend, donate=True)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", sf.StepfnWarning)
        state, history = run(step, step.init(model), batches)
    caught = [str(w.message) for w in caught if w.category is sf.StepfnWarning]
    if backend != "eager" and name == "gradient_penalty" and not dynamo.CAN_TRACE_AUTOGRAD:
        assert len(caught) == 1 and "takes a gradient across a graph break" in caught[0]
    else:
        assert caught == []

    assert_same(values(model.state_dict()), untouched)
    expected, losses = plain_loop(model, loss_fn, batches, lambda p: torch.optim.SGD(p, **SETTINGS))
    assert [m["loss"].item() for m in history] == pytest.approx(losses, rel=1e-4)
    assert_holds(state, expected, rtol=1e-4, atol=1e-5)
    return state, expected, loss_fn, batches[0]


@pytest.mark.parametrize("name", ZOO)
@on("eager", "aot_eager", "staged")
@pytest.mark.in_turn(3)
def test_training_matches_the_plain_loop(name, backend):
    if name == "buffer_written_in_backward" and backend != "eager" and torch.__version__ < "2.13":
        pytest.skip("this torch may fail to compile it, which is a BackendError")
    state, expected, loss_fn, batch = check_against_plain_loop(name, backend)

    def score(module):
        loss = loss_fn(module.eval(), copy.deepcopy(batch))
        return (loss.total / loss.weight if isinstance(loss, sf.Loss) else loss).item()

    result = sf.evaluate(sf.eval_step(sf.grad(loss_fn)), state, [batch])
    assert result["loss"] == pytest.approx(score(copy.copy(sf.to_module(state))), rel=1e-4)
    assert result["loss"] == pytest.approx(score(expected), rel=1e-3)


@pytest.mark.parametrize(
    "name",
    [
        "tanh_gelu",
        "spectral_norm_twice",
        *if_exhaustive("batch_norm", "eval_pass_then_training_pass"),
    ],
)
@pytest.mark.compile
def test_training_on_inductor(name):
    check_against_plain_loop(name, "inductor")


@pytest.mark.parametrize("name", ["hugging_face_gpt2", "tied", "packed_lstm"])
def test_real_batches_can_be_split(name):
    model, loss_fn, make_batch = ZOO[name]()
    grads, batch = sf.grad(loss_fn), make_batch()
    state = grads.init(model)
    assert_near(sf.accumulate(grads, 3)(state, batch).mean(), grads(state, batch).mean())


@pytest.mark.parametrize(("policy", "dtype"), [("bf16", torch.bfloat16), ("fp16", torch.float16)])
@on("eager", "aot_eager", "staged")
@pytest.mark.in_turn(2)
def test_autocast_matches_the_plain_loop(policy, dtype, backend):
    def run_net(self, x):
        hidden = self.body(x)
        assert hidden.dtype == dtype
        with torch.autocast("cpu", enabled=False):
            return self.head(hidden.float())

    model, batches = Net(run_net, body=mlp(), head=nn.Linear(2, 2)), [pairs()]
    step = sf.optimize(sf.precision(sf.grad(mse), policy, loss_scale=1), optim.sgd(0.1))
    state, _ = run(sf.compile(step, backend), step.init(model), batches)
    expected, _ = plain_loop(model, mse, batches, lambda p: torch.optim.SGD(p, 0.1), autocast=dtype)
    assert_holds(state, expected)


def test_a_sum_too_large_for_fp16_still_trains():
    model = nn.Linear(1, 1, bias=False)
    nn.init.zeros_(model.weight)
    grads = sf.grad(lambda m, x: sf.Loss(m(x).float().sum(), len(x)))
    grads = sf.precision(grads, "fp16", loss_scale=1024)
    assert grads(grads.init(model), torch.ones(4096, 1)).sums["weight"] == 4096


@pytest.mark.filterwarnings("ignore:Some trained parameters are")
def test_weights_keep_their_dtypes_and_sums_are_wide():
    def run_net(self, x):
        return self.b(self.a(x.bfloat16()).double()).float()

    model, batch = Net(run_net, a=nn.Linear(4, 3).bfloat16(), b=nn.Linear(3, 2).double()), pairs()
    step = sf.make_step(mse, optim.sgd(0.1))
    sums = step.grads(step.init(model), batch).sums
    assert (sums["a.bias"].dtype, sums["b.bias"].dtype) == (torch.float32, torch.float64)
    expected, _ = plain_loop(model, mse, [batch], lambda p: torch.optim.SGD(p, 0.1))
    assert_holds(step(step.init(model), batch)[0], expected, rtol=1e-2, atol=1e-6)


@on("eager", "aot_eager", "staged")
def test_a_recomputed_block_moves_buffers_once_and_keeps_its_dropout(backend):
    body, batch = mlp(nn.BatchNorm1d(5), nn.Dropout(0.5)), pairs()
    step = sf.compile(sf.make_step(mse, optim.sgd(0.1)), backend)
    recomputed = Net(lambda s, x: checkpoint(s.body, x, use_reentrant=False), body=body)
    state, _ = step(step.init(recomputed, seed=0), batch)
    assert state.buffers["body.1.num_batches_tracked"] == 1
    plain, _ = step(step.init(Net(lambda s, x: s.body(x), body=body), seed=0), batch)
    assert_near((state.params, state.buffers), (plain.params, plain.buffers))


def test_a_sparse_functional_embedding():
    grads = sf.grad(lambda table, x: sf.Loss(F.embedding(x, table, sparse=True).sum(), len(x)))
    sums = grads(grads.init(torch.zeros(3, 1)), torch.tensor([0, 2, 2])).sums
    assert sums.flatten().tolist() == [1, 0, 2]


def test_hooks_on_parameters_apply():
    model = nn.Linear(2, 1, bias=False)
    model.weight.register_hook(lambda grad: grad * torch.tensor([1.0, 0.0]))
    grads = sf.grad(lambda m, x: m(x).mean())
    assert grads(grads.init(model), torch.ones(3, 2)).mean()["weight"].tolist() == [[1, 0]]


def test_closures_over_the_module_follow_the_state():
    class Hooked(nn.Module):
        def __init__(self):
            super().__init__()
            self.gain, self.layer = nn.Parameter(torch.tensor(1.0)), nn.Identity()
            self.layer.register_forward_hook(lambda _, inputs, output: output * self.gain)
            self.again = lambda x: x * self.gain

        def forward(self, x):
            return self.again(self.layer(x))

    grads = sf.grad(lambda m, x: m(x).mean())
    state = grads.init(Hooked()).replace(params={"gain": torch.tensor(3.0)})
    assert grads(state, torch.ones(1)).mean() == {"gain": 6}
    assert sf.to_module(state)(torch.ones(())) == 9


class Tap:
    def hook(self, module, inputs, output):
        self.output = output

    __call__ = hook


@pytest.mark.parametrize(
    "as_hook", [lambda tap: tap, lambda tap: tap.hook, lambda tap: partial(Tap.hook, tap)]
)
@pytest.mark.parametrize("owned", [False, True])
def test_a_hooks_helper_is_the_one_that_the_loss_reads(as_hook, owned):
    model, tap = nn.Linear(1, 1, bias=False), Tap()
    model.register_forward_hook(as_hook(tap))
    if owned:
        model.tap = tap
    grads = sf.grad(lambda m, x: (m(x) + (m.tap if owned else tap).output).mean())
    assert grads(grads.init(model), torch.ones(1, 1)).mean()["weight"] == 2


def test_hugging_face_hidden_states_do_not_pile_up():
    def loss_fn(model, batch):
        states = model(**batch, output_hidden_states=True).hidden_states
        return sf.Loss(states[-1].sum(), 1, {"states": len(states)})

    model, _, make_batch = ZOO["hugging_face_gpt2"]()
    step = sf.make_step(loss_fn, optim.sgd(0.1))
    assert [m["states"] for m in run(step, step.init(model), [make_batch()] * 3)[1]] == [2] * 3


@pytest.mark.parametrize("count", [lambda m: m.stats, lambda m: vars(m.meter), vars])
def test_a_count_in_any_container_is_refused(count):
    def run_net(self, x):
        count(self)["n"] = count(self).get("n", 0) + 1
        return self.body(x) * count(self)["n"]

    grads, batch = sf.grad(mse), pairs()
    state = grads.init(Net(run_net, body=mlp(), stats={"n": 0}, meter=Tap()))
    for _ in range(2):
        with pytest.raises(sf.ModelError, match=r"n'.*buffer"):
            grads(state, batch)


@pytest.mark.parametrize(
    "follow",
    [
        lambda key, query: key.data.lerp_(query.data + 1, 0.1),
        lambda key, query: key.data.lerp_(query.data, 0.1),
        lambda key, query: setattr(key, "data", 0.9 * key.data + 0.1 * query.data),
    ],
)
def test_a_momentum_encoder_in_the_forward_pass_is_refused(follow):
    def run_net(self, x):
        follow(self.key.bias, self.query.bias)
        return self.query(x)

    query, grads = nn.Linear(4, 2), sf.grad(mse)
    state = grads.init(Net(run_net, query=query, key=copy.deepcopy(query).requires_grad_(False)))
    with pytest.raises(sf.ModelError, match=r"'key\.bias'"):
        grads(state, pairs())
    assert torch.equal(state.buffers["key.bias"], query.bias)


def test_a_backward_call_inside_the_loss_is_refused():
    grads = sf.grad(lambda m, b: mse(m, b).backward() or mse(m, b))
    with pytest.raises(sf.LossError, match=r"backward\(\)"):
        grads(grads.init(mlp()), pairs())


def test_a_compiled_submodule_trains():
    model, batches = mlp(), [pairs()] * 2
    step = sf.make_step(mse, optim.sgd(0.1))
    state, _ = run(step, step.init(nn.Sequential(torch.compile(model, backend="eager"))), batches)
    expected, _ = plain_loop(model, mse, batches, lambda p: torch.optim.SGD(p, 0.1))
    assert_near(list(state.params.values()), list(expected.parameters()))


def test_a_compiled_module_is_unwrapped():
    model = mlp()
    state = sf.grad(mse).init(torch.compile(model, backend="eager"))
    assert_holds(state, model)


def test_to_module_is_an_ordinary_independent_module():
    with pytest.warns(FutureWarning):
        normed = nn.utils.weight_norm(nn.Linear(3, 3))
    parts = {"table": nn.Embedding(4, 3, sparse=True), "rnn": nn.GRU(3, 3), "normed": normed}
    model = Net(None, **parts, tied=nn.Linear(3, 4), frozen=nn.Linear(1, 1).requires_grad_(False))
    model.tied.weight = model.table.weight
    state = sf.grad(mse).init(model)
    before, module = values(state), sf.to_module(state)
    assert_same(module.state_dict(), model.state_dict())
    assert module.tied.weight is module.table.weight and module.table.sparse
    assert "flatten_parameters" not in vars(module.rnn) and not module.frozen.weight.requires_grad
    assert_same(module.normed.weight, normed.weight)
    for parameter in module.parameters():
        parameter.data.zero_()
    assert_same(values(state), before)


def test_modes_are_kept_with_one_warning():
    model = mlp(nn.Dropout(0.5), nn.BatchNorm1d(5))
    model[1].eval(), model[2].eval()
    step = sf.make_step(mse, optim.sgd(0.1))
    with pytest.warns(sf.StepfnWarning, match=r"eval mode.*: 1, 2\.") as caught:
        state = step.init(model)
    assert len(caught) == 1
    batches = [pairs()]
    expected, _ = plain_loop(model, mse, batches, lambda p: torch.optim.SGD(p, 0.1))
    assert_holds(run(step, state, batches)[0], expected)


def test_a_frozen_teacher_in_eval_mode_gets_no_warning(recwarn):
    teacher = mlp(nn.Dropout(0.5), nn.BatchNorm1d(5)).eval().requires_grad_(False)
    sf.grad(mse).init(nn.ModuleDict({"student": mlp(nn.Dropout(0.5)), "teacher": teacher}))
    assert not recwarn


def with_lock():
    return Net(None, body=mlp(), lock=threading.Lock())


@pytest.mark.parametrize(
    ("build", "remedy"),
    [
        (lambda: nn.Sequential(nn.LazyLinear(2)), "0.weight.*lazy.*forward pass"),
        (lambda: nn.DataParallel(mlp()), r"\.module.*all_reduce"),
        (lambda: mlp().requires_grad_(False), "nothing to train"),
        (lambda: mlp().to("meta"), "to_empty"),
        (lambda: nn.Embedding(3, 2, max_norm=1), "max_norm=None"),
        (with_lock, "deepcopy"),
        (lambda: {"g": mlp(), "d": mlp()}, r"model\['g'\].*ModuleDict"),
        (lambda: {"n": torch.tensor(1)}, r"model\['n'\].*int64"),
        (dict, "no tensors"),
    ],
)
def test_what_cannot_work_is_refused_at_init(build, remedy):
    with pytest.raises(sf.ModelError, match=remedy):
        sf.grad(mse).init(build())


@pytest.mark.parametrize("write", [lambda p: p.detach().mul_(2), lambda p: p.data.mul_(2)])
@on("eager", "aot_eager")
def test_writing_to_a_parameter_is_refused_and_the_state_is_whole(write, backend):
    def loss_fn(model, batch):
        write(model[0].weight)
        return mse(model, batch)

    step = sf.compile(sf.make_step(loss_fn, optim.sgd(0.1)), backend)
    state = step.init(mlp())
    before = values(state)
    for _ in range(2):
        with pytest.raises(sf.ModelError, match=r"'0\.weight'.*buffer"):
            step(state, pairs())
    assert_same(values(state), before)


def test_a_buffer_that_changes_shape_is_refused():
    def run_net(self, x):
        self.cache = x
        return self.body(x)

    model = Net(run_net, body=mlp())
    model.register_buffer("cache", torch.zeros(1))
    with pytest.raises(sf.ModelError, match=r"'cache'.*\(6, 4\)"):
        sf.grad(mse)(sf.grad(mse).init(model), pairs())


@pytest.mark.parametrize("partly", [False, True])
def test_a_loss_on_the_original_module_is_refused(partly, backend):
    model = mlp()

    def loss_fn(given, batch):
        return mse(given, batch) + model[0].weight.square().sum() if partly else mse(model, batch)

    step = sf.compile(sf.make_step(loss_fn, optim.sgd(0.1)), backend)
    with pytest.raises(sf.LossError, match=r"given to init\(\).*`model` argument"):
        step(step.init(model), pairs())
