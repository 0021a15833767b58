"""Backends that come from other packages."""

import shutil
import sys
from unittest import mock

import pytest

import stepfn as sf
from stepfn import optim
from support import dot
from test_demo import ROOT, python

CHECK = """
import torch, stepfn as sf
from stepfn import testing

testing.check_backend("traced")
step = sf.compile(sf.make_step(lambda m, x: (m["w"] * x).mean(), sf.optim.sgd(1.0)), "traced")
state, _ = step(step.init({"w": torch.zeros(())}), torch.tensor([1.0, 3.0]))
print(sf.compile_report(step).backend, sf.compile_report(step).graphs, state.params["w"].item())
"""


def test_the_example_installs_and_passes_the_check(tmp_path):
    source, site = shutil.copytree(ROOT / "examples/plugin", tmp_path / "source"), tmp_path / "site"
    options = ["--no-deps", "--no-build-isolation", "--no-index", "--target", site]
    python("-m", "pip", "install", *options, source)
    assert python("-c", CHECK, PYTHONPATH=str(site)).split() == ["traced", "2", "-2.0"]


def test_without_torch_xla_the_error_says_what_to_install():
    missing = mock.patch.dict(sys.modules, torch_xla=None)
    with missing, pytest.raises(sf.BackendError, match=r"pip install .*torch_xla=="):
        sf.compile(sf.make_step(dot, optim.sgd()), "xla")


@pytest.mark.parametrize(
    ("target", "message"),
    [("no_such_module:Mine", "cannot be loaded.*no_such_module"), ("json:loads", "no subclass")],
)
def test_a_bad_entry_point_is_named(target, message, tmp_path, monkeypatch):
    (folder := tmp_path / "mine-1.dist-info").mkdir()
    (folder / "METADATA").write_text("Name: mine\nVersion: 1\n")
    (folder / "entry_points.txt").write_text(f"[stepfn.backends]\nmine = {target}\n")
    monkeypatch.syspath_prepend(tmp_path)
    with pytest.raises(sf.BackendError, match=f"'mine'.*{message}"):
        sf.compile(sf.make_step(dot, optim.sgd()), "mine")
