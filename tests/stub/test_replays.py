"""CUDA graphs, with torch's own allocator and capture."""

import operator
import random

import pytest
import torch
from torch import nn
from torch.nn.attention import SDPBackend, sdpa_kernel

import stepfn as sf
from counts import CUDNN_SHAPES, allocated, counted, free_memory, peak_during
from stepfn import optim, testing
from stepfn.compat import torch_private
from stepfn.testing._on_device import device_checks
from stepfn_backends.cuda_graphs import captures, recorder
from support import library, mse, run
from zoo import mlp, pairs

pytestmark = pytest.mark.usefixtures("without_triton")


def zeros(*shape, dtype=None):
    return torch.zeros(shape, dtype=dtype, device="cuda")


def square(model, x):
    return sf.Loss(model(x).float().square().sum(), len(x))


def compiled(step, donate=True):
    return sf.compile(step, donate=donate, verify=False)


def warm(loss_fn, model, batch, optimizer=None, donate=True, **options):
    """A step that has been captured, and its state."""
    step = compiled(sf.make_step(loss_fn, optimizer or optim.sgd(0.1), **options), donate)
    with counted() as counts:
        state, _ = run(step, step.init(model.cuda()), [batch] * 3)
    assert counts.replays == 1, sf.compile_report(step)
    return step, state


def held():
    """In MiB, with nothing cached, and without cuBLAS's workspaces."""
    allocated()
    torch.cuda.empty_cache()
    blocks = [block for segment in torch.cuda.memory_snapshot() for block in segment["blocks"]]
    sizes = [block["size"] / 2**20 for block in blocks if block["state"] != "inactive"]
    return sum(size for size in sizes if size != 32)


def test_the_stub_sees_a_replay_on_freed_memory(dangling):
    dangling.expected = 1
    source, target, graph = zeros(2**23), zeros(2**23), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        target.copy_(source)
    del source
    held()
    graph.replay()


@pytest.mark.parametrize("most", [captures._MOST_GRAPHS, 8])
def test_batches_of_many_lengths(most, monkeypatch):
    """With few graphs, they make room for each other as the lengths drift."""
    monkeypatch.setattr(captures, "_MOST_GRAPHS", most)
    step = compiled(sf.make_step(square, optim.sgd(0.1), precision="bf16"))
    state, rng = step.init(nn.Linear(256, 256).cuda()), random.Random(0)
    means = [30] * 1500 if most > 8 else [30] * 300 + [60] * 500
    with counted() as counts:
        for mean in means:
            state, _ = step(state, zeros(4, 8 * max(2, round(rng.gauss(mean, 8))), 256))
    assert counts.replays >= 0.9 * 1500 if most > 8 else 8 < counts.captures < 30
    assert len([*step.chosen[state.device].backend._captures]) == 2  # traces


def test_graphs_outlive_those_of_another_step_and_of_torch_compile():
    (step, state), other = (warm(square, nn.Linear(64, 64), zeros(64, 64)) for _ in range(2))
    del other
    torch._C._cuda_clearCublasWorkspaces()  # as mode="reduce-overhead" does
    held()
    with counted() as counts:
        step(state, zeros(64, 64))
    assert (counts.replays, counts.dangling) == (1, 0)


def test_a_graph_of_the_users_outlives_ours():
    x, side, own = zeros(64, 64), torch.cuda.Stream(), torch.cuda.CUDAGraph()
    with torch.cuda.stream(side):
        x @ x
    with torch.cuda.graph(own, stream=side):
        x @ x
    warm(square, nn.Linear(64, 64), x)
    held()
    with counted() as counts:
        own.replay()
    assert (counts.replays, counts.dangling) == (1, 0)


def test_a_teacher_that_has_left_the_device_and_come_back():
    teacher, x = nn.Linear(2048, 2048).cuda().requires_grad_(False), zeros(8, 2048)
    step, state = warm(lambda m, x: square(m, teacher(x)), nn.Linear(2048, 2), x)
    teacher.cpu()
    held()
    teacher.cuda()
    with counted() as counts:
        step(state, x)
    assert (counts.captures, counts.replays) == (1, 1)


