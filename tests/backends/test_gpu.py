"""What only a GPU can show. Run these alone with `pytest -m gpu`."""

import copy
import warnings

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.utils._pytree import tree_map_only

import padded
import stepfn as sf
from stepfn import optim, testing
from stepfn.comm import group
from stepfn.logits import chunked, kernels
from support import (
    assert_holds,
    assert_near,
    assert_same,
    dot,
    library,
    mse,
    on,
    plain_loop,
    run,
    t,
)
from zoo import ZOO, mlp, pairs

pytestmark = pytest.mark.gpu
every_backend = on("eager", "inductor", "cuda_graphs")


def cuda(batch):
    return batch.to("cuda") if hasattr(batch, "to") else tree_map_only(torch.Tensor, cuda, batch)


def run_without_waiting(step, state, batches):
    torch.cuda.set_sync_debug_mode("error")
    try:
        return run(step, state, batches)
    finally:
        torch.cuda.set_sync_debug_mode("default")


def graphs_of(step):
    return sum(len(chosen.backend._captures._graphs()) for chosen in step.chosen.values())


@pytest.mark.parametrize("name", ZOO)
def test_auto_matches_the_plain_loop(name):
    model, loss_fn, make_batch = ZOO[name]()
    model, batches = model.cuda(), [cuda(make_batch()) for _ in range(6)]
    step = sf.compile(sf.make_step(loss_fn, optim.sgd(0.1, 0.9, weight_decay=0.1)), donate=True)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", sf.StepfnWarning)  # Not all of them can be captured.
        state, _ = run(step, step.init(model), batches)
    expected, _ = plain_loop(
        model, loss_fn, batches, lambda p: torch.optim.SGD(p, 0.1, 0.9, weight_decay=0.1)
    )
    assert_holds(state, expected, rtol=1e-2, atol=1e-3)  # cuDNN computes in TF32


@pytest.mark.parametrize("donate", [False, True])
@pytest.mark.parametrize("precision", ["fp32", "bf16", "fp16"])
@every_backend
def test_a_warm_step_agrees_with_eager_and_never_waits(backend, precision, donate):
    model, batches = mlp(nn.BatchNorm1d(5)).cuda(), [cuda(pairs()) for _ in range(8)]
    batches[5][0][0, 0] = torch.nan
    optimizer = optim.adamw(optim.cosine(0.01, 8), eps=1e-2)
    plain = sf.make_step(mse, optimizer, precision=precision, microbatches=2, clip=1.0)
    step = sf.compile(plain, backend, donate=donate)
    state, _ = run(step, step.init(model), batches[:4])
    state, history = run_without_waiting(step, state, batches[4:])
    assert history[1]["skipped"]
    assert backend != "cuda_graphs" or graphs_of(step) == 1
    tolerance = 1e-4 if precision == "fp32" else 3e-2
    expected, _ = run(plain, plain.init(model), batches)
    assert_near(state.params, expected.params, rtol=tolerance, atol=tolerance)


@every_backend
def test_draws_repeat_and_differ_by_step_and_microbatch(backend):
    def loss_fn(model, slot):
        return sf.Loss((model * slot.T * torch.rand(64, device="cuda")).sum(), 1)

    step = sf.compile(sf.make_step(loss_fn, optim.sgd(1.0), microbatches=2), backend)
    state, slots = step.init(torch.zeros(2, 64, device="cuda")), torch.eye(2, device="cuda")
    before, (first, _) = torch.cuda.get_rng_state(), step(state, slots)
    for _ in range(4):
        assert_same(step(state, slots)[0], first)
    second = step(first, slots)[0].params - first.params
    assert not torch.allclose(*first.params) and not torch.allclose(second, first.params)
    assert torch.equal(torch.cuda.get_rng_state(), before)


def test_a_step_that_logs_to_a_list_is_not_captured():
    seen = []

    def log(inner, state, batch):
        state, metrics = inner(state, batch)
        seen.append(metrics["loss"].item())
        return state, metrics

    step = sf.compile(sf.wrap(sf.make_step(dot, optim.sgd(1.0)), log), donate=True)
    with pytest.warns(sf.StepfnWarning, match="cannot be captured in a CUDA graph: it changes"):
        run(step, step.init({"w": torch.zeros((), device="cuda")}), [t(1).cuda()] * 5)
    assert seen == [0, -1, -2, -3, -4]


