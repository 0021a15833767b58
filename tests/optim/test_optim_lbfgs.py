"""L-BFGS against `torch.optim.LBFGS`."""

import copy
import inspect

import pytest
import torch
from torch import nn

import stepfn as sf
from optim_support import lbfgs_loop, loss_fn, problem
from stepfn import optim, testing
from support import assert_holds, assert_near, assert_same, mse, on, run, t, values
from zoo import Net, mlp, pairs

EXACT = {"rtol": 0, "atol": 0}
WOLFE = {"line_search_fn": "strong_wolfe"}
SHORT = {"max_iter": 4, "history_size": 3, **WOLFE}


def doubles(count=8):
    return tuple(x.double() for x in pairs(count))


def trained(state):
    return values((state.params, state.opt_state))


def test_the_signature_is_torchs():
    def arguments(function):
        return [(p.name, p.default) for p in inspect.signature(function).parameters.values()]

    newer = [("maximize", False)] if torch.__version__ < "2.14" else []
    assert arguments(optim.lbfgs) == arguments(torch.optim.LBFGS)[1:] + newer


@pytest.mark.parametrize("search", [None, "strong_wolfe"])
def test_maximize_climbs_to_the_top(search):
    step = sf.make_step(
        lambda w, x: -(w - x).square().mean(), optim.lbfgs(line_search_fn=search, maximize=True)
    )
    state, metrics = step(step.init(torch.zeros(())), torch.tensor([2.0, 4.0]))
    assert state.params.item() == pytest.approx(3) and metrics["loss"] == -10


def test_it_prints_as_it_was_built():
    step = sf.optimize(sf.grad(mse), optim.lbfgs(max_iter=5))
    assert repr(step) == "optimize(grad(mse), lbfgs(1, max_iter=5))"


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize(
    "options",
    [
        {"lr": 0.1},
        WOLFE,
        SHORT,
        {"lr": 0.1, "max_iter": 1, "history_size": 1},
        {"max_eval": 3, **WOLFE},
        {"tolerance_grad": 0.3, "tolerance_change": 1e-2, **WOLFE},
        {"tolerance_grad": 100.0},
    ],
)
@on("eager", "blind")
@pytest.mark.slow
def test_the_weights_are_torchs_bit_for_bit(options, dtype, backend):
    """One layer is unused in most steps, and a skip and an empty batch come between."""
    model, batches = problem(dtype, steps=6)
    step = sf.compile(sf.make_step(loss_fn, optim.lbfgs(**options)), backend, donate=True)
    state, history = run(step, step.init(model), batches[:3])
    for bad in ((batches[0][0] * torch.nan, *batches[0][1:]), None):
        before = trained(state)
        state, metrics = step(state, bad)
        assert metrics["skipped"]
        assert_same(trained(state), before)
    state, later = run(step, state, batches[3:])
    expected, losses = lbfgs_loop(model, loss_fn, batches, **options)
    assert_holds(state, expected, **EXACT)
    assert [m["loss"].item() for m in history + later] == losses
    assert [int(n) for n in state.counters] == [8, 6, 2]


def test_complex_strided_and_mixed_parameters():
    def loss_fn(model, x):
        return sum((p - x).abs().pow(3).sum() for p in model.parameters())

    tensors = [torch.randn(3, dtype=torch.complex64), torch.randn(2, 3).T, torch.randn(()).double()]
    model, batches = nn.ParameterList(tensors), [t(1), t(2)]
    step = sf.make_step(loss_fn, optim.lbfgs(**SHORT))
    state, _ = run(step, step.init(model), batches)
    model[1] = nn.Parameter(tensors[1].contiguous())  # which torch needs
    assert_holds(state, lbfgs_loop(model, loss_fn, batches, **SHORT)[0])


def test_half_precision_weights_keep_their_dtype_and_get_a_wide_state():
    step = sf.make_step(lambda w, x: (w - x).square().mean(), optim.lbfgs())
    state, _ = step(step.init(torch.zeros((), dtype=torch.bfloat16)), t(2, 4))
    assert (state.params, state.params.dtype) == (3, torch.bfloat16)
    assert state.opt_state["old_dirs"][""].dtype == torch.float32


@on("eager", "aot_eager", "staged")
def test_with_microbatches_an_average_a_schedule_and_a_scale(backend):
    model, batches = mlp().double(), [doubles(7) for _ in range(3)]
    optimizer = optim.lbfgs(optim.step_decay(1.0, 1, 0.5), **SHORT)
    step = sf.ema(sf.make_step(mse, optimizer, microbatches=3), 0.0)
    step = sf.compile(step, backend, donate=True)
    state, history = run(step, step.init(model).with_lr_scale(0.5), batches)
    rates = [0.5, 0.25, 0.125]
    assert [m["lr"].item() for m in history] == rates
    expected, _ = lbfgs_loop(model, mse, batches, rates, **SHORT)
    assert_holds(state, expected)
    assert_holds(sf.averaged(state), expected)


