"""Lightning, Accelerate and the `Trainer` reach their own weights with `as_loss`."""

import copy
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
    batches = text_batches()

    def train(own, bridge):
        # By itself, the Trainer does not accumulate DistilBERT's gradient exactly.
        whole = {"rows": 8} if host is by_trainer and bridge is None else {}
        host(batches, own, bridge, **whole)

    assert_same_training(train, model, loss_fn)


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


def own_loss(model, batch):
    return model(**batch).loss


def mean_of_examples(model, batch):
    logits = model(batch["input_ids"], attention_mask=batch["attention_mask"]).logits
    return sf.Loss(logits[:, 0].square().mean(1).sum(), weight=len(logits))


def trainer_on(batch, model, folder, rows, kind=None):
    hf = library("transformers")
    library("accelerate").state.AcceleratorState._reset_state()
    settings = hf.TrainingArguments(
        folder,
        per_device_train_batch_size=rows,
        gradient_accumulation_steps=6 // rows,
        max_steps=2,
        optim="sgd",
        learning_rate=0.1,
        lr_scheduler_type="constant",
        max_grad_norm=0,
        logging_steps=1,
        use_cpu=True,
        save_strategy="no",
    )
    examples = [{key: x[row] for key, x in batch.items()} for row in range(6)]
    return (kind or hf.Trainer)(model, settings, train_dataset=examples, eval_dataset=examples)


@pytest.mark.parametrize("rows", [1, 2, 6])
@pytest.mark.parametrize(
    ("kind", "loss_fn", "counts"),
    [
        ("gpt2", own_loss, True),  # The Trainer counts the first label, which GPT-2 never predicts.
        ("gpt2", mean_of_examples, True),
        ("distilbert", own_loss, True),
        ("distilbert", own_loss, False),
    ],
)
def test_the_trainer_accumulates_by_the_weight_of_the_loss(kind, loss_fn, counts, rows, tmp_path):
    model, batch = padded.pretrained_kind(kind)[0], padded.tokens(12, 2, 9, 3, 2, 5)
    batch["labels"] = batch["input_ids"].masked_fill(batch["attention_mask"] == 0, -100)
    model.accepts_loss_kwargs = counts
    plain, losses = copy.deepcopy(model), []
    optimizer = torch.optim.SGD(plain.parameters(), 0.1)
    for _ in range(2):
        loss = loss_fn(plain, batch)
        loss = loss if loss_fn is own_loss else loss.total / 6
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        losses.append(loss.item())

    trainer = trainer_on(batch, model, tmp_path, rows)
    sf.as_loss(sf.grad(loss_fn)).attach(trainer)
    trainer.train()

    torch.testing.assert_close(model.state_dict(), plain.state_dict())
    assert [x["loss"] for x in trainer.state.log_history[:2]] == pytest.approx(losses, abs=1e-4)


def test_a_trainer_that_evaluates_without_outputs_keeps_its_own_loss(tmp_path):
    class AsInTrl(library("transformers").Trainer):
        def prediction_step(self, model, inputs, *args, **kwargs):
            with torch.no_grad():
                return self.compute_loss(model, inputs), None, None

    model, batch = padded.pretrained_kind("gpt2")[0], padded.tokens(12, 3, 9, 3, 4, 5)
    trainer = trainer_on(batch, model, tmp_path, 6, AsInTrl)
    sf.as_loss(sf.grad(mean_of_examples)).attach(trainer)
    assert trainer.evaluate()["eval_loss"] == pytest.approx(model(**batch).loss.item())


def test_the_trainers_label_smoothing_is_not_dropped_in_silence():
    model, _, loss_fn = padded.pretrained_kind("gpt2")
    with pytest.raises(sf.ArgumentError, match="label smoothing"):
        by_trainer(text_batches(), model, sf.as_loss(sf.grad(loss_fn)), label_smoothing_factor=0.1)


def trl_on_experts(folder, router_logits, **options):
    hf, trl, tokenizers = library("transformers"), library("trl"), library("tokenizers")
    library("accelerate").state.AcceleratorState._reset_state()
    torch.manual_seed(0)
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "vocab_size": 20}
    config = hf.MixtralConfig(head_dim=2, output_router_logits=router_logits, **sizes)
    words = tokenizers.Tokenizer(tokenizers.models.WordLevel({"end": 0}, "end"))
    return trl.SFTTrainer(
        hf.MixtralForCausalLM(config),
        trl.SFTConfig(folder, use_cpu=True, bf16=False, max_steps=1, save_strategy="no", **options),
        train_dataset=library("datasets").Dataset.from_dict({"input_ids": [[3, 4, 5], [6, 7]]}),
        processing_class=hf.PreTrainedTokenizerFast(tokenizer_object=words, eos_token="end"),
    )


def models_own(model, batch):
    return model(**batch, use_cache=False).loss


@pytest.mark.parametrize(
    ("router_logits", "options", "cause"),
    [
        (True, {"loss_type": "dft"}, "dft"),
        (False, {}, "load-balancing"),
        (True, {"router_aux_loss_coef": 0.5}, "load-balancing"),
    ],
)
def test_trls_own_objective_is_not_dropped_in_silence(router_logits, options, cause, tmp_path):
    trainer = trl_on_experts(tmp_path, router_logits, **options)
    with pytest.raises(sf.ArgumentError, match=cause):
        sf.as_loss(sf.grad(models_own)).attach(trainer)


@pytest.mark.parametrize("options", [{}, {"router_aux_loss_coef": 0.0}])
def test_trls_loss_is_kept_where_it_is_the_models(options, tmp_path):
    plain, trainer = (trl_on_experts(tmp_path, not options, **options) for _ in range(2))
    sf.as_loss(sf.grad(models_own)).attach(trainer)
    assert trainer.train().training_loss == pytest.approx(plain.train().training_loss, abs=1e-5)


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
