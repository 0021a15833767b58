"""The examples in docstrings take the usual imports for granted, and run in an empty folder."""

import pytest
import torch
import torch.nn.functional as F

import stepfn as sf
from stepfn import loop, optim, testing


@pytest.fixture(autouse=True)
def _for_examples(request):
    if isinstance(request.node, pytest.DoctestItem):
        modules = {"torch": torch, "nn": torch.nn, "F": F, "sf": sf}
        request.node.dtest.globs.update(modules, loop=loop, optim=optim, testing=testing)
        request.getfixturevalue("monkeypatch").chdir(request.getfixturevalue("tmp_path"))
