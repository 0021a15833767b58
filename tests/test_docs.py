"""The examples in the README and the docs run, and their links lead somewhere."""

import inspect
import re
import runpy
import types
from pathlib import Path

import pytest

import stepfn as sf
from stepfn import loop, optim, testing

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
EXAMPLES = {p.name: re.findall(r"```python\n(.*?)```", p.read_text("utf-8"), re.S) for p in PAGES}


@pytest.mark.parametrize("name", [name for name, blocks in EXAMPLES.items() if blocks])
@pytest.mark.slow
def test_a_pages_examples_run(name, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    source = "\n".join(EXAMPLES[name])
    assert "assert" in source
    (tmp_path / "example.py").write_text(source, "utf-8")
    runpy.run_path(str(tmp_path / "example.py"), run_name=Path(name).stem + "_page")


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
