"""The examples in docstrings take these imports for granted."""

import pytest
import torch
import torch.nn.functional as F

import stepfn as sf


@pytest.fixture(autouse=True)
def _imports(doctest_namespace):
    doctest_namespace.update(torch=torch, nn=torch.nn, F=F, sf=sf, optim=sf.optim, loop=sf.loop)
