"""Padded batches of tokens, and small language models for them."""

import torch
import torch.nn.functional as F
from torch import nn

import stepfn as sf

MASKS = {"attention_mask": ["input_ids", "labels"]}
VOCABULARY = 41


def tokens(*lengths, width=None, left=False):
    """About two thirds of each example have labels."""
    width = width or max(lengths)
    mask = (torch.arange(width) < torch.tensor(lengths)[:, None]).long()
    mask = mask.flip(1) if left else mask
    ids = torch.randint(1, VOCABULARY, mask.shape) * mask
    asked = (mask.cumsum(1) > mask.sum(1, keepdim=True) // 3) & mask.bool()
    return {"input_ids": ids, "attention_mask": mask, "labels": ids.masked_fill(~asked, -100)}


class Model(nn.Module):
    """Each position also sees the mean of its example's tokens."""

    def __init__(self, bias=True, tied=False):
        super().__init__()
        self.embed, self.mix = nn.Embedding(VOCABULARY, 8), nn.Linear(8, 8)
        self.head = nn.Linear(8, VOCABULARY, bias=bias)
        if tied:
            self.head.weight = self.embed.weight

    def forward(self, ids, mask):
        x, mask = self.embed(ids), mask[..., None]
        mean = (x * mask).sum(1, keepdim=True) / mask.sum(1, keepdim=True).clamp(min=1)
        return self.head(self.mix(x + mean).tanh())


def loss_fn(model, batch):
    logits, labels = model(batch["input_ids"], batch["attention_mask"]), batch["labels"]
    total = F.cross_entropy(logits.flatten(0, 1), labels.flatten(), reduction="sum")
    return sf.Loss(total, (labels != -100).sum())


def policy_loss(model, batch):
    """With an entropy, and an accuracy as a metric."""

    def scores(logits, labels):
        log_probs = logits.float().log_softmax(-1)
        chosen = log_probs.gather(-1, labels.clamp(min=0)[:, None])[:, 0]
        return -chosen + 0.3 * (log_probs.exp() * log_probs).sum(-1)

    logits, labels = model(batch["input_ids"], batch["attention_mask"]), batch["labels"]
    total = (sf.per_token(scores, logits, labels) * (labels != -100)).sum()
    right = sf.Sum((logits.argmax(-1) == labels).sum())
    return sf.Loss(total, (labels != -100).sum(), {"right": right})


def pretrained_kind(name):
    """A tiny Hugging Face model, the name of its head, and its loss."""
    import transformers as hf

    common = {"vocab_size": VOCABULARY, "bos_token_id": 0, "eos_token_id": 0, "pad_token_id": 0}
    decoder = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, **common}
    decoder |= {"num_attention_heads": 2, "num_key_value_heads": 2, "use_cache": False}
    if name == "gpt2":
        quiet = dict.fromkeys(["resid_pdrop", "embd_pdrop", "attn_pdrop"], 0.0)
        config = hf.GPT2Config(n_embd=16, n_layer=1, n_head=2, use_cache=False, **quiet, **common)
    elif name == "distilbert":
        sizes = {"dim": 16, "hidden_dim": 16, "n_layers": 1, "n_heads": 2}
        config = hf.DistilBertConfig(dropout=0.0, attention_dropout=0.0, **sizes, **common)
        return hf.DistilBertForMaskedLM(config), "vocab_projector", masked_loss
    elif name == "bart":
        sizes = {"d_model": 16, "encoder_layers": 1, "decoder_layers": 1, "dropout": 0.0}
        sizes |= {"encoder_ffn_dim": 16, "decoder_ffn_dim": 16, "use_cache": False}
        model = hf.BartForConditionalGeneration(hf.BartConfig(**sizes, **common))
        model.final_logits_bias.normal_()
        return model, "lm_head", masked_loss
    elif name == "gemma2":
        config = hf.Gemma2Config(head_dim=8, final_logit_softcapping=0.2, **decoder)
    else:
        config = hf.LlamaConfig(**decoder)
    return hf.AutoModelForCausalLM.from_config(config), "lm_head", causal_loss


def causal_loss(model, batch):
    return sf.Loss.from_mean(model(**batch).loss, (batch["labels"][:, 1:] != -100).sum())


def masked_loss(model, batch):
    return sf.Loss.from_mean(model(**batch).loss, (batch["labels"] != -100).sum())
