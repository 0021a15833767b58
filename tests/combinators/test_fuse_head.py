"""`fuse_head`, against the plain loop with all of its logits."""

from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

import stepfn as sf
from padded import VOCABULARY, Model, loss_fn, pretrained_kind, tokens
from stepfn import optim
from stepfn.compat.torch_private import watching_operators
from stepfn.logits import chunked
from support import assert_holds, assert_near, on, plain_loop, run

V = VOCABULARY
WEIGHTS = torch.linspace(0.5, 2, V)


def flat(logits, labels, **options):
    return F.cross_entropy(logits.reshape(-1, V), labels.reshape(-1), **options)


class Doubled(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x * 2

    @staticmethod
    def backward(ctx, upstream):
        return upstream * 2


def edited_through_a_view(x, y):
    halved = x / 2
    x[:, :1].mul_(3)
    return flat(x, y) + flat(halved, y)


def detached_on_the_way(x, y):
    with torch.no_grad():
        constant = x * 2
    return flat(x, y) * flat(constant, y)


FUSED = {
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
}
WHOLE = {
    "accuracy": lambda x, y: flat(x, y) * (x.argmax(-1) != y).float().mean(),
    "z_loss": lambda x, y: flat(x, y) + x.logsumexp(-1).square().mean(),
    "soft": lambda x, y: F.cross_entropy(x.flatten(0, 1), WEIGHTS.softmax(0).expand(y.numel(), V)),
    "some_classes": lambda x, y: F.cross_entropy(x[:, 0, :5], y[:, 0] % 5),
    "shuffled_classes": lambda x, y: flat(x[:, :, torch.arange(V).flip(0)], y),
    "custom_function": lambda x, y: flat(Doubled.apply(x), y),
    "edited": edited_through_a_view,
    "detached": detached_on_the_way,
    "vmapped": lambda x, y: torch.vmap(lambda row: row.logsumexp(-1))(x).mean(),
}


@pytest.fixture(autouse=True)
def _small_chunks():
    with mock.patch.object(chunked, "_MOST_ROWS", 4):
        yield


def with_head(loss):
    return lambda m, b: sf.Loss(loss(m(b["input_ids"], b["attention_mask"]), b["labels"]), 1)


def train(model, loss, backend, head="head", precision="fp32", **tolerances):
    """Two updates, which must be the plain loop's. Returns what the step fell back on."""
    batches = [tokens(6, 3, 5, 2) for _ in range(2)]
    step = sf.make_step(loss, optim.sgd(0.1), head=head, precision=precision)
    step = sf.compile(step, backend, donate=True)
    state, history = run(step, step.init(model), batches)
    autocast = {"fp32": None, "bf16": torch.bfloat16}[precision]
    expected, losses = plain_loop(
        model, loss, batches, lambda p: torch.optim.SGD(p, 0.1), autocast=autocast
    )
    assert_holds(state, expected, **tolerances)
    assert_near([m["loss"] for m in history], list(torch.tensor(losses)), **tolerances)
    return sf.compile_report(step).fallbacks


@pytest.mark.parametrize("name", FUSED)
@on("eager", "blind")
def test_these_losses_are_fused(name, backend):
    assert train(Model(), with_head(FUSED[name]), backend) == ()


@pytest.mark.parametrize("name", WHOLE)
def test_other_uses_get_the_real_logits_and_are_reported(name):
    (report, *_) = train(Model(), with_head(WHOLE[name]), "eager")
    assert "logits of 'head' are made whole" in report


@on("staged", "inductor")
def test_a_compiled_loss_is_fused(backend):
    names = "both", "each", "shifted", "transposed", "mT", "capped", "scaled"
    loss = with_head(lambda x, y: sum(FUSED[name](x, y) for name in names))
    with mock.patch.object(chunked, "_rows_loss", wraps=chunked._rows_loss) as chunks:
        assert train(Model(), loss, backend) == ()
    assert chunks.called


@pytest.mark.parametrize("name", ["z_loss", "edited", "detached"])
@on("aot_eager")
def test_other_uses_in_a_compiled_loss(name, backend):
    assert "made whole" in train(Model(), with_head(WHOLE[name]), backend)[0]


@on("aot_eager")
def test_a_graph_break_before_the_loss(backend):
    def loss(x, y):
        torch._dynamo.graph_break()
        return flat(x, y)

    assert any("graph break" in line for line in train(Model(), with_head(loss), backend))


@pytest.mark.compile
def test_logits_that_go_into_a_function_which_the_user_has_compiled():
    train(Model(), with_head(torch.compile(flat, backend="aot_eager")), "eager")


@pytest.mark.parametrize("kind", ["no_bias", "tied", "frozen_head", "only_head"])
def test_kinds_of_head(kind):
    model = Model(bias=kind != "no_bias", tied=kind == "tied")
    model.requires_grad_(kind != "only_head").head.requires_grad_(kind != "frozen_head")
    assert train(model, loss_fn, "eager") == ()


@pytest.mark.parametrize(
    ("name", "backend"),
    [(name, "eager") for name in ("gpt2", "llama", "gemma2", "distilbert")]
    + [("gpt2", "aot_eager"), ("llama", "staged")],
    indirect=["backend"],
)
def test_hugging_face_models(name, backend):
    model, head, loss = pretrained_kind(name)
    assert train(model, loss, backend, head) == ()


@on("eager", "aot_eager")
def test_bf16(backend):
    assert train(Model(), loss_fn, backend, precision="bf16", atol=5e-3, rtol=1e-2) == ()


def test_fp16_gradients_wait_for_the_loss_scale():
    """The probabilities of the other classes are below fp16's range, unless they are scaled."""
    model, batch = Model(), tokens(2)
    batch["labels"][:], model.head.bias.data[0] = 0, 19.0
    grads = sf.fuse_head(sf.precision(sf.grad(loss_fn), "fp16", 2.0**15), "head")
    found = grads(grads.init(model), batch).sums["head.bias"]
    loss_fn(model, batch).total.backward()
    assert_near(found[1:], model.head.bias.grad[1:], atol=0, rtol=0.05)


def test_no_kernel_makes_more_than_a_chunk_of_logits():
    def most_rows(grads):
        sizes = [0]

        def note(_, __, result):
            if type(result) is torch.Tensor and result.shape[-1:] == (V,):
                sizes.append(result.numel() // V)

        with watching_operators(note):
            grads(grads.init(Model()), tokens(30, 30))
        return max(sizes)

    assert most_rows(sf.grad(loss_fn)) == 60
    assert most_rows(sf.fuse_head(sf.grad(loss_fn), "head")) <= 8  # the transposed weight


def test_rows_without_a_label_are_not_computed():
    grads, batch = sf.fuse_head(sf.grad(loss_fn), "head"), tokens(9, 3)
    with mock.patch.object(chunked, "_rows_loss", wraps=chunked._rows_loss) as chunks:
        grads(grads.init(Model()), batch)
    assert sum(len(call.args[0]) for call in chunks.call_args_list) == 6 + 2


def test_a_batch_without_labels_is_an_empty_step():
    batch = tokens(3, 3)
    batch["labels"][:] = -100
    model, head, loss = pretrained_kind("llama")
    step = sf.make_step(loss, optim.sgd(1.0), head=head)
    state, metrics = step(step.init(model), batch)
    assert_holds(state, model)
    assert metrics["weight"] == 0 and metrics["loss"] == 0


def test_a_penalty_on_the_gradient():
    def loss(model, batch):
        total = loss_fn(model, batch).total
        (slope,) = torch.autograd.grad(total, model.mix.weight, create_graph=True)
        return sf.Loss(total + slope.square().sum(), 10)

    train(Model(), loss, "eager")


@pytest.mark.parametrize("reentrant", [False, True])
def test_a_checkpoint_around_the_head(reentrant):
    def loss(model, batch):
        hidden = model.embed(batch["input_ids"])
        return sf.Loss(
            flat(checkpoint(model.head, hidden, use_reentrant=reentrant), batch["labels"]), 1
        )

    train(Model(), loss, "eager")


def test_evaluation_and_transforms():
    model, batch = Model(), tokens(5, 4)
    step, loss = sf.make_step(loss_fn, optim.sgd(0.1), head="head"), loss_fn(model, batch)
    found = sf.evaluate(sf.eval_step(step.grads), state := step.init(model), [batch])
    assert found["loss"] == pytest.approx((loss.total / loss.weight).item())
    stacked, _ = sf.vmap(step)(sf.stack([state, state]), batch)
    assert_near(sf.unstack(stacked)[1].params, step(state, batch)[0].params)
    assert "forward" not in vars(sf.to_module(state).head)


def test_a_bare_mean_counts_by_its_labels():
    def bare(model, batch):
        return flat(model(batch["input_ids"], batch["attention_mask"]), batch["labels"])

    step = sf.make_step(bare, optim.sgd(0.1), head="head", microbatches=2)
    model, batch = Model(), tokens(6, 2)
    expected, _ = plain_loop(model, bare, [batch], lambda p: torch.optim.SGD(p, 0.1))
    assert_holds(step(step.init(model), batch)[0], expected)


@pytest.mark.parametrize("name", ["lm_head", "embed"])
def test_the_head_must_be_a_linear_layer(name):
    with pytest.raises(sf.ArgumentError, match=r"plain nn.Linear.*\['mix', 'head'\]"):
        sf.fuse_head(sf.grad(loss_fn), name).init(Model())
