"""What gets compiled and how often, fallbacks, and steps under the user's own transforms."""

import os
import subprocess
import sys

import pytest
import torch
from torch import nn
from torch.utils import _pytree as pytree

import stepfn as sf
from stepfn import optim
from stepfn_backends.inductor import whole_graph
from stepfn_backends.tracing import dynamo
from support import (
    assert_near,
    dot,
    exhaustive,
    graphs_compiled,
    if_exhaustive,
    mse,
    on,
    run,
    t,
    weight,
)
from zoo import ZOO, mlp, pairs

pytestmark = pytest.mark.compile


@pytest.fixture
def graphs(monkeypatch):
    """The size of each graph that the backend compiles."""
    sizes, compile_graph = [], dynamo.compile_graph

    def record(compiler, graph, *args):
        sizes.append(len(graph.graph.nodes))
        return compile_graph(compiler, graph, *args)

    monkeypatch.setattr(dynamo, "compile_graph", record)
    return sizes


def train(backend, model, batches, **options):
    step = sf.make_step(mse, optim.adamw(0.01), clip=1.0, **options)
    step = sf.compile(step, backend, donate=True)
    return run(step, step.init(model, seed=0), batches)


@on("aot_eager")
def test_graphs_do_not_grow_with_microbatches_nor_the_update_with_tensors(backend, graphs):
    def compiled(depth, microbatches):
        graphs.clear()
        model = mlp(*(nn.Linear(5, 5) for _ in range(depth)))
        batch = torch.randn(2 * microbatches, 4), torch.randn(2 * microbatches, 2)
        train(backend, model, [batch] * 2, microbatches=microbatches)
        return list(graphs)

    loss, update = compiled(depth=1, microbatches=1)
    assert compiled(depth=1, microbatches=32) == [loss, update]
    assert compiled(depth=30, microbatches=1)[1:] == [update]


@on("aot_eager", "recorded")
def test_changing_shapes_need_few_graphs(backend):
    model = mlp()
    batches = [(torch.randn(n, 4), torch.randn(n, 2)) for n in (8, 3, 8, *range(2, 20), 8)]
    step = sf.compile(sf.make_step(mse, optim.adamw(0.01), clip=1.0), backend, donate=True)
    assert_near(run(step, step.init(model, seed=0), batches), train("eager", model, batches))
    report = sf.compile_report(step)
    # The update, two fixed shapes and one for all others. Recorded, one more for the other shapes.
    assert report.graphs == (5 if report.staged else 4)


@on("aot_eager")
def test_every_model_of_many_is_compiled(backend, graphs):
    step = sf.compile(sf.make_step(mse, optim.sgd(0.1)), backend)
    for slope in range(10):
        step(step.init(mlp(nn.LeakyReLU(slope / 10))), pairs())
    assert len(graphs) == 11
    step(step.init(mlp(nn.LeakyReLU(0.9))), pairs())
    assert len(graphs) == 11


@on("aot_eager")
def test_an_error_in_the_users_code_shows_as_itself_and_costs_no_speed(backend, graphs):
    step = sf.compile(sf.make_step(mse, optim.sgd(0.1)), backend, donate=True)
    state, (x, y) = step.init(mlp()), pairs()
    with pytest.raises(RuntimeError, match="shapes cannot be multiplied"):
        step(state, (x[:, :3], y))
    state, _ = step(state, (x, y))
    assert state.counters.updates == 1 and len(graphs) == 2


@on("aot_eager", "staged")
def test_python_values_that_the_loss_or_the_model_reads_are_not_baked_in(backend):
    gains = {"loss": 1.0, "model": 1.0}
    model = nn.Linear(1, 1, bias=False)
    model.register_forward_hook(lambda module, inputs, output: output * gains["model"])
    step = sf.make_step(lambda m, x: m(x).mean() * gains["loss"], optim.sgd(1.0))
    step, norms = sf.compile(step, backend), []
    state = step.init(model)
    for change in ({}, {"loss": 2.0}, {"model": 3.0}):
        gains.update(change)
        norms.append(step(state, t(1)[None])[1]["grad_norm"])
    assert norms == [1, 2, 6]


