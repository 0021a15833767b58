"""Stacks of states, against a loop over their members."""

import pytest
import torch
from torch import nn

import stepfn as sf
from stepfn import optim
from support import assert_near, assert_same, dot, mse, on, run, t, values, weight
from zoo import mlp, pairs

STEP = sf.make_step(dot, optim.sgd(1.0))


def scored(model, batch):
    loss = mse(model, batch)
    return sf.Loss.from_mean(
        loss, len(batch[0]), {"worst": sf.Max(loss), "y": sf.Sum(batch[1].sum())}
    )


def rich():
    grads = sf.accumulate(sf.precision(sf.grad(scored), "fp32", sf.DynamicScale(8)), 2)
    optimizer = optim.chain(optim.clip_by_global_norm(1.0), optim.adamw(0.01, eps=1e-3))
    step = sf.skip_spikes(sf.skip_nonfinite(sf.optimize(grads, optimizer)), sigmas=1, window=2)
    return sf.report_norms(sf.ema(sf.prune(step, 0.2), 0.5))


@on("eager", "blind", "aot_eager")
def test_members_have_their_own_weights_data_rates_and_skips(backend):
    step = rich()
    states = [step.init(mlp(nn.BatchNorm1d(5))).with_lr_scale(scale) for scale in (1, 0.5, 3)]
    data = [[pairs() for _ in range(5)] for _ in states]
    data[1][3][0][0, 0] = torch.nan
    together = [tuple(map(torch.stack, zip(*row, strict=True))) for row in zip(*data, strict=True)]

    mapped = sf.compile(sf.vmap(step, shared_batch=False), backend, donate=True)
    stacked, history = run(mapped, sf.stack(states), together)
    assert history[3]["finite"].tolist() == [True, False, True]
    for index, member in enumerate(sf.unstack(stacked)):
        expected, wanted = run(step, states[index], data[index])
        assert_near(member, expected, rtol=1e-4, atol=1e-5)
        assert_near({k: x[index] for k, x in history[-1].items()}, wanted[-1], rtol=1e-4, atol=1e-5)


@on("eager", "inductor")
def test_a_sweep_of_rates_on_a_shared_batch(backend):
    state = sf.stack([STEP.init(weight())] * 3).with_lr_scale([1, 0.5, 0.25])
    state, metrics = sf.compile(sf.vmap(STEP), backend)(state, t(2, 6))
    assert state.params["w"].tolist() == [-4, -2, -1]
    assert metrics["lr"].tolist() == [1, 0.5, 0.25]


@on("eager", "aot_eager")
def test_draws_differ_by_member_step_and_seed_and_repeat(backend):
    step = sf.make_step(lambda w, x: (w * torch.rand(4)).sum() * x.mean(), optim.sgd(1.0))
    mapped = sf.compile(sf.vmap(step), backend)

    def drawn(*seeds):
        state, rows = sf.stack([step.init(torch.zeros(4), seed) for seed in seeds]), []
        for _ in range(4):
            state, _ = mapped(state.replace(params=torch.zeros(2, 4)), t(1))
            rows += map(tuple, state.params.tolist())
        return rows

    before, rows = torch.get_rng_state(), drawn(0, 1)
    assert torch.equal(torch.get_rng_state(), before)
    torch.rand(1)
    assert drawn(0, 1) == rows
    assert len({*rows, *drawn(0, 2)}) == 16


def test_stacking_copies_and_unstacking_restores():
    model = nn.Conv2d(2, 3, 2).to(memory_format=torch.channels_last)
    states = [rich().init(model, seed) for seed in (1, 2)]
    stacked = sf.stack(states)
    assert_same(stacked.params["weight"], torch.stack([model.weight] * 2))
    assert_same(sf.unstack(stacked), states)


def test_a_stack_suits_torch_func_vmap_too():
    stacked = sf.stack([STEP.init(weight(w)) for w in (0.0, 10.0)])
    before = values(stacked)
    state, _ = torch.func.vmap(STEP)(stacked, torch.tensor([[1.0], [3.0]]))
    assert sf.vmap(STEP)(state, t(1))[0].params["w"].tolist() == [-2, 6]
    assert_same(stacked, torch.utils._pytree.tree_map(torch.clone, stacked))
    assert_same(values(stacked), before)