@pytest.mark.parametrize("precision", ["bf16", "fp16"])
def test_under_autocast(precision):
    def cast(model, batch):
        with torch.autocast("cpu", torch.bfloat16 if precision == "bf16" else torch.float16):
            return mse(model, batch)

    model, batch, options = mlp(), pairs(8), {"lr": 0.1, "max_iter": 3}
    step = sf.make_step(mse, optim.lbfgs(**options), precision=precision)
    state = step.init(model)
    while not state.counters.updates:  # The loss scale starts too high.
        state, _ = step(state, batch)
    assert_holds(state, lbfgs_loop(model, cast, [batch], **options)[0], rtol=0, atol=2e-3)


def test_each_evaluation_has_the_same_random_numbers_buffers_and_carry():
    seen = []

    def loss_fn(model, batch, context):
        seen.append((torch.rand(()), context.carry.clone(), model[1].running_mean.clone()))
        loss = mse(model, batch)
        return sf.Loss(loss, weight=1, metrics={"own": loss}, carry=loss.detach())

    model, batch = mlp(nn.BatchNorm1d(5)), pairs()
    step = sf.make_step(loss_fn, optim.lbfgs(**SHORT))
    state, metrics = step(step.init(model, carry=torch.zeros(())), batch)
    assert len(seen) == state.opt_state["func_evals"] > 3
    assert_same(seen, [seen[0]] * len(seen))
    first = mse(model, batch)
    assert_same(state.buffers, dict(model.named_buffers()))
    assert_near((metrics["loss"], metrics["own"], state.carry), (first,) * 3)
    step(state, batch)
    assert seen[-1][0] != seen[0][0]


@pytest.mark.parametrize("batch", [t(torch.nan), t()])
def test_a_bad_first_evaluation_starts_no_search(batch):
    calls = []
    grads = sf.wrap(sf.grad(torch.mul), lambda inner, *given: calls.append(1) or inner(*given))
    step = sf.skip_nonfinite(sf.optimize(grads, optim.lbfgs()))
    assert step(step.init(torch.ones(())), batch)[1]["skipped"]
    assert len(calls) == 1


def cliff(w, x):
    """It falls as `w` grows, and is NaN from 0.5 on."""
    return (-w + 0 * (0.5 - w).sqrt()) * x.mean()


@pytest.mark.parametrize("options", [{}, {"max_eval": 2}, WOLFE, {"max_iter": 200, **WOLFE}])
def test_a_search_that_ends_in_nan_is_not_finite(options):
    step = sf.make_step(cliff, optim.lbfgs(**options))
    first = step.init(torch.zeros(()))
    state, metrics = step(first, t(1))
    assert metrics["skipped"] and not metrics["finite"]
    assert_same(trained(state), trained(first))
    assert sf.explain(step, first, t(1)).cause == "forward"
    unguarded = sf.optimize(step.grads, optim.lbfgs(**options))
    assert not unguarded(first, t(1))[1]["finite"]


def test_a_search_may_back_away_from_an_infinite_loss():
    def loss_fn(model, x):
        return (model.w - 0.2).square().sum() + (model.w * x).exp().sum() * 1e-38

    model, batches = Net(None, w=nn.Parameter(torch.zeros(1))), [t(250)]
    assert loss_fn(Net(None, w=nn.Parameter(t(0.4))), batches[0]).isinf()  # the first trial
    step = sf.make_step(loss_fn, optim.lbfgs(**WOLFE))
    state, metrics = step(step.init(model), batches[0])
    assert metrics["applied"]
    assert_holds(state, lbfgs_loop(model, loss_fn, batches, **WOLFE)[0], **EXACT)


def test_dropping_the_data_does_not_count_as_progress():
    grads = sf.accumulate(sf.drop_nonfinite(sf.grad(lambda w, x: 5 + cliff(w, x))))
    step = sf.skip_nonfinite(sf.optimize(grads, optim.lbfgs(**WOLFE)))
    assert step(step.init(torch.zeros(())), t(1))[0].params <= 0.5


def test_fit_redraws_once_for_all_evaluations():
    grads = sf.accumulate(sf.drop_nonfinite(sf.grad(lambda w, x: (w - x).square().mean())))
    step, data = sf.optimize(grads, optim.lbfgs()), [t(torch.nan), t(3), t(100), t(200)]
    state, _ = sf.fit(step, step.init(t(0)), data, max_updates=1, redraws=2, progress=False)
    assert_near(state.params, t(3))


