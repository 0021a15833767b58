"""The race runs and checks its entrants. No test depends on how long anything takes."""

import pytest
import torch
from torch import nn

from processes import ROOT, python

pytestmark = pytest.mark.slow


def test_a_race_prints_a_row_for_each_entrant():
    options = ["--entrants", "stepfn-eager", "eager", "--rounds", "2", "--microbatches", "2"]
    output = python("-m", "benchmarks", "tiny-gpt", *options, cwd=ROOT)
    rows = [[cell.strip() for cell in line.split("|")[1:-1]] for line in output.splitlines()[-2:]]
    assert [row[0] for row in rows] == ["stepfn-eager", "eager"]
    assert rows[0][2] == "1.00 (1.00 to 1.00)"
    parameters = 118_528
    assert all(float(row[3]) * 2**20 > 4 * 4 * parameters for row in rows)


def test_entrants_that_do_other_work_are_caught(monkeypatch):
    monkeypatch.syspath_prepend(ROOT)
    from benchmarks.race import check_losses

    with pytest.raises(SystemExit, match="b and a do not do the same work"):
        check_losses({"a": [1.0, 0.9], "b": [1.0, 0.8]}, tolerance=1e-4)


def test_cached_grad_keeps_the_memory_of_one_microbatch(monkeypatch):
    monkeypatch.syspath_prepend(ROOT)
    from benchmarks import contrastive

    model = nn.ModuleList([contrastive.tower(), contrastive.tower()]).to(contrastive.DEVICE)
    rows = [contrastive.compare(model, n, tokens=32, rounds=2).split("|") for n in (1, 10)]
    (plain, cached), (plain_at_ten, cached_at_ten) = (map(float, row[3:5]) for row in rows)
    assert plain_at_ten > 9 * plain
    assert cached_at_ten < 1.2 * cached < 1.5 * plain


def test_the_small_race_runs():
    output = python("-m", "benchmarks.small", "uncompiled", cwd=ROOT)
    assert output.splitlines()[-1].startswith("| uncompiled |")


def test_the_cost_of_trials_is_measured(monkeypatch):
    monkeypatch.syspath_prepend(ROOT)
    from benchmarks import trials

    tried, plain = (trials.timed("uncompiled", x, steps=2) for x in (True, False))
    assert tried.in_trials > 0 == plain.in_trials


@pytest.mark.parametrize("name", ["cross-entropy", "grpo", "dpo", "distillation"])
def test_a_fused_head_takes_a_fraction_of_the_memory(name, monkeypatch):
    monkeypatch.syspath_prepend(ROOT)
    from benchmarks import logits

    monkeypatch.setattr(logits, "PEER_CHUNKS", [256])
    model, labels = logits.Heads(8192, 2000, 8), torch.randint(2000, (8, 1024))
    results = logits.race(name, model, labels, rounds=1)
    assert results["stepfn"][1] < results["plain"][1] / 4
