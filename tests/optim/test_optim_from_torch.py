"""Classes of `torch.optim`, and others like them, through `from_torch`."""

import copy
import warnings

import pytest
import torch
from torch.utils._pytree import tree_map

import stepfn as sf
from optim_support import TIGHT, Lion, Several, assert_follows, loss_fn, problem
from stepfn import optim
from support import assert_near, assert_same, graphs_compiled, library, on, run, values

NADAM = torch.optim.NAdam
REFUSED = {"Optimizer", "LBFGS", "SparseAdam"}
CLASSES = [c for n, c in vars(torch.optim).items() if isinstance(c, type) and n not in REFUSED]
OPTIONS = {
    torch.optim.SGD: {"lr": 0.05, "momentum": 0.9, "dampening": 0.3},
    torch.optim.ASGD: {"t0": 10},
    torch.optim.Adagrad: {"initial_accumulator_value": 0.5},
    torch.optim.AdamW: {"fused": True},
}


class Counting(torch.optim.Optimizer):
    """It keeps numbers in every place that there is, and counts the parameters with a gradient."""

    def __init__(self, params, lr=0.1):
        super().__init__(params, {"lr": lr, "round": 0})
        self.seen = 0.0

    def step(self, closure=None):
        (group,) = self.param_groups
        params = [p for p in group["params"] if p.grad is not None]
        group["round"] += 1
        self.seen += len(params)
        self.state["total"] = self.state.get("total", 1) + sum(p.grad.norm() for p in params)
        for p in params:
            assert p.grad.isfinite().all()
            state = self.state[p]
            state["last"] = [p.grad, state.get("last", [p.grad])[0]]
            state["n"], state["nothing"] = state.get("n", 0) + 1, None
            size = group["round"] * state["n"] / self.seen / self.state["total"]
            p.data -= group["lr"] * size * sum(state["last"])
            p.grad.mul_(0.5)


@pytest.mark.parametrize("cls", [*CLASSES, Lion, Counting])
@pytest.mark.slow
def test_100_steps_match_torch(cls):
    options = OPTIONS.get(cls, {})
    model, batches = problem(bias=cls is not torch.optim.Muon)
    optimizer = optim.from_torch(cls, **options)
    assert_follows(optimizer, lambda m: cls(m.parameters(), **options), model, batches)


@pytest.mark.parametrize("cls", [NADAM, torch.optim.ASGD, torch.optim.Rprop])
def test_a_schedule_is_a_scheduler(cls):
    def reference(model):
        optimizer = cls(model.parameters(), lr=0.05)
        scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 4, 0.5)
        optimizer.register_step_post_hook(lambda *_: scheduler.step())
        return optimizer

    optimizer = optim.from_torch(cls, lr=optim.step_decay(0.05, 4, 0.5))
    assert_follows(optimizer, reference, *problem(steps=12))


def test_a_fused_kernel_and_a_transposed_weight():
    model, batches = problem(steps=6)
    model.main.weight.data = model.main.weight.data.T.contiguous().T
    optimizer = optim.from_torch(torch.optim.Adam, fused=True)
    assert_follows(optimizer, lambda m: torch.optim.Adam(m.parameters()), model, batches)


@on("blind")
def test_inside_a_group(backend):
    def reference(m):
        return Several(NADAM(m.side.parameters()), torch.optim.Adam(m.main.parameters()))

    optimizer = optim.groups({"side.*": optim.from_torch(NADAM)}, default=optim.adam())
    assert_follows(optimizer, reference, *problem(steps=12), backend)


@pytest.mark.parametrize("cls", [NADAM, Counting])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.filterwarnings("ignore:Some trained parameters are")
def test_it_is_pure_and_stable(cls, dtype):
    def form(state):
        return {path: (x.shape, x.dtype) for path, x in values(state).items()}

    model, batches = problem(dtype, steps=6)
    step = sf.make_step(loss_fn, optim.from_torch(cls))
    first = step.init(model)
    state, _ = run(step, first, batches)
    before = values(state)
    result = run(step, state, batches)
    assert_same(values(state), before)
    assert form(state) == form(first)
    another = sf.make_step(loss_fn, optim.from_torch(cls))
    assert_same(run(another, tree_map(torch.clone, state), batches), result)


@on("aot_eager")
def test_compiled_it_neither_recompiles_nor_warns(backend):
    model, batches = problem(steps=6)
    plain = sf.make_step(loss_fn, optim.from_torch(NADAM, lr=optim.warmup(0.1, 9)), clip=1.0)
    step, batches = sf.compile(plain, backend, donate=True), [batches[0]] * 5
    state, _ = step(step.init(model, seed=0), batches[0])
    graphs = graphs_compiled()
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        state, _ = run(step, state, batches[1:])
    assert graphs_compiled() == graphs
    assert_near(state, run(plain, plain.init(model, seed=0), batches)[0])