@on("aot_eager")
def test_an_ordinary_loss_and_its_gradient_are_one_graph(backend):
    if not dynamo.CAN_TRACE_AUTOGRAD:
        pytest.skip("needs torch 2.13")
    step = sf.make_step(mse, optim.sgd(0.1), precision="bf16")
    step = sf.compile(step, backend)
    state, _ = step(step.init(mlp(nn.BatchNorm1d(5), nn.Dropout())), pairs())
    with torch.profiler.profile() as profile:
        step(state, pairs())
    assert not any("CompiledFunctionBackward" in event.name for event in profile.events())


@pytest.fixture
def guards(monkeypatch):
    """How many guards each stage keeps, in the order in which they are compiled."""
    counts, torch_compile = [], torch.compile

    def counting_compile(stage, options, **settings):
        def count(entries):
            kept = options["guard_filter_fn"](entries)
            counts.append(sum(kept))
            return kept

        return torch_compile(stage, options={**options, "guard_filter_fn": count}, **settings)

    monkeypatch.setattr(torch, "compile", counting_compile)
    return counts


@pytest.mark.skipif(not torch.__version__.startswith("2.13."), reason="the counts are torch 2.13's")
@on("aot_eager")
def test_each_stage_keeps_few_guards(backend, guards):
    """Every call checks them. Each limit is about a twentieth above the count."""
    grads = sf.grad(mse)
    step = sf.ema(sf.optimize(grads, optim.adamw(0.1)), 0.9)
    step = sf.compile(step, backend, donate=True)
    state, _ = step(step.init(mlp(nn.BatchNorm1d(5))), pairs())
    sf.compile(sf.eval_step(grads), backend)(state, pairs())
    limits = {"loss and gradient": 228, "update": 124, "average": 27, "loss": 159}
    found = dict(zip(limits, guards, strict=True))
    assert all(found[stage] <= limits[stage] for stage in limits), found


@pytest.mark.new_dynamo
@on("aot_eager")
@pytest.mark.parametrize("make_model", [lambda: mlp(nn.BatchNorm1d(5)), weight])
def test_a_plain_step_is_fused(backend, make_model, monkeypatch):
    """Its loss is compiled with the gradient, and so returns nothing for autograd to follow."""
    attached, compile_graph = [], dynamo.compile_graph

    def record(compiler, graph, *args):
        attached.append(any(map(dynamo.carries_gradient, graph.graph.output_node().args[0])))
        return compile_graph(compiler, graph, *args)

    monkeypatch.setattr(dynamo, "compile_graph", record)
    model = make_model()
    loss_fn, batch = (mse, pairs()) if isinstance(model, nn.Module) else (dot, t(1, 2))
    step = sf.compile(sf.make_step(loss_fn, optim.adamw(0.1), clip=1.0), backend, donate=True)
    run(step, step.init(model), [batch] * 3)
    assert attached == [False, False]  # the loss with its gradient, and the update
    assert sf.compile_report(step).fallbacks == ()


@on("aot_eager")
def test_python_side_effects_happen_once_per_microbatch(backend):
    calls = []
    step = sf.make_step(lambda m, x: calls.append(1) or dot(m, x), optim.sgd(1.0), microbatches=2)
    run(sf.compile(step, backend), step.init(weight()), [t(1, 2)] * 3)
    assert len(calls) == 6


