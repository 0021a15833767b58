"""Each example, run small, learns."""

import math

import pytest

import lora
import maml
import memories
import multitask
import seq2seq
import set_prediction


def test_multitask():
    result = multitask.main(updates=80)
    assert result["macro_f1"] > 0.9 and result["ring_accuracy"] > 0.85
    assert result["pruned"] == pytest.approx(0.8, abs=1e-3)


def test_seq2seq():
    result = seq2seq.main(updates=80)
    assert result["perplexity"] < 2 and result["reward"] > 0.7  # By chance: 7, and 1/7.


def test_set_prediction():
    assert max(set_prediction.main(updates=120).values()) < 0.5


def test_memories():
    result = memories.main(calls=200)
    assert result["loss"] < math.log(memories.SYMBOLS) / 2  # which takes the memory
    assert result["dropped"] >= 4 and result["loss_scale"] < 2**20


def test_maml():
    result = maml.main(updates=100)
    assert result["after"] < 0.6 * result["before"]


@pytest.mark.slow
def test_lora_follows_the_plain_loop():
    try:
        ours, plain = zip(*lora.main(updates=3), strict=True)
    except OSError as error:
        pytest.skip(f"{lora.NAME} cannot be downloaded: {error}")
    assert ours == pytest.approx(plain, rel=1e-4)
    assert ours[-1] < ours[0] - 0.1
