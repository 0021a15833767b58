"""How many kernels a step launches, how much memory it takes, and that it never waits."""

import random

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.checkpoint import checkpoint

import padded
import stepfn as sf
from counts import CUDNN_SHAPES, allocated, counted, peak_during
from every_stack import CASES, UNCOMPILED
from heads import head_products
from stepfn import optim, padding
from stepfn.core.batch import for_step
from stepfn.logits import users_function
from support import run

CUDA = torch.device("cuda", 0)
OTHERS = SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH


@pytest.mark.usefixtures("without_triton")
@pytest.mark.parametrize("name", CASES)
def test_a_warm_step_never_waits_and_leaves_no_memory(name, monkeypatch):
    # In a first call it would read its verdict, which here is zero.
    check = users_function._require_same
    monkeypatch.setattr(users_function, "_require_same", lambda _, *rest: check(False, *rest))
    plain, model, make_batch = CASES[name]()
    batches, model = [for_step(make_batch(), CUDA) for _ in range(9)], model.cuda()
    for compiled in [False] if name in UNCOMPILED else [False, True]:
        held = []
        for _ in range(2):  # The first run leaves constants and workspaces.
            step = sf.compile(plain, "auto" if compiled else "eager", True, verify=False)
            state, _ = run(step, step.init(model, seed=0), batches[:6])
            with counted() as counts:
                run(step, state, batches[6:])
            assert counts.waits == 0 and (counts.replays >= 3) == compiled
            del step, state, _
            held.append(allocated())
        assert held[1] - held[0] <= 4096


def test_the_readmes_step_is_one_replay_of_tritons_kernels():
    def loss_fn(model, batch):
        return sf.Loss(F.cross_entropy(model(batch[0]), batch[1], reduction="sum"), len(batch[1]))

    step = sf.make_step(loss_fn, optim.adamw(), precision="bf16", microbatches=2)
    step, x = sf.compile(step, donate=True, verify=False), torch.zeros(64, 8, device="cuda")
    state, _ = run(step, step.init(nn.Linear(8, 8).cuda()), [batch := (x, x.argmax(1))] * 3)
    with counted() as counts:
        step(state, batch)
    assert (counts.replays, counts.waits) == (1, 0) and counts.launches <= 6


def test_attention_with_dropout_in_a_checkpoint_is_captured():
    def attend(model, x):
        return F.scaled_dot_product_attention(model(x), x, x, dropout_p=0.1)

    def loss_fn(model, x):
        return sf.Loss(checkpoint(attend, model, x, use_reentrant=False).sum(), 1)

    step = sf.compile(sf.make_step(loss_fn, optim.sgd(0.1)), donate=True, verify=False)
    with counted() as counts:
        run(step, step.init(nn.Linear(64, 64).cuda()), [torch.zeros(2, 2, 32, 64).cuda()] * 3)
    assert counts.replays == 1


def sixteen_tensors():
    def block():
        return nn.Sequential(nn.Linear(1024, 4096), nn.GELU(), nn.Linear(4096, 1024))

    model, x = nn.Sequential(*[block() for _ in range(4)]), torch.zeros(8, 1024)
    return model, x, lambda model, x: (model(x).float().square().sum(), len(x))


def transformer():
    """Its weight is a count on the device."""

    def summed(model, ids):
        total = F.cross_entropy(model(ids).flatten(0, 1), ids.flatten(), reduction="sum")
        return total, (ids != -100).sum()

    layer = nn.TransformerEncoderLayer(256, 4, 1024, dropout=0, batch_first=True)
    model = nn.Sequential(nn.Embedding(9, 256), nn.TransformerEncoder(layer, 4), nn.Linear(256, 9))
    return model, torch.zeros(8, 32, dtype=torch.int64), summed


def both_ways(make, microbatches, precision="bf16"):
    """A step of the plain loop and one of ours, each run once. Both clip, skip, and use AdamW."""
    model, batch, summed = make()
    model, batch = model.cuda(), batch.cuda()
    optimizer = torch.optim.AdamW(model.parameters(), fused=True)
    options = {"precision": precision, "microbatches": microbatches, "clip": 1.0}
    step = sf.make_step(lambda *args: sf.Loss(*summed(*args)), optim.adamw(), **options)
    step = sf.compile(step, "eager", donate=True)
    state = [step.init(model)]

    def plain():
        for part in batch.chunk(microbatches):
            with torch.autocast("cuda", torch.bfloat16, enabled=precision == "bf16"):
                total, weight = summed(model, part)
            (total / (weight * microbatches)).backward()
        norm = nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.grad_scale, optimizer.found_inf = None, (~norm.isfinite()).float()
        optimizer.step()
        optimizer.zero_grad()

    def ours():
        state.append(step(state.pop(), batch)[0])

    plain(), ours()
    return plain, ours


