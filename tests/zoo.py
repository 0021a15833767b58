"""Models as people write them. Each builder returns a model, a loss function and a batch maker."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.utils import parametrizations
from torch.nn.utils.rnn import pack_padded_sequence
from torch.utils.checkpoint import checkpoint

import stepfn as sf
from support import mse

ZOO = {}


def entry(builder):
    ZOO[builder.__name__] = builder
    return builder


def pairs(count=6):
    return torch.randn(count, 4), torch.randn(count, 2)


def mlp(*middle):
    return nn.Sequential(nn.Linear(4, 5, bias=False), *middle, nn.Tanh(), nn.Linear(5, 2))


class Net(nn.Module):
    """Named parts, and a forward pass given as a function."""

    def __init__(self, run, **parts):
        super().__init__()
        self.run = run
        for name, part in parts.items():
            setattr(self, name, part)

    def forward(self, x):
        return self.run(self, x)


@entry
def batch_norm():
    return mlp(nn.BatchNorm1d(5), nn.BatchNorm1d(5, momentum=0.3, affine=False)), mse, pairs


@entry
def frozen_and_unused():
    model = Net(lambda s, x: s.body(x), body=mlp(nn.Linear(5, 5)), spare=nn.Linear(3, 3))
    model.body[1].requires_grad_(False)
    return model, mse, pairs


@entry
def tied():
    model = nn.Sequential(nn.Embedding(7, 4), nn.Tanh(), nn.Linear(4, 7))
    model[2].weight = model[0].weight
    return model, lambda m, x: F.cross_entropy(m(x), (x + 1) % 7), lambda: torch.randint(7, (6,))


@entry
def checkpointed():
    model = Net(lambda s, x: checkpoint(s.body, x, use_reentrant=False), body=mlp(nn.Linear(5, 5)))
    return model, mse, pairs


class Clipped(torch.autograd.Function):
    """Old style, and not linear in its gradient: only the plain loop's scale gives its numbers."""

    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        return x * 2

    @staticmethod
    def backward(ctx, grad):
        return (grad * ctx.saved_tensors[0].abs()).clamp(-0.05, 0.05)


@entry
def custom_function():
    return Net(lambda s, x: Clipped.apply(s.body(x)), body=mlp()), mse, pairs


@entry
def packed_lstm():
    def loss_fn(model, batch):
        x, lengths = batch
        model.lstm.flatten_parameters()
        _, (h, _) = model.lstm(pack_padded_sequence(x, lengths.cpu(), True, enforce_sorted=False))
        return model.head(h[-1]).square().mean()

    model = Net(None, lstm=nn.LSTM(4, 3, 2, batch_first=True), head=nn.Linear(3, 1))
    return model, loss_fn, lambda: (torch.randn(3, 5, 4), torch.tensor([2, 5, 3]))


@entry
def gradient_penalty():
    def loss_fn(model, batch):
        x = batch[0].requires_grad_()
        out = model(x)
        (slope,) = torch.autograd.grad(out.sum(), x, create_graph=True)
        return (out - batch[1]).square().mean() + (slope.norm(dim=1) - 1).square().mean()

    return mlp(), loss_fn, pairs


@entry
def sparse_embedding():
    model = nn.Sequential(nn.Embedding(9, 3, sparse=True), nn.Linear(3, 1))
    return model, lambda m, x: m(x).square().mean(), lambda: torch.randint(9, (5, 2))


@entry
def graph_break():
    def run(self, x):
        hidden = self.first(x)
        return self.left(hidden) if hidden.mean().item() > 0 else self.right(hidden)

    parts = {
        "first": nn.Linear(4, 3, bias=False),
        "left": nn.Linear(3, 2),
        "right": nn.Linear(3, 2),
    }
    return Net(run, **parts), mse, pairs


@entry
def ignored_head_across_a_break():
    def run(self, x):
        outputs = self.main(x), self.aux(x)
        torch._dynamo.graph_break()
        return outputs[0] * 2

    return Net(run, main=nn.Linear(4, 2), aux=nn.Linear(4, 2)), mse, pairs


@entry
def parametrized():
    middle = parametrizations.weight_norm(nn.Linear(5, 5)), nn.Tanh()
    return mlp(*middle, parametrizations.spectral_norm(nn.Linear(5, 5))), mse, pairs


@entry
def old_weight_norm():
    with pytest.warns(FutureWarning):
        layer = nn.utils.weight_norm(nn.Linear(5, 5))
    layer.weight = layer.weight.detach()  # so that the reference can deep-copy it
    return mlp(layer), mse, pairs


@entry
def channels_last():
    model = nn.Sequential(nn.Conv2d(3, 4, 2), nn.ReLU(inplace=True), nn.Conv2d(4, 2, 2))
    model = model.to(memory_format=torch.channels_last)
    return model, lambda m, x: m(x).square().mean(), lambda: torch.randn(2, 3, 4, 4)


@entry
def reassigned_buffer():
    def run(self, x):
        self.seen = self.seen + x.mean(0)
        return self.body(x - self.seen)

    model = Net(run, body=mlp())
    model.register_buffer("seen", torch.zeros(4))
    return model, mse, pairs