@on("eager", "aot_eager")
def test_an_ensemble_is_evaluated_member_by_member(backend):
    def loss_fn(model, x):
        outputs = model["w"] * x
        return sf.Loss(
            outputs.sum(), len(x), {"all": sf.Concat(outputs), "top": sf.Max(outputs.max())}
        )

    step = sf.derive(sf.eval_step(sf.grad(loss_fn)), lambda m: {"first": m["all"][0]})
    state = sf.stack([step.init(weight(w)) for w in (1.0, -1.0)])
    assert sf.evaluate(sf.compile(sf.vmap(step), backend), state, [t(1), t(2, 6)]) == {
        "loss": [3, -3],
        "weight": [3, 3],
        "all": [[1, 2, 6], [-1, -2, -6]],
        "top": [6, -1],
        "first": [1, -1],
    }


def two(*models):
    return sf.stack([STEP.init(model) for model in models or (weight(), weight())])


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: sf.stack([]), "at least one"),
        (lambda: two(mlp(nn.Tanh()), mlp(nn.ReLU())), "models differ"),
        (lambda: two(weight(), {"w": t(1, 2)}), r"states\[1\].*shape \(2,\)"),
        (lambda: sf.stack([two(), two()]), "a stack already"),
        (lambda: STEP(two(), t(1)), r"vmap\(step\)"),
        (lambda: sf.to_module(two()), "unstack"),
        (lambda: sf.vmap(STEP)(STEP.init(weight()), t(1)), "takes a stack of states"),
        (lambda: sf.vmap(STEP).init(weight()), r"stack\(\[step.init"),
        (lambda: sf.vmap(STEP, shared_batch=False)(two(), t(1, 2, 3)), "each of the 2 members"),
        (lambda: sf.ema(sf.vmap(STEP), 0.9), r"vmap\(ema\(\.\.\.\)\)"),
        (lambda: two().with_lr_scale([1, 2, 3]), "one number or 2"),
        (
            lambda: sf.vmap(sf.make_step(lambda m, x: m["w"] * m["w"].item(), optim.sgd()))(
                two(), t(1)
            ),
            "cannot map this model",
        ),
    ],
)
def test_refusals(build, message):
    with pytest.raises(sf.StepfnError, match=message):
        build()


@on("eager", pytest.param("aot_eager", marks=pytest.mark.new_dynamo))
def test_norm_layers_under_autocast(backend):
    step, batch = sf.make_step(mse, optim.sgd(0.1), precision="bf16"), pairs()
    state = step.init(mlp(nn.LayerNorm(5), nn.BatchNorm1d(5)))
    stacked, _ = sf.compile(sf.vmap(step), backend)(sf.stack([state] * 2), batch)
    assert_near(sf.unstack(stacked)[1], step(state, batch)[0], rtol=0.02, atol=0.005)


def test_fit_resumes_a_stack_to_the_same_bits(tmp_path):
    step, data = rich(), [pairs() for _ in range(4)]
    stacked = sf.stack([step.init(mlp(), seed) for seed in range(3)]).with_lr_scale([1, 2, 3])
    for updates in (2, 4):
        options = {"max_updates": updates, "progress": False}
        state, _ = sf.fit(sf.vmap(step), stacked, data, checkpoint_dir=tmp_path, **options)
    assert_same(state, sf.fit(sf.vmap(step), stacked, data, **options)[0])


def test_the_remedy_for_a_gradient_inside_the_loss_works():
    def by_autograd(model, x):
        slope = torch.autograd.grad(model(x.requires_grad_()).sum(), x, create_graph=True)[0]
        return slope.square().mean()

    def by_func(model, x):
        return torch.func.grad(lambda x: model(x).sum())(x).square().mean()

    refused, step = (sf.make_step(f, optim.sgd(0.1)) for f in (by_autograd, by_func))
    states, x = [step.init(mlp()) for _ in range(2)], pairs()[0]
    with pytest.raises(sf.ModelError, match=r"(?s)vmap\(\).*torch\.func\.grad"):
        sf.vmap(refused)(sf.stack(states), x)
    members = sf.unstack(sf.vmap(step)(sf.stack(states), x)[0])
    assert_near([m.params for m in members], [refused(state, x)[0].params for state in states])