@pytest.mark.parametrize("microbatches", [1, 2, 4])
@pytest.mark.parametrize("make", [sixteen_tensors, transformer])
def test_uncompiled_adamw_launches_about_as_many_kernels_as_the_plain_loop(make, microbatches):
    launches = []
    for work in both_ways(make, microbatches):
        with counted() as counts:
            work()
        launches.append(counts.launches)
    assert launches[1] <= 1.2 * launches[0] and counts.waits == 0, launches


@pytest.mark.parametrize("microbatches", [1, 4])
def test_uncompiled_adamw_takes_little_more_memory_than_the_plain_loop(microbatches):
    def large():
        model = nn.Sequential(*[nn.Linear(2048, 2048, device="cuda") for _ in range(64)])
        return model, torch.zeros(8, 2048), sixteen_tensors()[2]

    plain, ours = map(peak_during, both_ways(large, microbatches, "fp32"))
    assert 3 * 2**30 + ours < 1.1 * (3 * 2**30 + plain)  # with the weights and two moments


def test_weights_in_half_precision_get_the_fused_kernel_too():
    model, x, summed = sixteen_tensors()
    step = sf.make_step(lambda *args: sf.Loss(*summed(*args)), optim.adamw())
    state, _ = step(step.init(model.cuda().bfloat16()), x := x.cuda().bfloat16())
    with counted() as counts:
        step(state, x)
    assert counts.launches < 150 and counts.waits == 0


class LanguageModel(nn.Module):
    def __init__(self, classes):
        super().__init__()
        self.embed, self.head = nn.Embedding(padded.VOCABULARY, 128), nn.Linear(128, classes)

    def forward(self, ids, mask):
        x = self.embed(ids).bfloat16().unflatten(-1, (2, 64)).transpose(1, 2)
        x = F.scaled_dot_product_attention(x, x, x, is_causal=True)
        return self.head(x.transpose(1, 2).flatten(2))


def shifted_loss(model, batch):
    """As Hugging Face spells it."""
    logits = model(batch["input_ids"], batch["attention_mask"]).float()
    labels = F.pad(batch["labels"], (0, 1), value=-100)[..., 1:].contiguous().view(-1)
    total = F.cross_entropy(logits.flatten(0, 1), labels.to(logits.device), reduction="sum")
    return sf.Loss(total, (labels != -100).sum())


def test_a_fused_head_takes_thousands_of_labelled_rows_at_a_time_in_few_kernels():
    grads = sf.fuse_head(sf.precision(sf.grad(shifted_loss), "bf16"), "head")
    state, launches = grads.init(LanguageModel(128_000).cuda()), []
    for examples in (6, 6, 12):
        batch = for_step(padded.tokens(*[1536] * examples), CUDA)
        with head_products() as rows, counted() as counts:
            peak = peak_during(lambda batch=batch: grads(state, batch))
        launches.append(counts.launches)
    assert rows == [2048] * 6 and counts.waits == 0  # Two thirds have a label.
    # A block has three products, its bias's gradient, and two slices of at most seven kernels.
    assert (launches[2] - launches[1]) / 3 <= 3 + 3 + 2 * 7
    assert peak < 2 * 2048 * 128_000 * 2


@pytest.mark.parametrize("backend", ["eager", "auto"])
def test_trimmed_microbatches_have_few_widths_and_no_plans_of_cudnn(backend, monkeypatch):
    monkeypatch.setattr(padding.Trimming, "allows", lambda *_: True)
    widths, batch_of = set(), padding.Trimmed.batch
    monkeypatch.setattr(padding.Trimmed, "batch", lambda x: widths.add(x.widths) or batch_of(x))
    rng, model = random.Random(0), LanguageModel(64).cuda()
    lengths = [[min(2048, int(rng.lognormvariate(5.7, 0.8))) for _ in range(16)] for _ in range(60)]
    batches = [for_step(padded.tokens(*own, width=2048), CUDA) for own in lengths]
    with sdpa_kernel([SDPBackend.CUDNN_ATTENTION, *OTHERS], set_priority=True):
        for trim in (None, padded.MASKS):  # The first fills the compiler's caches.
            step = sf.make_step(shifted_loss, optim.adamw(), precision="bf16", trim=trim)
            step = sf.compile(step, backend, donate=True, verify=False)
            CUDNN_SHAPES.clear()
            state, _ = run(step, step.init(model), batches[: 50 if trim else 1])
            assert bool(CUDNN_SHAPES) == (trim is None)
        with counted() as counts:
            run(step, state, batches[50:])
    assert len(widths) <= 20 and counts.waits == 0 and torch.backends.cuda.cudnn_sdp_enabled()
