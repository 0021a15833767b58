"""The calls on a fused head's logits that need not hold them, and those that do."""

import re
import warnings

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import stepfn as sf
from heads import SLICE, V, flat, head_products, is_fused, picked, small_chunks, train, with_head  # noqa: F401
from padded import Model, loss_fn, tokens
from stepfn.compat.torch_private import watching_operators
from support import assert_near, library, on

WEIGHTS = torch.linspace(0.5, 2, V)
BANNED = torch.arange(V) % 7 == 1


class Doubled(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x * 2

    @staticmethod
    def backward(ctx, upstream):
        return upstream * 2


def detached_on_the_way(x, y):
    with torch.no_grad():
        constant = x * 2
    return flat(x, y) * flat(constant, y)


def accuracy_without_grad(x, y):
    with torch.no_grad():
        wrong = (x[:, :-1].argmax(dim=-1) != y[:, 1:]).float().mean()
    return flat(x, y) * wrong


def entropy(x, y):
    log_probs = F.log_softmax(x, dim=-1)
    return -(log_probs.exp() * log_probs).sum(-1).mean()


def by_example(x, y):
    rows = [picked(row.log_softmax(-1), labels) for row, labels in zip(x, y, strict=True)]
    return torch.stack(rows).square().mean()


def with_a_bias_that_changes(x, y, read=lambda x: x):
    bias = WEIGHTS.clone()
    x = x + bias
    bias.zero_()
    return flat(read(x), y)


def edited_through_a_view(x, y):
    halved = x / 2
    x[:, :1].mul_(3)
    return flat(x, y) + flat(halved, y)


def edited_after_a_sum(x, y):
    other = x.detach().log_softmax(-1)
    both = x + other
    other.zero_()
    return flat(both, y) + flat(x + other, y)


def divergence(x, reduction):
    return F.kl_div(x[1:].log_softmax(-1), (x[:-1] * 2).softmax(-1), reduction=reduction).sum()


ENTROPIES = {
    "mean": flat,
    "sum": lambda x, y: flat(x, y, reduction="sum"),
    "each": lambda x, y: (flat(x, y, reduction="none") * y.flatten().cos()).sum(),
    "smoothed": lambda x, y: flat(x, y, label_smoothing=0.2),
    "weighted": lambda x, y: flat(x, y, weight=WEIGHTS),
    "both": lambda x, y: flat(x, y, weight=WEIGHTS, label_smoothing=0.2),
    "other_ignored": lambda x, y: flat(x, y.clamp(min=0), ignore_index=0),
    "shifted": lambda x, y: flat(x[..., :-1, :].contiguous().float(), y[:, 1:]),
    "last": lambda x, y: F.cross_entropy(x[:, -1], y[:, -1]),
    "transposed": lambda x, y: F.cross_entropy(x.transpose(1, 2), y, reduction="none")[0].sum(),
    "mT": lambda x, y: F.cross_entropy(x[:, :-1].mT, y[:, 1:]),
    "capped": lambda x, y: flat(torch.tanh(x / 0.3) * 0.3, y),
    "scaled": lambda x, y: nn.CrossEntropyLoss()((2 * x).view(-1, x.size(-1)), y.view(-1)),
    "twice": lambda x, y: flat(x[:2], y[:2]) - flat(x[2:], y[2:]).square(),
    "soft": lambda x, y: F.cross_entropy(x.flatten(0, 1), WEIGHTS.softmax(0).expand(y.numel(), V)),
    "soft_of_a_head": lambda x, y: F.cross_entropy(x[0], x[1].softmax(-1)),
    "nll": lambda x, y: F.nll_loss(x.mT.log_softmax(1), y),
    "detached": detached_on_the_way,
    "keywords": lambda x, y: F.cross_entropy(
        target=y, input=torch.transpose(input=torch.mul(input=x, other=2), dim0=2, dim1=1)
    ),
}
OTHERS = {
    "log_probs": lambda x, y: (picked(x.log_softmax(-1), y) * (y >= 0)).sum(),
    "gather_less_lse": lambda x, y: (picked(x / 0.7, y) - (x / 0.7).logsumexp(-1)).exp().mean(),
    "gather_of_a_sum": lambda x, y: (
        picked((x + WEIGHTS) * y[..., None].cos() + x, y).mean() + flat(x, y)
    ),
    "gather_by_keyword": lambda x, y: torch.gather(
        input=torch.log_softmax(input=x, dim=2), index=y.clamp(min=0)[..., None], dim=2
    ).mean(),
    "less_lse": lambda x, y: (x - x.logsumexp(2, keepdim=True)).exp().square().sum(-1).mean(),
    "accuracy": lambda x, y: flat(x, y) * (x.argmax(-1) != y).float().mean(),
    "accuracy_without_grad": accuracy_without_grad,
    "accuracy_of_transposed": lambda x, y: flat(x, y) * x.mT.argmax(1, keepdim=True)[:, 0, 2].sum(),
    "top": lambda x, y: x.topk(3).values.mean() + x.max(dim=-1).values.square().mean(),
    "z_loss": lambda x, y: flat(x, y) + x.logsumexp(-1).square().mean(),
    "entropy": entropy,
    "mean_logit": lambda x, y: x.mean() + x.square().sum() / 100,
    "indexed": lambda x, y: x.log_softmax(-1)[
        torch.arange(3)[:, None], torch.arange(7), y % V - 3
    ].mean(),
    "indexed_raw": lambda x, y: x[0][torch.arange(7), y[0] % V].mean() + flat(x[:, None], y),
    "small_labels": lambda x, y: flat(x, y.clamp(min=0).byte(), weight=WEIGHTS),
    "their_dtype": lambda x, y: flat(x, y) * (y > 3).type_as(x).mean() + x.new_ones(()),
    "bias": lambda x, y: flat(x + WEIGHTS[None], y),
    "bias_first": lambda x, y: flat(WEIGHTS + x, y),
    "bias_that_changes": with_a_bias_that_changes,
    "banned": lambda x, y: flat(x.masked_fill(BANNED, -torch.inf), y.masked_fill(y % 7 == 1, 0)),
    "by_example": by_example,
    "halves": lambda x, y: sum(part.logsumexp(-1).mean() * n for n, part in enumerate(x.chunk(2))),
    "kl": lambda x, y: sum(divergence(x, name) for name in ("none", "sum", "batchmean")),
}
FUSED = ENTROPIES | OTHERS
WHOLE = {
    "some_classes": lambda x, y: F.cross_entropy(x[:, 0, :5], y[:, 0] % 5),
    "shuffled_classes": lambda x, y: flat(x[:, :, torch.arange(V).flip(0)], y),
    "over_positions": lambda x, y: x.log_softmax(1).mean(),
    "fewer_indices": lambda x, y: picked(x.log_softmax(-1), y[:2]).mean(),
    "other_logits": lambda x, y: flat(x + x.logsumexp(-1)[..., None] * WEIGHTS, y),
    "custom_function": lambda x, y: flat(Doubled.apply(x), y),
    "edited": edited_through_a_view,
    "edited_after_a_sum": edited_after_a_sum,
    "bias_that_changes": lambda x, y: with_a_bias_that_changes(x, y, lambda x: x.flip(-1)),
    "vmapped": lambda x, y: torch.vmap(lambda row: row.logsumexp(-1))(x).mean(),
}


@pytest.mark.parametrize("name", FUSED)
@on("eager", "blind")
def test_these_losses_are_fused(name, backend):
    assert is_fused(Model(), with_head(FUSED[name]), backend)


@pytest.mark.parametrize("name", ["mean", "each", "log_probs", "z_loss", "top", "entropy"])
def test_under_a_frozen_head(name):
    model = Model()
    model.head.requires_grad_(False)
    assert is_fused(model, with_head(FUSED[name]), "eager")


@pytest.mark.parametrize("table", [ENTROPIES, OTHERS], ids=["entropies", "others"])
@on("staged", "aot_eager", seldom=["inductor"])
def test_a_compiled_loss_is_fused(table, backend):
    losses = [loss for name, loss in table.items() if name != "small_labels"]  # Dynamo fails
    loss = with_head(lambda x, y: sum(loss(x, y) for loss in losses) / 50)
    assert is_fused(Model(), loss, backend)


@pytest.mark.parametrize("name", WHOLE)
def test_other_uses_get_the_real_logits_and_one_warning_with_their_line(name):
    with pytest.warns(sf.StepfnWarning) as caught:
        report = train(Model(), with_head(WHOLE[name]), "eager")
    (message,) = [str(x.message) for x in caught]
    assert re.search(r"'head' are computed in full.* at .*tests/\S+.py:\d+", message)
    assert report.fallbacks == (message,)


@pytest.mark.parametrize("name", ["over_positions", "edited"])
@on("aot_eager")
def test_other_uses_in_a_compiled_loss(name, backend):
    with pytest.warns(sf.StepfnWarning, match=r"in full.*test_spellings.py:\d+"):
        train(Model(), with_head(WHOLE[name]), backend)


@pytest.mark.parametrize("name", ["mean", "log_probs", "gather_less_lse", "bias", "entropy"])
@on("eager", seldom=["aot_eager"])
def test_bf16(name, backend):
    loss = with_head(lambda x, y: FUSED[name](x.float(), y) / 4)
    assert is_fused(Model(), loss, backend, precision="bf16", atol=5e-3, rtol=1e-2)


@on("eager", pytest.param("aot_eager", marks=pytest.mark.new_dynamo))  # An older one breaks there.
def test_tokens_that_a_mask_selects(backend):
    def loss(x, y):
        x, y = x[y >= 0], y[y >= 0]
        return F.cross_entropy(x, y) + sf.per_token(picked, x + WEIGHTS, y).mean()

    assert is_fused(Model(), with_head(loss), backend)


@pytest.mark.parametrize("by", [flat, lambda x, y: sf.per_token(picked, x, y).sum()])
def test_a_hook_on_the_logits_must_come_before_their_loss(by):
    def loss(x, y, is_late):
        if not is_late:
            x.retain_grad()
        total = by(x[:, 1:], y[:, 1:])
        x.register_hook(lambda gradient: gradient / 10)
        return total

    with pytest.raises(sf.LossError, match="retain_grad"):
        train(Model(), with_head(lambda x, y: loss(x, y, True)), "eager")
    with pytest.warns(sf.StepfnWarning, match="retain_grad reads them"):
        train(Model(), with_head(lambda x, y: loss(x, y, False)), "eager")


def test_a_call_that_autocast_widens_is_computed_in_fp32():
    def loss(x, y):
        return F.kl_div(x[:1], x[1:], log_target=True, reduction="none").sum(-1).mean()

    model, batch = Model(), tokens(7, 6)
    grads = sf.fuse_head(sf.precision(sf.grad(with_head(loss)), "bf16"), "head")
    with torch.autocast("cpu"):
        expected = with_head(loss)(model, batch).total
    assert_near(grads(grads.init(model), batch).total, expected)


def test_the_sum_of_many_blocks_in_bf16_keeps_its_digits():
    """Each block adds the same. A sum in bf16 would stop at 256 times that."""
    model = nn.Sequential(nn.Linear(1, 2, bias=False, dtype=torch.bfloat16))
    nn.init.zeros_(model[0].weight)
    grads = sf.fuse_head(sf.grad(lambda m, x: sf.Loss(m(x).logsumexp(-1).sum(), 1)), "0")
    found = grads(grads.init(model), torch.ones(8192, 1, dtype=torch.bfloat16))
    assert found.sums["0.weight"].tolist() == [[4096], [4096]]


def test_fp16_gradients_wait_for_the_loss_scale():
    """The probabilities of the other classes are below fp16's range, unless they are scaled."""
    model, batch = Model(), tokens(2)
    batch["labels"][:], model.head.bias.data[0] = 0, 19.0
    grads = sf.fuse_head(sf.precision(sf.grad(loss_fn), "fp16", 2.0**15), "head")
    found = grads(grads.init(model), batch).sums["head.bias"]
    loss_fn(model, batch).total.backward()
    assert_near(found[1:], model.head.bias.grad[1:], atol=0, rtol=0.05)


@pytest.mark.parametrize("name", ["mean", "log_probs", "gather_less_lse", "accuracy", "bias", "kl"])
def test_no_kernel_makes_more_than_a_block_of_logits(name):
    def most_rows(grads):
        sizes = [0]

        def note(_, __, result):
            if type(result) is torch.Tensor and result.shape[-1:] == (V,):
                sizes.append(result.numel() // V)

        with watching_operators(note):
            grads(grads.init(Model()), tokens(30, 30, 30))
        return max(sizes)

    grads = sf.grad(with_head(FUSED[name]))
    assert most_rows(grads) == 90
    assert most_rows(sf.fuse_head(grads, "head")) == 2 * SLICE


@pytest.mark.parametrize(
    ("name", "frozen", "expected"),
    [
        ("mean", False, 8),  # the labelled tokens, once
        ("each", False, 8 + 8),  # and again for the gradient
        ("each", True, 8),
        ("log_probs", False, 18 + 8),  # A mask after the gather shows only in the backward pass.
        ("gather_less_lse", False, 18 + 18),  # The gather computes none.
    ],
)
def test_the_logits_that_are_computed(name, frozen, expected):
    grads, model = sf.fuse_head(sf.grad(with_head(FUSED[name])), "head"), Model()
    model.head.requires_grad_(not frozen)
    with head_products() as rows:
        grads(grads.init(model), tokens(9, 3))
    assert sum(rows) == expected


def test_a_mistake_raises_as_it_does_with_plain_logits():
    grads = sf.fuse_head(sf.grad(with_head(lambda x, y: x.gather(-1, y[..., None]).sum())), "head")
    with pytest.raises((IndexError, RuntimeError), match=r"out of (range|bounds)"):
        grads(grads.init(Model()), tokens(6, 3))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_trl_s_own_functions(dtype):
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        utils = library("trl.trainer.utils")

    def loss(x, y):
        scores = utils.selective_log_softmax(x.to(dtype), y.clamp(min=0))
        return scores.float().mean() + utils.entropy_from_logits(x).mean()

    assert is_fused(Model(), with_head(loss), "eager", atol=1e-5, rtol=1e-4)
