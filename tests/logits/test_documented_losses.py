"""The steps for post-training in docs/finetuning.md, against losses written with torch alone."""

import re
import runpy

import pytest
import torch
import torch.nn.functional as F

from heads import head_products
from processes import ROOT
from support import assert_near

pytestmark = [pytest.mark.slow, pytest.mark.xdist_group("finetuning page")]


@pytest.fixture(scope="module")
def page(tmp_path_factory):
    text, folder = (ROOT / "docs/finetuning.md").read_text("utf-8"), tmp_path_factory.mktemp("page")
    (folder / "page.py").write_text(
        "".join(re.findall(r"```python\n(.*?)```", text, re.S)), "utf-8"
    )
    with pytest.MonkeyPatch.context() as patch, torch.random.fork_rng():
        patch.chdir(folder)
        torch.manual_seed(0)
        return runpy.run_path("page.py")


def policy(model, batch):
    logits = model(batch["input_ids"], batch["attention_mask"]).logits
    return torch.distributions.Categorical(logits=logits[:, :-1])


def dpo(model, pair, _):
    def likelihood(side):
        each = policy(model, side).log_prob(side["input_ids"][:, 1:])
        return (each * side["attention_mask"][:, 1:]).sum(1)

    with torch.no_grad(), model.disable_adapter():
        reference = likelihood(pair["chosen"]) - likelihood(pair["rejected"])
    margin = likelihood(pair["chosen"]) - likelihood(pair["rejected"])
    return F.softplus(0.1 * (reference - margin)).mean()


def grpo(model, batch, _):
    found, advantage = policy(model, batch), batch["advantage"][:, None]
    ratio = (found.log_prob(batch["input_ids"][:, 1:]) - batch["old"][:, 1:]).exp()
    clipped = torch.where(advantage > 0, ratio.clamp(max=1.2), ratio.clamp(min=0.8))
    place, prompt_lengths = torch.arange(ratio.shape[1]) + 1, torch.tensor([[1]] * 4 + [[3]] * 4)
    is_answer = (place >= prompt_lengths) & (place < batch["attention_mask"].sum(1, keepdim=True))
    return -(clipped * advantage + 0.01 * found.entropy())[is_answer].mean()


def distill(model, batch, teacher):
    given = batch["input_ids"], batch["attention_mask"]
    wanted, found = [
        torch.distributions.Categorical(logits=x(*given).logits) for x in (teacher, model)
    ]
    return torch.distributions.kl_divergence(wanted, found)[given[1] == 1].mean()


@pytest.mark.parametrize("plain", [dpo, grpo, distill])
def test_the_loss_and_its_gradient_are_plain_torch_s(plain, page):
    model, grads = page["tuned"], page[plain.__name__].grads
    batch = {dpo: page["pair"], grpo: page["rollouts"], distill: page["data"][0]}[plain]
    trained = {name: x for name, x in model.named_parameters() if x.requires_grad}
    with torch.no_grad():
        for param in trained.values():  # so that the clip and the margins are at work
            param.add_(torch.randn_like(param), alpha=0.5)
    with head_products() as rows:
        found = grads(grads.init(model), batch)
    loss = plain(model, batch, page["teacher"])
    expected = dict(zip(trained, torch.autograd.grad(loss, [*trained.values()]), strict=True))
    assert rows
    assert_near(found.total / found.weight, loss, rtol=1e-4, atol=1e-6)
    assert_near(found.mean(), expected, rtol=1e-3, atol=1e-7)