def test_fit_resumes_bit_for_bit(tmp_path):
    model, batches = mlp(), [pairs(8) for _ in range(4)]
    step = sf.make_step(mse, optim.lbfgs(**SHORT))
    for updates in (2, 4):
        options = {"max_updates": updates, "checkpoint_dir": tmp_path, "progress": False}
        state, _ = sf.fit(step, step.init(model), batches, **options)
    assert_holds(state, lbfgs_loop(model, mse, batches, **SHORT)[0], **EXACT)


def test_a_checkpoint_does_not_depend_on_the_order_of_the_parameters(tmp_path):
    step = sf.make_step(lambda m, x: ((m["a"] * m["b"] - x) ** 4).mean(), optim.lbfgs(**SHORT))
    model, x = {"a": torch.randn(3).double(), "b": torch.randn(3).double()}, t(1, 2, 3)
    state, _ = step(step.init(model), x)
    sf.save(state, tmp_path)
    loaded = sf.load(tmp_path, step.init(dict(reversed(model.items()))))
    assert_near(step(loaded, x)[0].params, step(state, x)[0].params)


def test_a_loss_that_differentiates_by_its_input():
    def loss_fn(model, x):
        x = x.detach().requires_grad_()
        (slope,) = torch.autograd.grad(model(x).sum(), x, create_graph=True)
        return (slope - x).square().mean() + model(x).square().mean()

    model, batches = mlp(), [pairs(8)[0]] * 2
    step = sf.make_step(loss_fn, optim.lbfgs(**SHORT))
    state, _ = run(step, step.init(model), batches)
    assert_holds(state, lbfgs_loop(model, loss_fn, batches, **SHORT)[0], **EXACT)


@on("eager", seldom=["aot_eager"])
def test_it_keeps_the_laws(backend):
    step = sf.make_step(mse, optim.lbfgs(**SHORT), microbatches=2)
    testing.check_step(step, mlp(nn.Dropout(0.2)).double(), [doubles(5)], backend=backend)


@pytest.mark.compile
@pytest.mark.new_dynamo
def test_inside_your_own_compile():
    model, batches = mlp(), [pairs(8)] * 2
    step = sf.make_step(mse, optim.lbfgs(**SHORT))
    state, _ = run(torch.compile(step, backend="eager"), step.init(model), batches)
    assert_holds(state, lbfgs_loop(model, mse, batches, **SHORT)[0], **EXACT)


@pytest.mark.parametrize(
    ("build", "fix"),
    [
        (lambda lbfgs: optim.chain(optim.clip_by_value(1), lbfgs), "alone"),
        (lambda lbfgs: optim.groups({"*": lbfgs}), "alone"),
        (lambda lbfgs: optim.groups({"w": optim.sgd()}, default=lbfgs), "alone"),
        (lambda lbfgs: sf.make_step(mse, lbfgs, clip=1.0), "without clip="),
        (lambda lbfgs: sf.vmap(sf.make_step(mse, lbfgs)), "Loop over the states"),
        (lambda lbfgs: sf.accumulate_calls(sf.make_step(mse, lbfgs), 2), r"Use accumulate\(\)"),
        (lambda lbfgs: sf.optimize(sf.shard(sf.grad(mse), "params"), lbfgs), "Use all_reduce"),
        (lambda lbfgs: sf.optimize(sf.add_noise(sf.grad(mse), 1.0), lbfgs), "another optimizer"),
        (lambda lbfgs: lbfgs.update(t(1), lbfgs.init(t(1)), t(1), 0), r"optimize\(grads, lbfgs"),
    ],
)
def test_what_cannot_work_is_refused_with_the_fix(build, fix):
    with pytest.raises(sf.CompositionError, match=rf"(?s)lbfgs\(\).*{fix}"):
        build(optim.lbfgs())


def test_the_step_cannot_be_differentiated():
    step = sf.make_step(lambda w, x: (w - x).square().mean(), optim.lbfgs())
    state = step.init(torch.zeros(()))
    for attempt in (
        lambda: step(state, t(1).requires_grad_()),
        lambda: step(copy.deepcopy(state).replace(params=torch.ones(()).requires_grad_()), t(1)),
        lambda: torch.func.grad(lambda x: step(state, x)[0].params)(t(1)),
        lambda: torch.func.vmap(lambda x: step(state, x)[0].params)(torch.ones(2, 1)),
    ):
        with pytest.raises(sf.CompositionError, match="cannot be differentiated or vmapped"):
            attempt()
    with torch.no_grad():
        assert step(state, t(1).requires_grad_())[0].params == 1


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("lr", -1),
        ("max_iter", 0),
        ("max_eval", 1.5),
        ("tolerance_grad", -1),
        ("tolerance_change", None),
        ("history_size", 0),
        ("line_search_fn", "wolfe"),
    ],
)
def test_a_bad_argument_is_named(name, value):
    with pytest.raises(sf.ArgumentError, match=f"^{name} must"):
        optim.lbfgs(**{name: value})
