"""Adagrad, RMSprop, Lion, Adafactor, Muon and clipping by value, against plain PyTorch."""

import inspect

import pytest
import torch
from torch.utils._pytree import tree_map

import stepfn as sf
from optim_support import Lion, assert_follows, loss_fn, problem
from stepfn import optim
from support import assert_near, assert_same, on, run, values

THEIRS = {
    optim.adagrad: torch.optim.Adagrad,
    optim.rmsprop: torch.optim.RMSprop,
    optim.lion: Lion,
    optim.adafactor: torch.optim.Adafactor,
    optim.muon: torch.optim.Muon,
}
VARIANTS = [
    (optim.adagrad, {"lr": 0.1, "lr_decay": 0.1, "weight_decay": 0.1, "eps": 0.0}),
    (optim.adagrad, {"initial_accumulator_value": 0.5, "maximize": True}),
    (optim.rmsprop, {"alpha": 0.9, "eps": 0.0, "weight_decay": 0.1, "momentum": 0.5}),
    (optim.rmsprop, {"lr": 0.001, "centered": True, "maximize": True}),
    (optim.lion, {"lr": 0.01, "betas": (0.5, 0.8), "weight_decay": 0.3}),
    (optim.adafactor, {"lr": 0.3, "beta2_decay": -0.5, "d": 1.2, "weight_decay": 0.1}),
    (optim.adafactor, {"eps": (0.3, 0.4), "maximize": True}),
    (optim.adafactor, {"eps": (0.0, 0.0)}),
    (optim.muon, {"lr": 0.02, "nesterov": False, "adjust_lr_fn": "match_rms_adamw"}),
    (optim.muon, {"momentum": 0.5, "ns_coefficients": (1.5, -0.5, 0), "ns_steps": 3, "eps": 2}),
]
each_optimizer = pytest.mark.parametrize("ours", THEIRS)
each_variant = pytest.mark.parametrize(("ours", "options"), [(o, {}) for o in THEIRS] + VARIANTS)


@each_optimizer
def test_the_signature_is_torchs(ours):
    def arguments(function):
        left_out = {"params", "foreach", "fused", "capturable", "differentiable"}
        parameters = inspect.signature(function).parameters.values()
        return [(p.name, p.default) for p in parameters if p.name not in left_out]

    assert arguments(ours) == [*arguments(THEIRS[ours]), ("mask", None)]


@each_variant
@on("blind")
@pytest.mark.slow
def test_100_steps_match_torch(ours, options, backend):
    model, batches = problem(bias=ours is not optim.muon)
    state = assert_follows(
        ours(**options), lambda m: THEIRS[ours](m.parameters(), **options), model, batches, backend
    )
    for packed in (state._params, *state._opt_state.values()):
        if hasattr(packed, "buffers") and not packed.scalars:
            assert_same(packed.buffers, packed.refill(packed.leaves()).buffers)  # zero padding


@each_variant
@pytest.mark.parametrize("dtype", [torch.float64, torch.complex128])
def test_an_optimizer_works_alone_on_plain_trees(ours, options, dtype):
    shapes = [(4, 3), (1, 2)] if ours is optim.muon else [(), (3,), (2, 3, 4)]
    optimizer, params = ours(**options), [torch.randn(shape, dtype=dtype) for shape in shapes]
    if dtype.is_complex and ours in (optim.adafactor, optim.muon):
        with pytest.raises(sf.ArgumentError, match=r"'0' is complex.*groups"):
            optimizer.init(params)
        return

    def real(tensor):
        return (torch.view_as_real(tensor) if dtype.is_complex else tensor).clone()

    twins = [real(p).requires_grad_() for p in params]
    opt_state, reference = optimizer.init(params), THEIRS[ours](twins, **options)
    for count in range(5):
        grads = [torch.randn_like(p) for p in params]
        before = values((grads, opt_state, params))
        updates, new_state = optimizer.update(grads, opt_state, params, torch.tensor(count))
        assert_same(values((grads, opt_state, params)), before)
        params, opt_state = tree_map(torch.add, params, updates), new_state
        for twin, grad in zip(twins, grads, strict=True):
            twin.grad = real(grad)
        reference.step()
    assert_near(list(map(real, params)), twins)