def test_changing_shapes():
    model = mlp().cuda()
    batches = [cuda((torch.randn(n, 4), torch.randn(n, 2))) for n in range(2, 14)] * 4
    plain = sf.make_step(mse, optim.sgd(0.01))
    step = sf.compile(plain, "cuda_graphs", donate=True)
    assert_near(*[run(each, each.init(model, seed=0), batches) for each in (step, plain)])
    assert graphs_of(step) == 12


def test_a_batch_left_on_the_host_is_named():
    step = sf.make_step(mse, optim.sgd(0.1))
    with pytest.raises(sf.BatchError, match=r"batch\[0\] is on cpu"):
        step(step.init(mlp().cuda()), pairs())


@pytest.mark.parametrize("what", [None, "optimizer", "params"])
@pytest.mark.parametrize("name", ["eager", "auto"])
@pytest.mark.filterwarnings("ignore:The step cannot be captured")
def test_the_reduction_runs_on_nccl(what, name, tmp_path, monkeypatch):
    """One rank that is made to go through every collective, which must then change nothing."""
    model, batches = mlp(nn.BatchNorm1d(5)).cuda(), [cuda(pairs()), None, cuda(pairs())]
    step = sf.make_step(mse, optim.sgd(0.1))
    expected = run(step, step.init(copy.deepcopy(model)), batches)
    for variable in ("GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME"):
        monkeypatch.setenv(variable, "lo")
    where = "stepfn.combinators.grads.ranks.ranks_of"
    monkeypatch.setattr(where, lambda _: group.RankGroup(dist.group.WORLD))
    grads = sf.all_reduce(sf.grad(mse)) if what is None else sf.shard(sf.grad(mse), what)
    step = sf.compile(sf.skip_nonfinite(sf.optimize(grads, optim.sgd(0.1))), name, donate=True)
    dist.init_process_group("nccl", (tmp_path / "store").as_uri(), world_size=1, rank=0)
    try:
        state, history = run(step, step.init(model), batches)
        assert_holds(expected[0], sf.to_module(state))
        assert_near(history, expected[1])
    finally:
        dist.destroy_process_group()


def test_splitting_under_a_real_memory_cap():
    def loss_fn(model, x):
        return (model["w"] * x.expand(-1, 2**24)).square().mean()  # 64 MiB an example, a few times

    step = sf.optimize(sf.split_on_oom(sf.grad(loss_fn)), optim.sgd(0.25))
    state = step.init({"w": torch.ones((), device="cuda")})
    torch.cuda.empty_cache()
    total = torch.cuda.get_device_properties(0).total_memory
    torch.cuda.set_per_process_memory_fraction((torch.cuda.memory_reserved() + 2**30) / total)
    try:
        state, metrics = step(state, torch.ones(64, 1, device="cuda"))
    finally:
        torch.cuda.set_per_process_memory_fraction(1.0)
    assert metrics["oom_retries"] > 0 and metrics["weight"] == 64
    assert state.params["w"].item() == pytest.approx(0.5, rel=1e-3)


@every_backend
def test_each_backend_passes_its_check(backend):
    testing.check_backend(backend, "cuda")


@every_backend
def test_fit_moves_batches_logs_times_and_resumes_on_the_cpu(backend, tmp_path):
    model, batches = mlp(), [pairs() for _ in range(4)]
    plain = sf.make_step(mse, optim.adam(0.01))
    step, options = sf.compile(plain, backend, donate=True), {"checkpoint_dir": tmp_path}
    first = step.init(copy.deepcopy(model).cuda())
    _, history = sf.fit(
        step, first, batches, max_updates=6, log_every=2, background=True, **options
    )
    assert [record["updates"] for record in history] == [2, 4, 6]
    assert history[0]["peak_device_bytes"] > 0
    state, _ = sf.fit(plain, plain.init(model), batches, max_epochs=2, **options)
    expected, _ = plain_loop(model, mse, batches * 2, lambda p: torch.optim.Adam(p, 0.01))
    assert_holds(state, expected, rtol=1e-3, atol=1e-4)
    timings = sf.fit(step, first, batches, max_updates=6, timing=True)[1].timings
    assert 0 < timings["backward"]["median"] < timings["step"]["p99"]