def test_a_compiler_failure_is_an_error_by_name_and_one_warning_under_auto(monkeypatch):
    def fail(*args):
        raise NotImplementedError("no such kernel")

    monkeypatch.setattr(dynamo, "compile_graph", fail)
    monkeypatch.setattr(whole_graph, "kernels_for", fail)
    plain = sf.make_step(dot, optim.sgd(1.0))
    state = plain.init(weight())
    with pytest.raises(sf.BackendError, match="no such kernel"):
        sf.compile(plain, "inductor", donate=True)(state, t(1))
    with pytest.warns(sf.StepfnWarning, match="no such kernel") as caught:
        state, _ = run(sf.compile(plain, donate=True), state, [t(1)] * 3)
    assert state.params["w"] == -3
    assert sum(w.category is sf.StepfnWarning for w in caught) == 1


WITHOUT_A_COMPILER = """
import torch, stepfn as sf
step = sf.make_step(lambda w, x: (w * x).mean(), sf.optim.sgd(1.0))
auto, state = sf.compile(step, donate=True), step.init(torch.zeros(()))
for _ in range(3):
    state, _ = auto(state, torch.ones(2))
print(state.params.item())
sf.compile(step, "inductor")(state, torch.ones(2))
"""


def test_without_a_cxx_compiler():
    command = [sys.executable, "-W", "always", "-c", WITHOUT_A_COMPILER]
    result = subprocess.run(
        command, env={**os.environ, "CXX": "no-such-compiler"}, capture_output=True, text=True
    )
    assert result.stdout == "-3.0\n"
    assert result.stderr.count("StepfnWarning") == 1
    assert "BackendError: The inductor backend cannot run on cpu: no C++ compiler" in result.stderr


def test_cuda_graphs_need_cuda():
    step = sf.compile(sf.make_step(dot, optim.sgd(1.0)), "cuda_graphs")
    with pytest.raises(sf.BackendError, match="needs a CUDA device"):
        step(step.init(weight()), t(1))


@pytest.mark.parametrize(
    ("name", "compiler", "options"),
    [
        ("frozen_and_unused", "inductor", {"clip": 1.0}),
        *if_exhaustive(("batch_norm", "aot_eager", {"microbatches": 2})),
        ("tied", "aot_eager", {"precision": "fp16"}),
    ],
)
def test_the_users_own_compiled_loop(name, compiler, options):
    torch.compiler.reset()  # or Dynamo would take the three cases for one with changing shapes
    model, loss_fn, make_batch = ZOO[name]()
    optimizer = optim.adamw(optim.warmup(0.01, 3), eps=1e-3, weight_decay=1, mask=lambda n: True)
    plain, batches = sf.make_step(loss_fn, optimizer, **options), [make_batch(), make_batch()]
    step = sf.compile(plain, donate=True)
    loop = torch.compile(lambda s, b: run(step, s, b), fullgraph=True, backend=compiler)
    state, history = loop(step.init(model, seed=0), batches)
    graphs = graphs_compiled()
    state, more = loop(state, batches)
    assert graphs_compiled() == graphs
    tolerances = {"rtol": 1e-3, "atol": 1e-4, "equal_nan": True}
    assert_near(
        (state, history + more), run(plain, plain.init(model, seed=0), batches * 2), **tolerances
    )


def test_the_users_own_compiled_loop_with_wraps_and_evaluation():
    def double(inner, state, batch):
        with sf.seeded(state, "unused"):
            grads = inner(state.replace(params=state.params), batch)
        return grads.replace(sums={name: 2 * g for name, g in grads.sums.items()})

    step = sf.optimize(sf.wrap(sf.accumulate(sf.grad(dot)), double), optim.sgd(1.0))
    evaluation = sf.eval_step(step.grads)

    @torch.compile(fullgraph=True, backend="aot_eager")
    def loop(state, a, b):
        state, _ = step(state, sf.Microbatches([a, b]))
        return evaluation(state, a)[1]["loss"]

    assert loop(step.init(weight()), t(4), t(0, 0, 0)) == -8


@pytest.mark.new_dynamo
@exhaustive
def test_the_users_own_compile_with_a_graph_break():
    model, loss_fn, make_batch = ZOO["graph_break"]()
    step, batches = sf.make_step(loss_fn, optim.adamw(0.1, eps=1e-3)), [make_batch()] * 2
    expected, state = run(step, step.init(model, seed=0), batches), step.init(model, seed=0)
    assert_near(torch.compile(run, backend="aot_eager")(step, state, batches), expected)