@each_optimizer
@pytest.mark.filterwarnings("ignore:Some trained parameters are")
def test_half_precision_weights_keep_their_dtype_and_get_a_wide_state(ours):
    model, batches = problem(torch.bfloat16, steps=3, bias=False)
    step = sf.make_step(loss_fn, ours(optim.warmup(0.1, 2)))
    state, history = run(step, step.init(model), batches)
    assert [m["lr"].item() for m in history] == [0.05, 0.1, 0.1]
    assert {x.dtype for x in state.params.values()} == {torch.bfloat16}
    assert {x.dtype for x in values(state.opt_state).values()} <= {torch.float32, torch.int64}


@each_optimizer
def test_vmap(ours):
    step, (_, batches) = sf.make_step(loss_fn, ours(0.01)), problem(steps=3)
    states = [step.init(problem(bias=False)[0]) for _ in range(2)]
    stacked = tree_map(lambda *xs: torch.stack(xs), *states)
    found, _ = torch.func.vmap(lambda state: run(step, state, batches))(stacked)
    expected = tree_map(lambda *xs: torch.stack(xs), *(run(step, s, batches)[0] for s in states))
    # Under vmap, torch rounds the product in a bf16 addmm before it adds.
    assert_near(found, expected, **({"rtol": 0, "atol": 3e-3} if ours is optim.muon else {}))


@each_optimizer
@pytest.mark.parametrize("x", [torch.zeros(2, 2), torch.tensor([[0.0, 0.0], [1.0, 0.0]])])
def test_a_zero_gradient_can_be_differentiated(ours, x):
    def trained(x, lr):
        step = sf.make_step(lambda w, x: (w * x).sum(), ours(lr))
        return run(step, step.init(torch.zeros(2, 2)), [x, x])[0].params.sum()

    slopes = torch.func.grad(trained, (0, 1))(x, torch.tensor(0.01))
    assert all(slope.isfinite().all() for slope in slopes)
    assert slopes[1] < 0 if x.any() else slopes[1] == 0


def test_centered_rmsprop_survives_a_steady_gradient():
    step = sf.make_step(lambda w, x: (w * x).sum(), optim.rmsprop(alpha=0.6, centered=True))
    state, _ = run(step, step.init(torch.zeros(100)), [torch.randn(100)] * 50)
    assert state.params.isfinite().all()


def test_lion_does_not_hide_a_nan():
    lion, nan = optim.lion(), torch.tensor(torch.nan)
    assert lion.update(nan, lion.init(nan), torch.zeros(()), 0)[0].isnan()


def test_muon_names_the_parameter_that_is_no_matrix():
    with pytest.raises(sf.ArgumentError, match=r"'main.bias' has shape \(5,\).*groups"):
        sf.make_step(loss_fn, optim.muon()).init(problem()[0])


@on("eager", "blind")
def test_clip_by_value(backend):
    def reference(model):
        adam = torch.optim.Adam(params := list(model.parameters()), 0.01)
        adam.register_step_pre_hook(lambda *_: torch.nn.utils.clip_grad_value_(params, 0.1))
        return adam

    optimizer = optim.chain(optim.clip_by_value(0.1), optim.adam(0.01))
    assert_follows(optimizer, reference, *problem(steps=20), backend)


@each_optimizer
def test_two_descents_are_refused(ours):
    with pytest.raises(sf.CompositionError, match="Keep one"):
        optim.chain(optim.chain(optim.clip_by_value(1), ours()), optim.sgd())


def test_clipping_alone_is_refused():
    with pytest.raises(sf.CompositionError, match="Put an optimizer after"):
        sf.make_step(loss_fn, optim.clip_by_value(1), clip=1)


@pytest.mark.parametrize(
    ("build", "name", "value"),
    [
        *[(ours, name, -1) for ours in THEIRS for name in ("lr", "weight_decay")],
        (optim.adagrad, "initial_accumulator_value", -1),
        (optim.rmsprop, "alpha", 1.5),
        (optim.rmsprop, "centered", 0.9),
        (optim.lion, "betas", 0.9),
        (optim.adafactor, "beta2_decay", 0.8),
        (optim.adafactor, "eps", 1e-8),
        (optim.adafactor, "d", 0.5),
        (optim.muon, "ns_coefficients", (1, 2, "3")),
        (optim.muon, "ns_steps", 2.5),
        (optim.muon, "adjust_lr_fn", "adamw"),
        (optim.clip_by_value, "limit", 0),
    ],
)
def test_a_bad_argument_is_named(build, name, value):
    with pytest.raises(sf.ArgumentError, match=f"^{name} must"):
        build(**{name: value})