@pytest.mark.parametrize("name", ["lstm", "mlp"])
def test_as_loss_under_a_scaler_and_forward_match_the_module(name):
    model = (nn.LSTM(4, 2, batch_first=True) if name == "lstm" else mlp()).cuda()
    x, scaler = torch.randn(6, 3, 4, device="cuda"), torch.amp.GradScaler(init_scale=128)

    def predict(model, x):
        return model(x)[0] if name == "lstm" else model(x)

    def loss_fn(model, x):
        return predict(model, x).float().square().mean()

    expected = torch.autograd.grad(loss_fn(model, x), model.parameters())
    with torch.autocast("cuda"):
        loss, _ = sf.as_loss(sf.accumulate(sf.grad(loss_fn), 2))(model, x)
    scaler.scale(loss).backward()
    assert_near([p.grad / 128 for p in model.parameters()], [*expected], rtol=2e-2, atol=1e-3)
    found = sf.compile(sf.forward(predict))(sf.grad(loss_fn).init(model), x)
    assert_near(found, predict(model, x), rtol=1e-2, atol=1e-3)


@pytest.mark.parametrize("precision", ["fp32", "bf16"])
@pytest.mark.parametrize("loss_fn", [padded.loss_fn, padded.policy_loss])
@every_backend
def test_a_fused_head_matches_the_plain_loop_and_never_waits(
    backend, loss_fn, precision, monkeypatch
):
    for name, value in {"_MOST_ROWS": 4, "_LEAST_ROWS": (8, 8), "_MOST_BYTES": 0}.items():
        monkeypatch.setattr(chunked, name, value)
    model, batches = padded.Model().cuda(), [cuda(padded.tokens(7, 3, 5)) for _ in range(7)]
    step = sf.make_step(loss_fn, optim.sgd(0.1), precision=precision, head="head")
    step = sf.compile(step, backend, donate=True)
    state, _ = run(step, step.init(model), batches[:4])
    state, _ = run_without_waiting(step, state, batches[4:])
    autocast, tolerance = (None, 1e-5) if precision == "fp32" else (torch.bfloat16, 1e-2)
    expected, _ = plain_loop(
        model, loss_fn, batches, lambda p: torch.optim.SGD(p, 0.1), autocast=autocast
    )
    assert_holds(state, expected, rtol=tolerance, atol=tolerance)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_uncompiled_adamw_matches_torchs_fused_one(dtype):
    model, loss_fn, make_batch = ZOO["frozen_and_unused"]()
    model, batches = model.cuda(), [cuda(make_batch()) for _ in range(4)]
    spoilt = batches[0][0] * torch.nan, batches[0][1]
    precision, tolerance = ("fp32", 1e-4) if dtype == torch.float32 else ("bf16", 3e-2)
    step = sf.make_step(loss_fn, optim.adamw(0.01, eps=1e-2), precision=precision, microbatches=2)
    first = step.init(copy.deepcopy(model).to(dtype))
    state, _ = run(step, first, [batches[0], spoilt, *batches[1:]])
    expected, _ = plain_loop(
        model, loss_fn, batches, lambda p: torch.optim.AdamW(p, 0.01, eps=1e-2, fused=True)
    )
    assert_near(
        sf.to_module(state).float().state_dict(),
        expected.state_dict(),
        atol=tolerance,
        rtol=tolerance,
    )


@pytest.mark.parametrize("trained", ["adapters", "all"])
@on("eager", "auto")
def test_a_language_model_with_trimming_and_a_compiled_head(backend, trained):
    hf, peft = library("transformers"), library("peft")
    sizes = {"hidden_size": 128, "intermediate_size": 256, "num_attention_heads": 2}
    model = hf.LlamaForCausalLM(hf.LlamaConfig(num_hidden_layers=1, use_cache=False, **sizes))
    if trained == "adapters":
        lora = peft.LoraConfig(target_modules=["q_proj", "v_proj"], init_lora_weights=False)
        model = peft.get_peft_model(model, lora)
    batch = sf.loop.to_device(padded.tokens(900, 700, 800, 650, 750, *range(20, 200, 15)), "cuda")
    options = {"precision": "bf16", "trim": padded.MASKS, "head": "lm_head"}
    step = sf.compile(sf.make_step(padded.causal_loss, optim.sgd(1.0), **options), backend)
    first = step.init(model.cuda())
    state, metrics = step(first, batch)
    with torch.autocast("cuda", torch.bfloat16):
        loss = model(**batch).loss
    loss.backward()
    assert metrics["loss"].item() == pytest.approx(loss.item(), rel=2e-3)
    for name, param in model.named_parameters():
        if param.requires_grad:
            error = first.params[name] - state.params[name] - param.grad
            assert error.norm() < 0.05 * param.grad.norm(), name
    assert any(kernels._compiled.values()) and all(kernels._compiled.values())
