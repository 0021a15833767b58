"""The examples with several networks or optimizers learn, and equal plain PyTorch loops."""

import copy
import itertools
import math
import random

import pytest
import torch
import torch.nn.functional as F
from torch.utils.data import default_collate

import byol
import dqn
import pinn
import two_towers
import wgan
from support import assert_holds, assert_near, plain_loop, run

EXACT = {"rtol": 1e-7, "atol": 1e-9}  # in float64


def doubled(batch):
    return torch.utils._pytree.tree_map(lambda x: x.double() if x.is_floating_point() else x, batch)


def first(count, batches):
    return [doubled(batch) for batch in itertools.islice(batches, count)]


def descend(optimizer, loss):
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()


@pytest.mark.slow
def test_wgan_learns():
    result = wgan.main(updates=150)
    assert result["mean"] == pytest.approx([2, -1], abs=0.2)
    assert result["spread"] == pytest.approx([0.5, 1], abs=0.2)


def test_wgan_follows_the_plain_loop():
    model, batches, step = wgan.networks().double(), first(4, wgan.batches(16)), wgan.build(4)
    state, history = run(step, step.init(model), batches)

    critic, generator = model["critic"], model["generator"]
    for_critic = torch.optim.Adam(critic.parameters(), 1e-2, betas=(0.0, 0.9))
    for_generator = torch.optim.Adam(generator.parameters(), 1e-2, betas=(0.0, 0.9))
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(for_generator, 4)
    for batch, metrics in zip(batches, history, strict=True):
        distances = []
        for turn in range(5):
            real, mix = batch["real"][:, turn], batch["mix"][:, turn]
            fake = generator(batch["noise"][:, turn]).detach()
            between = ((1 - mix) * real + mix * fake).requires_grad_()
            (slope,) = torch.autograd.grad(critic(between).sum(), between, create_graph=True)
            distances.append((critic(real) - critic(fake)).mean())
            descend(for_critic, 0.1 * ((slope.norm(dim=1) - 1) ** 2).mean() - distances[-1])
        descend(for_generator, loss := -critic(generator(batch["noise"][:, 5])).mean())
        schedule.step()
        assert_near(metrics["critic/distance"], sum(distances) / 5, **EXACT)
        assert_near(metrics["generator/loss"], loss, **EXACT)
    assert_holds(state, model, **EXACT)


def test_dqn_learns_the_true_values():
    best = [max(0.5 * 0.8**cell, 0.8 ** (5 - cell)) for cell in range(6)]
    left, right = [0.5] + [0.8 * v for v in best[:-1]], [0.8 * v for v in best[1:]] + [1.0]
    assert_near(
        torch.tensor(dqn.main(updates=200)), torch.tensor([left, right]).T, rtol=0, atol=0.02
    )


def test_dqn_follows_the_plain_loop():
    random.seed(0)
    moves = [dqn.move(cell, action)[1] for cell in range(6) for action in range(2)]
    batches = [doubled(default_collate(random.choices(moves, k=8))) for _ in range(25)]
    model, step = dqn.networks().double(), dqn.build()
    state, _ = run(step, step.init(model), batches)

    online, target, rows = model["online"], model["target"], torch.arange(8)
    optimizer = torch.optim.Adam(online.parameters(), 1e-2)
    for count, (view, action, reward, done, after) in enumerate(batches, start=1):
        future = target(after)[rows, online(after).argmax(1)]
        goal = torch.where(done, reward, reward + 0.8 * future)
        optimizer.zero_grad()
        F.huber_loss(online(view)[rows, action], goal).backward()
        torch.nn.utils.clip_grad_norm_(online.parameters(), 1.0)
        optimizer.step()
        if count % 10 == 0:
            target.load_state_dict(online.state_dict())
    assert_holds(state, model, **EXACT)


def test_two_towers_learn():
    assert two_towers.main(updates=50)["recall"] > 0.8  # By chance: 1/64.


def test_two_towers_follow_the_plain_loop(rank=0, size=1):
    """distributed/rank_checks.py runs this and the last on several ranks."""

    def whole(model, batch):
        images, texts = model.image(batch[0]), model.text(batch[1])
        logits = model.log_scale.exp() * F.cosine_similarity(images[:, None], texts[None], dim=2)
        return -(logits.log_softmax(0) + logits.log_softmax(1)).diag().mean() / 2

    model, step = two_towers.Towers().double(), two_towers.build()
    batches = [doubled(two_towers.pairs(count).tensors) for count in (16, 13, 5, 2)]
    own = [tuple(x.tensor_split(size)[rank] for x in batch) for batch in batches]
    state, history = run(step, step.init(model), own)

    expected, losses = plain_loop(model, whole, batches, lambda p: torch.optim.AdamW(p, 1e-2))
    assert [metrics["loss"].item() for metrics in history] == pytest.approx(losses)
    assert_holds(state, expected, **EXACT)


def test_byol_learns():
    result = byol.main(updates=100)
    assert result["before"] < 0.6 and result["after"] > 0.9


def test_byol_follows_the_plain_loop():
    model, batches, step = byol.Byol().double(), first(6, byol.batches(16)), byol.build(6)
    state, _ = run(step, step.init(model), batches)

    student, teacher = model.student, model.teacher
    optimizer = torch.optim.AdamW([*student.parameters(), *model.predictor.parameters()], 1e-2)
    for index, (a, b) in enumerate(batches):
        p, q = (F.normalize(model.predictor(student(x))) for x in (a, b))
        y, z = (F.normalize(teacher(x)) for x in (a, b))
        descend(optimizer, ((p - z) ** 2 + (q - y) ** 2).sum(1).mean() / 2)
        decay = 1 - 0.1 * (1 + math.cos(math.pi * index / 6)) / 2
        for name, old in teacher.state_dict().items():
            new = student.state_dict()[name]
            old.copy_(decay * old + (1 - decay) * new if old.is_floating_point() else new)
    assert_holds(state, model, **EXACT)


def test_pinn_learns():
    errors = pinn.main(adam_updates=100, lbfgs_updates=10)
    assert errors["lbfgs"] < min(1e-3, errors["adam"] / 10)


def test_pinn_follows_the_plain_loop():
    model = pinn.network()
    found = pinn.solve(copy.deepcopy(model), adam_updates=10, lbfgs_updates=2)

    def closure():
        model.zero_grad()
        x = torch.linspace(-1, 1, 64, dtype=torch.float64)[:, None].requires_grad_()
        (slope,) = torch.autograd.grad((u := model(x)).sum(), x, create_graph=True)
        (curvature,) = torch.autograd.grad(slope.sum(), x, create_graph=True)
        loss = F.mse_loss(-curvature, math.pi**2 * (math.pi * x).sin()) + (u[[0, -1]] ** 2).mean()
        loss.backward()
        return loss

    adam = torch.optim.Adam(model.parameters(), 1e-2)
    lbfgs = torch.optim.LBFGS(model.parameters(), line_search_fn="strong_wolfe")
    for ours, optimizer, updates in zip(found, (adam, lbfgs), (10, 2), strict=True):
        for _ in range(updates):
            optimizer.step(closure)
        assert_near(ours.state_dict(), model.state_dict(), rtol=1e-6, atol=1e-7)
