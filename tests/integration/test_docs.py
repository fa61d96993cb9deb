"""The code in the README, the docs and the docstrings runs."""

import doctest
import re
from pathlib import Path

import pytest
import torch

import torchreparam as tr

ROOT = Path(__file__).parents[2]
BLOCK = re.compile(r"^```python\n(.*?)^```", re.DOTALL | re.MULTILINE)
PAGES = [
    page for page in [ROOT / "README.md", *ROOT.glob("docs/*.md")] if BLOCK.search(page.read_text())
]
PAGES.remove(ROOT / "docs/libraries.md")  # tests/clients/libraries.py runs it
PUBLIC = {name: getattr(tr, name) for name in tr.__all__}
PUBLIC |= {f"nn.{name}": getattr(tr.nn, name) for name in tr.nn.__all__}


@pytest.mark.parametrize("page", sorted(PAGES), ids=lambda page: page.name)
def test_a_pages_blocks_run_in_order(page):
    namespace = {"__name__": "__main__"}
    for block in BLOCK.findall(page.read_text()):
        exec(compile(block, str(page), "exec"), namespace)


@pytest.mark.parametrize("name", [name for name in PUBLIC if ">>>" in PUBLIC[name].__doc__])
def test_a_docstrings_example_gives_what_it_shows(backend, name):
    namespace = {"torch": torch, "tr": tr, **PUBLIC}
    example = doctest.DocTestParser().get_doctest(PUBLIC[name].__doc__, namespace, name, None, 0)
    assert doctest.DocTestRunner().run(example).failed == 0