@pytest.mark.parametrize(
    "name", ["cuda.matmul.allow_tf32", "cudnn.allow_tf32", "cudnn.deterministic"]
)
def test_a_global_setting_gets_a_graph_of_its_own(name):
    step, state = warm(square, nn.Linear(4, 4), x := zeros(2, 4))
    path, _, key = name.rpartition(".")
    owner = operator.attrgetter(path)(torch.backends)
    setattr(owner, key, not getattr(owner, key))
    try:
        with counted() as counts:
            run(step, state, [x] * 3)
    finally:
        setattr(owner, key, not getattr(owner, key))
    assert (counts.captures, counts.replays) == (1, 1)


def test_the_choice_of_attention_is_followed():
    def attend(model, x):
        return sf.Loss(nn.functional.scaled_dot_product_attention(model(x), x, x).sum(), 1)

    with sdpa_kernel(SDPBackend.MATH):
        step, state = warm(attend, nn.Linear(64, 64), x := zeros(2, 2, 128, 64), precision="bf16")
    CUDNN_SHAPES.clear()
    with sdpa_kernel(SDPBackend.CUDNN_ATTENTION):
        step(state, x)
    assert {x.shape} == CUDNN_SHAPES


@pytest.mark.parametrize(
    "name", ["bool", "uint16", "uint32", "uint64", "float8_e4m3fn", "complex64", "bfloat16"]
)
def test_a_batch_of_any_dtype(name):
    def loss_fn(model, pair):
        return square(model, sum(x.view(torch.uint8).float().sum(1, keepdim=True) for x in pair))

    warm(loss_fn, nn.Linear(1, 1), [zeros(4, 8, dtype=getattr(torch, name)) for _ in range(2)])


def test_a_quantized_base_is_captured():
    ao = library("torchao.quantization")
    model = nn.Sequential(nn.Linear(2048, 2048), nn.Linear(2048, 2)).cuda()
    ao.quantize_(model[0].requires_grad_(False), ao.Int8WeightOnlyConfig())
    step, state = warm(square, model, x := zeros(8, 2048))
    ao.quantize_(other := nn.Linear(2048, 2048).cuda(), ao.Int8WeightOnlyConfig())
    state = state.replace(buffers={**state.buffers, "0.weight": other.weight.requires_grad_(False)})
    with counted() as counts:
        run(step, state, [x] * 3)
    assert counts.captures == 1


def test_a_wait_is_blamed_on_the_line_that_has_it_or_on_none():
    def loss_fn(model, x):
        return sf.Loss(model(x).sum(), 1, {"rows": sf.Concat(torch.ones(2))})

    step = compiled(sf.make_step(loss_fn, optim.sgd(0.1)))
    with pytest.warns(sf.StepfnWarning, match="to read a tensor or to send one, so it runs"):
        run(step, step.init(nn.Linear(4, 4).cuda()), [zeros(2, 4)] * 3)


def test_a_capture_that_cuda_refuses_leaves_nothing_behind():
    def waiting(inner, state, batch):
        result = inner(state, batch)
        if not torch.compiler.is_compiling():  # Some releases would refuse to trace it.
            torch.cuda.synchronize()
        return result

    model, x = nn.Sequential(nn.Linear(2048, 2048), nn.Dropout()).cuda(), zeros(4096, 2048)
    warm(square, model, x)
    before = held(), torch.cuda.memory_reserved()
    step = compiled(sf.wrap(sf.make_step(square, optim.sgd(0.1)), waiting))
    with pytest.warns(sf.StepfnWarning, match="a capturing stream was waited for"):
        run(step, step.init(model), [x] * 4)
    assert torch.cuda.current_stream() == torch.cuda.default_stream()
    assert held() - before[0] < 1 and torch.cuda.memory_reserved() - before[1] < 2**23
    warm(square, model, x)


