"""Backends that come from other packages."""

import shutil
import sys
from unittest import mock

import pytest
import torch

import stepfn as sf
from processes import ROOT, python
from stepfn import optim, testing
from support import dot, t, weight

pytestmark = pytest.mark.compile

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


class Blocked(sf.Backend):
    def obstacle(self):
        return "nothing is plugged in"

    def home(self):
        raise AssertionError


class NoStage(sf.Backend):
    def compile_stage(self, stage):
        pass


class NoResult(sf.Backend):
    def call(self, step, state, batch):
        step(state, batch)


class NoDevice(sf.Backend):
    def home(self):
        return "cpu"


class InPieces(sf.Backend):
    def compile_stage(self, stage):
        return torch.compile(stage, backend="aot_eager")


class Counted(sf.Backend):
    instances = 0

    def __init__(self, device, strict):
        super().__init__(device, strict)
        Counted.instances += 1


@pytest.fixture
def plug(tmp_path, monkeypatch):
    def register(target):
        (folder := tmp_path / "mine-1.dist-info").mkdir()
        (folder / "METADATA").write_text("Name: mine\nVersion: 1\n")
        (folder / "entry_points.txt").write_text(f"[stepfn.backends]\nmine = {target}\n")
        monkeypatch.syspath_prepend(tmp_path)
        return sf.compile(sf.make_step(dot, optim.sgd()), "mine")

    return register


@pytest.mark.parametrize(
    ("target", "message"),
    [
        ("no_such_module:Mine", "'mine' cannot be loaded.*no_such_module"),
        ("json:Mine", "'mine' cannot be loaded.*Mine"),
        ("json:loads", "'mine'.*not a subclass"),
        ("test_plugins:Blocked", "mine backend cannot run on cpu: nothing is plugged in"),
        ("test_plugins:NoStage", r"compile_stage\(\) of the backend 'mine'.*None"),
        ("test_plugins:NoResult", r"call\(\) of the backend 'mine'.*None"),
        ("test_plugins:NoDevice", r"home\(\) of the backend 'mine'.*'cpu'"),
    ],
)
def test_a_faulty_plug_in_is_named(plug, target, message):
    with pytest.raises(sf.BackendError, match=message):
        step = plug(target)
        step(step.init(weight()), t(1))


def test_one_instance_serves_init_and_every_call(plug):
    step = plug("test_plugins:Counted")
    for _ in range(2):
        step(step.init(weight()), t(1))
    assert Counted.instances == 1


def test_compiling_in_pieces_fails_the_check(plug):
    plug("test_plugins:InPieces")
    with pytest.raises(testing.LawError, match=r"across a graph break.*other"):
        testing.check_backend("mine")
