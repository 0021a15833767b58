"""Other trainers, each of which trains a model with its own loss or with that of `as_loss`."""

import copy
import functools
import tempfile

import torch

import padded
import stepfn as sf
from support import assert_near, library

LENGTHS = [(12, 3, 5, 9), (4, 12, 11, 3), (7, 7, 3, 12), (12, 4, 4, 5)] * 2


def text_batches():
    return [padded.tokens(*lengths) for lengths in LENGTHS]


def bridged(model, loss_fn):
    head = next(name for name, x in model.named_modules() if x is model.get_output_embeddings())
    return sf.as_loss(sf.trim_padding(sf.fuse_head(sf.grad(loss_fn), head), padded.MASKS, 24))


def with_lora(model):
    peft = library("peft")
    config = peft.LoraConfig(r=2, target_modules=["q_proj", "v_proj"], init_lora_weights=False)
    return peft.get_peft_model(model, config)


def assert_same_training(train, model, loss_fn, tolerance=1e-4, make=bridged):
    """`train(model, bridge)` moves the weights alike, with a bridge and with `None`."""
    before, changes = copy.deepcopy(model.state_dict()), []
    for bridge in None, make(model, loss_fn):
        train(own := copy.deepcopy(model), bridge)
        changes.append(torch.cat([(x - before[n]).flatten() for n, x in own.state_dict().items()]))
    assert changes[0].norm() > 1e-3
    assert_near(changes[1], changes[0], rtol=0, atol=tolerance * changes[0].abs().max().item())


def loss_of(model, batch, bridge):
    return model(**batch).loss if bridge is None else bridge(model, batch)[0]


def by_accelerate(batches, model, bridge, precision="no"):
    accelerate = library("accelerate")
    accelerate.state.AcceleratorState._reset_state()
    host = accelerate.Accelerator(
        cpu=True, mixed_precision=precision, gradient_accumulation_steps=2
    )
    if precision == "fp16":  # which it would set up only on a GPU
        host.native_amp, host.scaler = True, torch.amp.GradScaler("cpu", init_scale=1024)
    model, optimizer = host.prepare(model, torch.optim.SGD(model.parameters(), 0.1, momentum=0.5))
    for batch in batches:
        with host.accumulate(model):
            host.backward(loss_of(model, batch, bridge))
            if host.sync_gradients:
                host.clip_grad_norm_(model.parameters(), 0.5)
            optimizer.step()
            optimizer.zero_grad()
    return model


def by_trainer(batches, model, bridge, rows=4, **options):
    hf = library("transformers")
    library("accelerate").state.AcceleratorState._reset_state()

    examples = [{key: x[row] for key, x in batch.items()} for batch in batches for row in range(4)]
    with tempfile.TemporaryDirectory() as folder:
        settings = hf.TrainingArguments(
            folder,
            per_device_train_batch_size=rows,
            gradient_accumulation_steps=8 // rows,
            num_train_epochs=2,
            optim="sgd",
            learning_rate=0.1,
            max_grad_norm=0.5,
            use_cpu=True,
            remove_unused_columns=False,
            label_names=["labels"],
            save_strategy="no",
            eval_strategy="epoch",
            disable_tqdm=True,
            **options,
        )
        trainer = hf.Trainer(model, settings, train_dataset=examples, eval_dataset=examples[:4])
        if bridge is not None:
            bridge.attach(trainer)
        trainer.train()
    return trainer.model_wrapped


def by_fabric(batches, model, bridge, **options):
    fabric = library("lightning").Fabric(accelerator="cpu", **options)
    fabric.launch()
    model, optimizer = fabric.setup(model, torch.optim.SGD(model.parameters(), 0.1))
    for batch in batches:
        fabric.backward(loss_of(model, batch, bridge))
        optimizer.step()
        optimizer.zero_grad()


def by_lightning(batches, model, bridge, **options):
    lightning = library("lightning")

    class Module(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.model = model

        def training_step(self, batch):
            return loss_of(self.model, batch, bridge)

        def validation_step(self, batch):
            self.log("loss", loss_of(self.model, batch, bridge), batch_size=4, sync_dist=True)

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), 0.1, momentum=0.5)

    quiet = ["logger", "enable_checkpointing", "enable_progress_bar", "enable_model_summary"]
    trainer = lightning.Trainer(
        accelerator="cpu",
        max_epochs=2,
        accumulate_grad_batches=2,
        gradient_clip_val=0.5,
        use_distributed_sampler=False,
        **dict.fromkeys(quiet, False),
        **options,
    )
    loader = functools.partial(torch.utils.data.DataLoader, batch_size=None)
    trainer.fit(Module(), loader(batches), loader(batches[:1]))
    return trainer.strategy.model