@entry
def parameters_in_a_plain_list():
    model = Net(lambda s, x: s.body(x) * s.alias[0], body=mlp())
    model.alias = [model.body[-1].bias]
    return model, mse, pairs


@entry
def tanh_gelu():
    return mlp(nn.GELU("tanh"), nn.Linear(5, 5), nn.GELU()), mse, pairs


@entry
def hook_on_an_activation():
    def run(self, x):
        out = self.body(x)
        if out.requires_grad:
            out.register_hook(lambda grad: grad.clamp(-0.05, 0.05))
        return out

    return Net(run, body=mlp()), mse, pairs


@entry
def stopped_gradients():
    def run(self, x):
        with torch.no_grad():
            target = self.teacher(x)
        out = self.body(x)
        return out + (out.round() - out).detach() + target

    return Net(run, body=mlp(), teacher=mlp()), mse, pairs


@entry
def frozen_for_one_term():
    def loss_fn(model, batch):
        model.critic.requires_grad_(False)
        fooled = model.critic(model.maker(batch[0])).mean()
        model.critic.requires_grad_(True)
        return model.critic(batch[1]).square().mean() - fooled

    return Net(None, maker=mlp(), critic=nn.Linear(2, 1)), loss_fn, pairs


@entry
def frozen_by_assignment():
    def loss_fn(model, batch):
        model.critic.bias.requires_grad = False
        fooled = model.critic(batch[0]).mean()
        model.critic.bias.requires_grad = True
        return model.critic(batch[0]).square().mean() - fooled

    return Net(None, critic=nn.Linear(4, 1)), loss_fn, pairs


@entry
def eval_pass_then_training_pass():
    def loss_fn(model, batch):
        training = model.training
        with torch.no_grad():
            target = model.eval()(batch[0])
        return (model.train(training)(2 * batch[0]) - target).square().mean()

    return nn.Sequential(nn.Linear(4, 3, bias=False), nn.BatchNorm1d(3)), loss_fn, pairs


@entry
def spectral_norm_twice():
    def loss_fn(model, batch):
        return mse(model, batch) + model(2 * batch[0]).square().mean()

    return nn.utils.spectral_norm(nn.Linear(4, 2)), loss_fn, pairs


@entry
def buffer_written_in_backward():
    def run(self, x):
        def record(grad):
            self.seen.add_(grad.abs().sum())

        out = self.body(x)
        if out.requires_grad:
            out.register_hook(record)
        return out

    model = Net(run, body=mlp())
    model.register_buffer("seen", torch.zeros(()))
    return model, mse, pairs


@entry
def hook_installed_on_first_use():
    """As Hugging Face models do for `output_hidden_states`."""

    def run(self, x):
        if not hasattr(self, "installed"):
            self.installed = True
            self.body.register_forward_hook(lambda module, inputs, output: 2 * output)
        return self.body(x)

    return Net(run, body=mlp()), mse, pairs


@entry
def transformer():
    layer = nn.TransformerEncoderLayer(4, 2, 8, dropout=0.0, batch_first=True)
    model = nn.Sequential(layer, nn.Linear(4, 1))
    return model, lambda m, x: m(x).square().mean(), lambda: torch.randn(2, 3, 4)


def _encodings():
    from transformers import BatchEncoding

    ids = torch.randint(1, 20, (4, 6))
    mask = (torch.arange(6) < torch.tensor([[6], [3], [5], [2]])).long()
    labels = ids.masked_fill(mask == 0, -100)
    return BatchEncoding({"input_ids": ids, "attention_mask": mask, "labels": labels})


@entry
def hugging_face_gpt2():
    from transformers import GPT2Config, GPT2LMHeadModel

    def loss_fn(model, batch):
        return sf.Loss.from_mean(model(**batch).loss, (batch.labels[:, 1:] != -100).sum())

    sizes = {"n_embd": 8, "n_layer": 1, "n_head": 2, "vocab_size": 20, "n_positions": 8}
    rates = {"resid_pdrop": 0, "embd_pdrop": 0, "attn_pdrop": 0}
    ids = {"bos_token_id": 0, "eos_token_id": 0}
    model = GPT2LMHeadModel(GPT2Config(**sizes, **rates, **ids, use_cache=False))
    model.gradient_checkpointing_enable({"use_reentrant": False})
    return model, loss_fn, _encodings


class _Recompute(torch.autograd.Function):
    @staticmethod
    def forward(ctx, layer, x):
        ctx.layer = layer
        ctx.save_for_backward(x)
        return layer(x)

    @staticmethod
    def backward(ctx, gradient):
        x = ctx.saved_tensors[0].detach().requires_grad_()
        with torch.enable_grad():
            ctx.layer(x).backward(gradient)
        return None, x.grad


def recomputed(layer, x):
    """Checkpointing as people write it themselves."""
    return _Recompute.apply(layer, x)


def reentrant(layer, x):
    return checkpoint(layer, x, use_reentrant=True)
