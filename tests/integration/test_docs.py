"""The code in the README, the docs and the docstrings runs."""

import doctest
import re

import pytest
import torch
from pages import PAGES, blocks

import torchreparam as tr

PUBLIC = {name: getattr(tr, name) for name in tr.__all__}
PUBLIC |= {f"nn.{name}": getattr(tr.nn, name) for name in tr.nn.__all__}


@pytest.mark.parametrize("page", [*filter(blocks, PAGES)], ids=lambda page: page.name)
def test_a_pages_blocks_run_in_order(page):
    namespace = {"__name__": "__main__"}
    for block in blocks(page):
        exec(block, namespace)


def anchors(page):
    headings = re.findall(r"^#+ (.*)", page.read_text(encoding="utf-8"), re.M)
    return {re.sub(r"[^\w -]", "", each.lower()).replace(" ", "-") for each in headings}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_every_link_leads_somewhere(page):
    for link in re.findall(r"\]\((?!http)([\w./#-]+)\)", page.read_text(encoding="utf-8")):
        path, _, anchor = link.partition("#")
        target = page.parent / path if path else page
        assert target.exists() and (not anchor or anchor in anchors(target)), link


@pytest.mark.parametrize("name", [name for name in PUBLIC if ">>>" in PUBLIC[name].__doc__])
def test_a_docstrings_example_gives_what_it_shows(backend, name):
    namespace = {"torch": torch, "tr": tr, **PUBLIC}
    example = doctest.DocTestParser().get_doctest(PUBLIC[name].__doc__, namespace, name, None, 0)
    assert doctest.DocTestRunner().run(example).failed == 0
