"""The demo, from the checkout, under torchrun, and from an installed copy."""

import math
import shutil
import subprocess
import tracemalloc
from collections import Counter
from itertools import pairwise
from pathlib import Path

import pytest
import torch

import stepfn as sf
from processes import ROOT, python, torchrun
from stepfn.demo import text
from stepfn.demo.cli import main

pytestmark = pytest.mark.slow

QUICK = ["demo", "--updates", "5", "--backend", "eager"]


def bits(output):
    label, value = output.splitlines()[-1].split(": ")
    assert label == "validation bits per byte"
    return float(value)


def test_the_default_run_beats_byte_pairs(capsys):
    held_out = text.hold_out(text.read(None))[1].tolist()
    pairs, firsts = Counter(pairwise(held_out)), Counter(held_out[:-1])
    best_pairs = -sum(n * math.log2(n / firsts[a]) for (a, _), n in pairs.items()) / len(held_out)
    assert main(["demo"]) == 0
    output = capsys.readouterr()
    assert bits(output.out) < min(3.0, best_pairs)
    assert "600/600" in output.err


def test_two_ranks_give_the_single_process_result(capsys):
    output = torchrun("-m", "stepfn", *QUICK)
    assert output.count("validation bits") == 1
    main(QUICK)
    assert bits(output) == pytest.approx(bits(capsys.readouterr().out), abs=2e-3)


def test_out_keeps_a_log_and_resumes(tmp_path, capsys):
    for _ in range(2):
        assert main([*QUICK, "--out", str(tmp_path)]) == 0
    first, second = capsys.readouterr().out.split("Resuming after 5 updates")
    assert f"{bits(second):.3f}" in first
    assert [path.name for path in (tmp_path / "checkpoints").iterdir()] == ["step-00000005"]
    assert (tmp_path / "log.jsonl").read_text().count('"loss"') == 1


def test_a_run_does_not_go_on_with_another_text_of_the_same_length(tmp_path, capsys):
    command = [*QUICK, "--text", str(path := tmp_path / "text"), "--out", str(tmp_path)]
    path.write_bytes(b"one text" * 500)
    assert main(command) == 0
    path.write_bytes(b"the next" * 400 + b"one text" * 100)  # with the same held-out part
    assert main([*command, "--updates", "10"]) != 0
    assert "the examples" in capsys.readouterr().err


@pytest.mark.parametrize("precision", ["bf16", "fp16"])
def test_any_bytes_will_do(precision, tmp_path, capsys):
    (tmp_path / "data").write_bytes(bytes(range(250)) * 4)
    options = ["--text", str(tmp_path / "data"), "--precision", precision, "--updates", "1"]
    assert main([*QUICK, *options]) == 0
    assert 0 < bits(capsys.readouterr().out) < 10


@pytest.mark.parametrize(
    ("content", "message"), [(None, "cannot read"), (b"", "is empty"), (b"short", "only 5 bytes")]
)
def test_a_bad_file_gets_one_line(content, message, tmp_path, capsys):
    path = tmp_path / "text.txt"
    if content is not None:
        path.write_bytes(content)
    assert main(["demo", "--text", str(path)]) == 1
    (line,) = capsys.readouterr().err.splitlines()
    assert message in line and str(path) in line


def test_a_tilde_in_the_path_is_the_home_directory(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    (tmp_path / "notes.txt").write_bytes(words := b"a" * text.SHORTEST)
    assert text.read(Path("~/notes.txt")) == words


def test_the_text_is_in_memory_once(tmp_path):
    (tmp_path / "text").write_bytes(bytes(10**7))
    tracemalloc.start()
    try:
        training, held_out = text.hold_out(text.read(tmp_path / "text"))
        assert tracemalloc.get_traced_memory()[1] < 1.1 * 10**7
    finally:
        tracemalloc.stop()
    assert (len(training), len(held_out)) == (9 * 10**6, 10**6)


@pytest.mark.parametrize("length", [9, 10, 11, 12])
def test_each_held_out_byte_is_predicted_once(length):
    batches = text.every_window(torch.arange(length), length=4, batch_size=2)
    assert torch.cat([b[:, 1:].flatten() for b in batches]).tolist() == list(range(1, length))


@pytest.mark.parametrize("route", ["wheel", "git"])
def test_an_installed_copy_runs_outside_the_checkout(route, tmp_path):
    source, site = tmp_path / "source", tmp_path / "site"
    for folder in ("stepfn", "backends"):
        shutil.copytree(ROOT / folder, source / folder, ignore=shutil.ignore_patterns("*.pyc"))
    for name in ("pyproject.toml", "README.md"):
        shutil.copy(ROOT / name, source)
    offline = ["--no-deps", "--no-build-isolation", "--no-index"]
    if route == "wheel":
        python("-m", "pip", "wheel", *offline, "--wheel-dir", tmp_path, source)
        (package,) = tmp_path.glob("*.whl")
    else:
        author = ["-c", "user.name=test", "-c", "user.email=test@example.com"]
        for command in (["init"], ["add", "."], [*author, "commit", "-m", "Add all"]):
            subprocess.run(["git", *command], cwd=source, check=True, capture_output=True)
        package = f"git+{source.as_uri()}"
    python("-m", "pip", "install", *offline, "--target", site, package)

    script = (
        "import runpy, stepfn, stepfn_backends.cuda_graphs as backend; "
        "print(stepfn.__file__, backend.__file__); runpy.run_module('stepfn', run_name='__main__')"
    )
    output = python("-c", script, *QUICK, cwd=tmp_path, PYTHONPATH=str(site))
    assert output.splitlines()[0].count(str(site)) == 2
    assert bits(output) < 8
    assert (site / "stepfn" / "py.typed").exists()


def test_the_check_needs_no_extra_and_tries_the_ranks(tmp_path):
    script = tmp_path / "check.py"
    script.write_text(
        "import sys\n"
        "sys.modules.update(hypothesis=None, cloudpickle=None)\n"
        "from stepfn.compiler import compile\n"
        "from stepfn.demo.cli import main\n"
        "from stepfn.testing import _machine\n"
        "_machine._BACKENDS, compile._FASTEST['cpu'] = ('eager', 'cuda_graphs'), 'eager'\n"
        "sys.exit(main(['check']))\n"
    )
    lines = torchrun(script).splitlines()
    assert lines[0].startswith(f"stepfn {sf.__version__}, torch {torch.__version__}")
    assert "skipped cuda_graphs: it needs a CUDA device" in lines
    assert sum(line.startswith("ok") for line in lines) == 15 and lines[-1] == "All passed."


def test_the_check_fails_on_a_wrong_backend_or_a_missing_device(monkeypatch, capsys):
    def inflating(self, step, state, batch):
        new, metrics = step(state, batch)
        return new.replace(params={name: 2 * x for name, x in new.params.items()}), metrics

    monkeypatch.setattr("stepfn.testing._machine._BACKENDS", ["eager"])
    monkeypatch.setattr("stepfn_backends.eager.Eager.call", inflating)
    assert main(["check"]) == 1
    assert "FAILED  eager: " in capsys.readouterr().out
    assert main(["check", "--device", "gpu"]) == 1
    assert "cannot use the device 'gpu'" in capsys.readouterr().err
