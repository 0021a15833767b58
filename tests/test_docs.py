"""The examples in the README and the docs run, and their links lead somewhere."""

import inspect
import re
import runpy
import string
import types
from pathlib import Path

import pytest
import torch

import stepfn as sf
from stepfn import loop, optim, testing
from support import library

ROOT = Path(__file__).parent.parent
README, GUIDES = ROOT / "README.md", sorted((ROOT / "docs").glob("*.md"))
PAGES = [README, ROOT / "CHANGELOG.md", ROOT / "CONTRIBUTING.md", *GUIDES]


def code_of(page):
    return "\n".join(re.findall(r"```python\n(.*?)```", page.read_text("utf-8"), re.S))


def run(page):
    Path("example.py").write_text(code_of(page), "utf-8")
    return runpy.run_path(str(Path("example.py").resolve()), run_name=page.stem + "_page")


@pytest.mark.parametrize("page", [*filter(code_of, GUIDES)], ids=lambda page: page.name)
@pytest.mark.slow
def test_a_pages_examples_run(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert "assert" in code_of(page)
    run(page)


@pytest.mark.slow
def test_the_readmes_example_trains_as_the_plain_loop_does(tmp_path, monkeypatch):
    hf = library("transformers")
    monkeypatch.chdir(tmp_path)
    # A folder with the model's name takes the place of the download.
    tokens = ["<|endoftext|>", "Ġ", *string.ascii_letters, "."]
    tokenizer = hf.GPT2Tokenizer(vocab={token: n for n, token in enumerate(tokens)}, merges=[])
    tokenizer.save_pretrained("distilbert/distilgpt2")
    no_dropout = {"resid_pdrop": 0.0, "embd_pdrop": 0.0, "attn_pdrop": 0.0}
    model = hf.GPT2LMHeadModel(hf.GPT2Config(n_layer=1, n_embd=8, n_head=2, **no_dropout))
    model.save_pretrained("distilbert/distilgpt2")

    batch = run(README)["batch"]

    optimizer = torch.optim.AdamW(model.parameters(), 1e-4)
    for _ in range(10):
        optimizer.zero_grad()
        model(**batch).loss.backward()
        optimizer.step()
    tuned = hf.AutoModelForCausalLM.from_pretrained("tuned")
    assert not batch["attention_mask"].all()
    torch.testing.assert_close(tuned(**batch).logits, model(**batch).logits)


def test_the_page_of_examples_includes_its_scripts():
    """A formatter that takes a marker for Python turns it into text that includes nothing."""
    blocks = re.findall(r"```py3\n(.*?)\n```", (ROOT / "docs/examples.md").read_text("utf-8"), re.S)
    assert blocks
    for block in blocks:
        marker = re.fullmatch(r'--8<-- "(.+)"', block)
        assert marker and (ROOT / marker[1]).is_file(), block


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links(page):
    prose = re.sub(r"```.*?```", "", page.read_text("utf-8"), flags=re.S)
    for target in re.findall(r"\]\((?!https:)([^)#]+)", prose):
        assert (page.parent / target).exists(), target


@pytest.mark.parametrize("module", [sf, optim, loop, testing], ids=lambda module: module.__name__)
def test_each_public_name_is_in_the_reference_with_its_arguments_and_an_example(module):
    reference = "".join(page.read_text("utf-8") for page in ROOT.glob("docs/reference/*.md"))
    for name in module.__all__:
        value = getattr(module, name)
        assert inspect.ismodule(value) or re.search(rf"\.{name}\n|`{name}`", reference), name
        is_class = not isinstance(value, types.GenericAlias) and inspect.isclass(value)
        if inspect.isfunction(value) or (is_class and not issubclass(value, BaseException)):
            assert ">>>" in (doc := inspect.getdoc(value)), name
            if value not in (sf.TrainState, sf.Grads, optim.Optimizer):  # which nobody constructs
                assert [x for x in inspect.signature(value).parameters if f"{x}: " not in doc] == []