@pytest.mark.new_dynamo
def test_the_users_own_compile_with_a_loss_that_branches_on_a_value():
    def loss_fn(model, x):
        y = model(x)
        return y.sum() if y.sum() > 0 else 3 * y.sum()

    torch.compiler.reset()  # or Dynamo may have given up on our functions in an earlier test
    step = sf.make_step(loss_fn, optim.sgd(1.0))
    compiled = torch.compile(step, backend="eager")
    nn.init.constant_((model := nn.Linear(1, 1, bias=False)).weight, 5)
    assert run(compiled, step.init(model), [t(1), t(-2)])[0].params["weight"] == 5 - 1 + 6


@pytest.mark.new_dynamo
@pytest.mark.parametrize("name", ["gradient_penalty", "checkpointed"])
def test_a_model_that_the_users_own_compile_cannot_run_is_an_error(name):
    model, loss_fn, make_batch = ZOO[name]()
    step = sf.make_step(loss_fn, optim.sgd(0.1))
    compiled = torch.compile(lambda s, b: step(s, b), backend="aot_eager")
    try:
        with pytest.raises(RuntimeError, match=r"functorch|torch\.func"):
            compiled(step.init(model), make_batch())
    finally:
        torch._C._autograd._saved_tensors_hooks_enable()  # which a failed trace leaves off


def square(model, x):
    return (model["w"] * x).square().mean()


def two_steps(w, x, lr, backend):
    """w * (1 - 2 lr x^2)^2."""
    step = sf.compile(sf.make_step(square, optim.sgd(lr), microbatches=2), backend)
    state = step.init(weight()).replace(params={"w": w})
    return run(step, state, [x.expand(2)] * 2)[0].params["w"]


@pytest.mark.parametrize(("index", "slope"), [(0, 0.25), (1, -3.0), (2, -6.0)])
@on("eager", "aot_eager")
def test_an_input_that_requires_grad_stays_attached(backend, index, slope):
    inputs = [torch.tensor(value) for value in (3.0, 1.0, 0.25)]
    inputs[index].requires_grad_()
    (found,) = torch.autograd.grad(two_steps(*inputs, backend), inputs[index])
    assert found == slope


def test_marking_a_states_own_parameter_is_seen():
    step = sf.make_step(square, optim.sgd(0.25))
    state = step.init(weight(3.0))
    w = state.params["w"].requires_grad_()
    assert torch.autograd.grad(step(state, t(1))[0].params["w"], w)[0] == 0.5


def test_torch_func_differentiates_and_maps_a_step():
    inputs = [torch.tensor(value) for value in (3.0, 1.0, 0.25)]
    assert torch.func.grad(two_steps, (0, 1, 2))(*inputs, "auto") == (0.25, -3, -6)

    step, batch = sf.make_step(mse, optim.adam(0.1, eps=1e-3), clip=1.0), pairs()
    states = [step.init(mlp(nn.BatchNorm1d(5))) for _ in range(3)]
    stacked = pytree.tree_map(lambda *leaves: torch.stack(leaves), *states)
    expected = pytree.tree_map(lambda *xs: torch.stack(xs), *(step(s, batch) for s in states))
    assert_near(torch.func.vmap(step, (0, None))(stacked, batch), expected)


@pytest.mark.parametrize("name", ["checkpointed", "custom_function", "gradient_penalty"])
def test_a_model_that_torch_func_cannot_run_is_refused(name):
    model, loss_fn, make_batch = ZOO[name]()
    step = sf.make_step(loss_fn, optim.sgd(0.1))
    state, (x, y) = step.init(model), make_batch()
    with pytest.raises(sf.ModelError, match="do without the transform"):
        torch.func.vmap(lambda x: step(state, (x, y))[1]["loss"])(x[None])
