"""A two-tower model with a contrastive loss."""

import torch
import torch.nn.functional as F
from torch import nn

import stepfn as sf


def towers(*layers):
    model = nn.ModuleDict(
        {
            "left": nn.Sequential(nn.Linear(3, 6), *layers, nn.Tanh(), nn.Linear(6, 4)),
            "right": nn.Linear(2, 4),
            "unused": nn.Linear(2, 1),
        }
    )
    model.scale = nn.Parameter(torch.tensor(2.0))
    return model.double()


def couples(count=7):
    return {
        "a": torch.randn(count, 3).double(),
        "b": torch.randn(count, 2).double(),
        "id": torch.randperm(count),
    }


def embed(model, batch):
    a, b = model["left"](batch["a"]), model["right"](batch["b"])
    return {"a": a, "b": b, "ignored": model["unused"](batch["b"]), "id": batch["id"]}


def contrast(model, rows):
    logits = model.scale * rows["a"] @ rows["b"].T
    labels = torch.arange(len(rows["id"]), device=logits.device)
    metrics = {"hits": sf.Sum((logits.argmax(1) == labels).sum()), "id": sf.Concat(rows["id"])}
    return sf.Loss(F.cross_entropy(logits, labels, reduction="sum"), len(labels), metrics)


def whole_loss(model, batch):
    return contrast(model, embed(model, batch))
