"""Each example, run small, learns."""

import math

import pytest
import torch

import maml
import memories
import multitask
import ppo
import seq2seq
import set_prediction
import stepfn as sf
from support import assert_holds, assert_same, on, plain_loop, run


def test_multitask():
    result = multitask.main(updates=80)
    assert result["macro_f1"] > 0.9 and result["ring_accuracy"] > 0.85
    assert result["pruned"] == pytest.approx(0.8, abs=1e-3)


@pytest.mark.slow
def test_seq2seq():
    result = seq2seq.main(updates=80)
    assert result["perplexity"] < 2 and result["reward"] > 0.7  # By chance: 7, and 1/7.


@pytest.mark.slow
def test_set_prediction():
    assert max(set_prediction.main(updates=120).values()) < 0.5


def test_memories():
    result = memories.main(calls=200)
    assert result["loss"] < math.log(memories.SYMBOLS) / 2  # which takes the memory
    assert result["dropped"] >= 4 and result["loss_scale"] < 2**20


def test_a_masked_memory_equals_one_that_grows():
    limit, length = memories.LIMIT, memories.LENGTH
    model, batches = memories.Model(), list(memories.microbatches(4))
    torch.nn.init.normal_(model.attention)
    kept, sizes = [torch.zeros(memories.STREAMS, 0, memories.WIDTH)], []

    def growing(model, batch):
        sizes.append(size := kept[0].shape[1])
        states = torch.cat([kept[0], model.embed(batch["tokens"])], dim=1)
        kept[0] = states[:, -limit:].detach()
        future = torch.full((length, size + length), -torch.inf).triu(size + 1)
        logits = model.head((model.attention[:, limit - size :] + future).softmax(1) @ states)
        return torch.nn.functional.cross_entropy(logits.mT, batch["targets"])

    expected, _ = plain_loop(model, growing, batches, lambda p: torch.optim.SGD(p, 0.5))
    step = sf.make_step(memories.loss_fn, sf.optim.sgd(0.5))
    state, _ = run(step, step.init(model, carry=memories.empty_memory()), batches)
    assert sizes == [0, 4, 6, 6]
    assert_holds(state, expected)


def test_maml():
    result = maml.main(updates=100)
    assert result["after"] < 0.6 * result["before"]


@pytest.mark.slow
@on("eager", "recorded", seldom=("inductor",))
def test_ppo(backend):
    falls = ppo.main(rounds=30, backend=backend)
    assert sum(falls[-5:]) < sum(falls[:5]) / 2


@pytest.mark.slow
def test_grpo_learns_and_resumes_with_the_same_rollouts(tmp_path):
    import grpo

    whole = grpo.main(tmp_path / "whole", updates=40)
    assert grpo.reward(whole[0]).mean() < 0.4 and grpo.reward(torch.cat(whole[-5:])).mean() > 0.6
    assert_same(grpo.main(tmp_path / "stopped", updates=14), whole[:14])
    assert_same(grpo.main(tmp_path / "stopped", updates=25), whole[10:25])


@pytest.mark.slow
def test_lora_resumes_and_saves_an_adapter_that_peft_loads(tmp_path):
    from peft import AutoPeftModelForCausalLM

    import lora

    try:
        tokenizer = lora.AutoTokenizer.from_pretrained(lora.NAME)
    except OSError as error:
        pytest.skip(f"{lora.NAME} cannot be downloaded: {error}")
    first, second = (lora.main(tmp_path, updates) for updates in (1, 2))
    assert second.updates == 2 and second[0]["applied"] == 1
    assert second.validations[-1]["loss"] < first.validations[-1]["loss"]

    model = AutoPeftModelForCausalLM.from_pretrained(tmp_path / "adapter", dtype=torch.float32)
    loss = model(**lora.encode(tokenizer, [lora.chat(1, 3), lora.chat(2, 5)])).loss
    assert loss.item() == pytest.approx(second.validations[-1]["loss"], rel=1e-4)
    saved = sum(file.stat().st_size for file in tmp_path.glob("checkpoints/step-*2/*"))
    assert saved < 4 * (tmp_path / "adapter/adapter_model.safetensors").stat().st_size