def test_a_graph_that_leaves_no_memory_is_dropped():
    step, x = compiled(sf.make_step(square, optim.sgd(0.1))), zeros(2**16, 8)
    state = [step.init(nn.Linear(8, 1024).cuda())]
    peak = peak_during(lambda: state.append(step(state.pop(), x)[0]))
    with free_memory(int(1.6 * peak) >> 20), counted() as counts:
        run(step, state.pop(), [x] * 4)
    assert counts.replays == 0 and "no memory" in sf.compile_report(step).staged[0]


def test_the_graphs_give_way_to_a_call_that_needs_their_memory():
    step, state = warm(square, nn.Linear(8, 1024), zeros(2**16, 8))
    with free_memory(100), pytest.raises(torch.OutOfMemoryError):
        step(state, zeros(2**18, 8))
    with counted() as counts:  # That batch was at fault, and not the graphs.
        state, _ = run(step, state, [zeros(2**16, 8)] * 4)
    with free_memory(100):
        step(state, zeros(2**15, 8))
    assert counts.captures == 1 and "out of memory" in sf.compile_report(step).staged[-1]


def wide():
    """A model of about a MiB, which is the unit of these tests, and a batch for it."""
    warm(square, nn.Linear(4, 4), zeros(2, 4))  # for cuBLAS's workspaces
    return nn.Linear(512, 511).cuda(), zeros(2, 512)


@pytest.mark.parametrize("donate", [False, True])
def test_a_dropped_step_frees_its_memory(donate):
    model, x = wide()
    before = held(), torch.cuda.memory_reserved()
    warm(square, model, x, optim.adamw(), donate)
    assert held() - before[0] < 0.1 and torch.cuda.memory_reserved() <= before[1] + 2**21


def test_graphs_keep_no_old_state_alive():
    step, state = warm(square, *wide(), optim.adamw())
    before = held()
    with counted() as counts:
        for _ in range(10):
            run(step, state.clone(), [zeros(2, 512)] * 4)
    assert counts.replays == 40 and held() - before < 0.1


def test_without_donation_a_graph_holds_one_copy_of_the_state():
    model, x = wide()
    before = held()
    step, state = warm(square, model, x, optim.adamw(), donate=False)
    assert held() - before < 6.2
    assert peak_during(lambda: step(state, x)) < 3.1 * 2**20


def test_the_launches_of_a_replay_do_not_grow_with_the_model():
    def launches(depth):
        model, batch = mlp(*[nn.BatchNorm1d(5) for _ in range(depth)]), [x.cuda() for x in pairs()]
        step, state = warm(mse, model, batch, optim.adamw())
        with counted() as counts:
            step(state, batch)
        return counts.launches

    assert launches(1) == launches(6) <= 9


def passes(word):
    (check,) = [x for name, x in device_checks(torch.device("cuda", 0)) if word in name]
    try:
        check()
    except (testing.LawError, NotImplementedError):
        return False
    return True


def test_the_check_catches_a_workspace_that_goes_with_a_graph(monkeypatch):
    """As torch 2.13 and 2.14 would free it."""

    def record(self, work, usual=recorder.Recorder.record):
        launch, result = usual(self, work)
        workspace = zeros(2**23)
        return lambda: (launch(), workspace), result

    assert passes("Dropping a graph")
    monkeypatch.setattr(recorder.Recorder, "record", record)
    assert not passes("Dropping a graph")


def test_the_check_catches_a_dtype_that_cannot_be_copied(monkeypatch):
    def copy_all(targets, sources):
        if targets[0].dtype == torch.uint16:  # which newer releases have learnt
            raise NotImplementedError
        torch._foreach_copy_(targets, sources)

    assert passes("rare dtypes")
    monkeypatch.setattr(torch_private, "copy_all", copy_all)
    assert not passes("rare dtypes")


def test_the_check_catches_cudnn_in_trimmed_passes(monkeypatch):
    assert passes("Trimmed")
    monkeypatch.setattr(torch.backends.cuda, "enable_cudnn_sdp", lambda _: None)
    assert not passes("Trimmed")