def test_vmap_and_differentiation_are_refused():
    model, ((x, y, _),) = problem(steps=1)
    step = sf.make_step(loss_fn, optim.from_torch(NADAM))
    state = step.init(model)

    def trained(x):
        return step(state, (x, y, True))[0].params["main.bias"].sum()

    attempts = [
        lambda: torch.func.vmap(trained)(x[None]),
        lambda: torch.func.grad(trained)(x),
        lambda: trained(x.clone().requires_grad_()),
    ]
    for attempt in attempts:
        with pytest.raises(sf.CompositionError, match="cannot be differentiated or vmapped"):
            attempt()


@pytest.mark.parametrize(
    ("cls", "options", "message"),
    [
        (torch.optim.LBFGS, {}, r"needs a closure.*optim\.lbfgs\(\)"),
        (type("Mine", (torch.optim.LBFGS,), {}), {}, "needs a closure"),
        (torch.optim.SparseAdam, {}, r"dense.*Use adam\(\)"),
        (NADAM([torch.zeros(1)]), {}, r"takes a class.*from_torch\(NAdam, lr="),
        (optim.adam, {}, "cls must be a subclass"),
        (NADAM, {"lr": -1}, "lr must be"),
        (NADAM, {"beats": (0.9, 0.99)}, "beats"),
    ],
)
def test_what_cannot_work_is_refused(cls, options, message):
    with pytest.raises(sf.ArgumentError, match=message):
        optim.from_torch(cls, **options)


def test_it_counts_as_a_descent():
    with pytest.raises(sf.CompositionError, match="Keep one"):
        optim.chain(optim.from_torch(NADAM), optim.sgd())


def hides_an_optimizer(self, p):
    vars(self).setdefault("base", torch.optim.SGD([p], momentum=0.9)).step()


def draws(self, p):
    p.add_(torch.randn_like(p))


def keeps_text(self, p):
    self.state[p]["phase"] = "warm"


def keeps_a_history(self, p):
    self.state[p].setdefault("history", []).append(p.grad)


def tunes_its_rate(self, p):
    self.param_groups[0]["lr"] /= 2


def switches_late(self, p):
    self.state[p]["n"] = self.state[p].get("n", 0) + 1
    self.param_groups[0]["momentum"] = 0.9 * (self.state[p]["n"] > 5) or 0


@pytest.mark.parametrize(
    ("rule", "message"),
    [
        (hides_an_optimizer, "outside optimizer.state"),
        (draws, "random numbers"),
        (keeps_text, "keeps a str"),
        (keeps_a_history, r"'history\.\d' changes"),
        (tunes_its_rate, "its own lr"),
        (switches_late, r"'group0\.momentum' changes"),
    ],
)
def test_state_that_would_be_lost_is_an_error(rule, message):
    class Odd(torch.optim.SGD):
        def step(self):
            rule(self, self.param_groups[0]["params"][0])

    step = sf.make_step(lambda w, x: (w * x).sum(), optim.from_torch(Odd))
    with pytest.raises(sf.ArgumentError, match=f"cannot be made pure.*{message}"):
        run(step, step.init(torch.zeros(2)), [torch.ones(2)] * 9)


@pytest.mark.parametrize("name", ["AdamW", "SGD", "RAdam"])
@pytest.mark.parametrize("grouped", [False, True])
def test_schedule_free_gives_the_training_and_the_evaluation_weights(name, grouped, tmp_path):
    cls = getattr(library("schedulefree"), f"{name}ScheduleFree")
    model, batches = problem(steps=12)
    optimizer = optim.from_torch(cls, lr=0.05, weight_decay=0.1)
    if grouped:
        inner = optim.groups({"main.*": optimizer}, default=optim.sgd(0.1))
        optimizer = optim.chain(optim.clip_by_value(1e9), inner)
    step = sf.make_step(loss_fn, optimizer)
    first = step.init(model)
    assert_same(sf.averaged(first).params, first.params)
    sf.save(run(step, first, batches[:6])[0], tmp_path)
    state, _ = run(step, sf.load(tmp_path, first), [*batches[6:], None])

    model = copy.deepcopy(model)
    free = cls((model.main if grouped else model).parameters(), lr=0.05, weight_decay=0.1)
    theirs = Several(free, *[torch.optim.SGD(model.side.parameters(), 0.1)] * grouped)
    free.train()
    for batch in batches:
        theirs.zero_grad()
        loss_fn(model, batch).backward()
        theirs.step()
    torch.testing.assert_close(state.params, dict(model.named_parameters()), **TIGHT)
    free.eval()
    torch.testing.assert_close(sf.averaged(state).params, dict(model.named_parameters()), **TIGHT)


class Normalized(torch.optim.SGD):
    def __init__(self, params, lr=0.3, gain=2.0):
        super().__init__(params, lr=lr / (1 + gain))


@pytest.mark.parametrize(
    ("options", "moved"),
    [({}, 0.2), ({"lr": 0.6}, 0.4), ({"lr": optim.linear(0, 0.9, 1)}, 0.3)],
)
def test_a_rate_that_the_constructor_derives_is_kept(options, moved):
    step = sf.make_step(torch.mul, optim.from_torch(Normalized, **options))
    state, _ = run(step, step.init(torch.zeros(())), [torch.tensor(1.0)] * 2)
    assert state.params.item() == pytest.approx(-moved)
