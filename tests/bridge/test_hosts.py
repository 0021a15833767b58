"""Lightning, Accelerate and the `Trainer` reach their own weights with `as_loss`."""

from functools import partial

import pytest
import torch

import padded
import stepfn as sf
from hosts import (
    assert_same_training,
    by_accelerate,
    by_fabric,
    by_lightning,
    by_trainer,
    text_batches,
    with_lora,
)
from support import library

pytestmark = [pytest.mark.slow, pytest.mark.xdist_group("hosts")]
HOSTS = pytest.mark.parametrize("host", [by_accelerate, by_trainer, by_lightning])


@HOSTS
@pytest.mark.parametrize("kind", ["gpt2", "distilbert"])
def test_with_accumulation_and_clipping(host, kind):
    model, _, loss_fn = padded.pretrained_kind(kind)
    if kind == "distilbert":  # which drops the count that the Trainer gives it, unless that is told
        model.accepts_loss_kwargs = False
    assert_same_training(partial(host, text_batches()), model, loss_fn)


@HOSTS
@pytest.mark.parametrize("reentrant", [False, True])
def test_with_lora_and_checkpointing(host, reentrant):
    model, _, loss_fn = padded.pretrained_kind("llama")

    def train(own, bridge):
        own.gradient_checkpointing_enable({"use_reentrant": reentrant})
        host(batches, own, bridge)

    batches = text_batches()
    for param in model.parameters():
        torch.nn.init.normal_(param, std=0.5)
    assert_same_training(train, with_lora(model), loss_fn)


@pytest.mark.parametrize("accumulate", [1, 2])
def test_the_trainers_count_may_have_another_unit_than_the_weight(accumulate):
    def make(model, loss_fn):
        return sf.as_loss(sf.grad(lambda m, b: sf.Loss.from_mean(m(**b).loss, weight=len(b))))

    train = partial(by_trainer, text_batches(), accumulate=accumulate)
    assert_same_training(train, padded.pretrained_kind("gpt2")[0], None, make=make)


def test_the_trainers_label_smoothing_is_not_dropped_in_silence():
    model, _, loss_fn = padded.pretrained_kind("gpt2")
    with pytest.raises(sf.ArgumentError, match="label smoothing"):
        by_trainer(text_batches(), model, sf.as_loss(sf.grad(loss_fn)), label_smoothing_factor=0.1)


def lightning_in_fp16(*args):
    scaler = torch.amp.GradScaler("cpu", init_scale=1024)
    plugin = library("lightning.pytorch.plugins").MixedPrecision("16-mixed", "cpu", scaler)
    by_lightning(*args, plugins=[plugin])


@pytest.mark.parametrize(
    ("host", "dtype"),
    [
        (partial(by_accelerate, precision="bf16"), torch.bfloat16),
        (partial(by_accelerate, precision="fp16"), torch.float16),
        (partial(by_trainer, bf16=True), torch.bfloat16),
        (partial(by_lightning, precision="bf16-mixed"), torch.bfloat16),
        (partial(by_fabric, precision="bf16-mixed"), torch.bfloat16),
        (lightning_in_fp16, torch.float16),
    ],
)
def test_in_mixed_precision(host, dtype):
    model, _, loss_fn = padded.pretrained_kind("llama")
    seen, projection = set(), model.model.layers[0].mlp.up_proj
    projection.register_forward_hook(lambda module, inputs, output: seen.add(output.dtype))
    assert_same_training(partial(host, text_batches()), model, loss_fn, 4 * torch.finfo(dtype).eps)
    assert seen == {dtype}
