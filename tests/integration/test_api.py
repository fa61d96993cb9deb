"""docs/api.md is the public surface: all of it exists as written there, and nothing else does."""

import inspect
import pkgutil
import re
from pathlib import Path

import pytest
import torch

import torchreparam as tr

PAGE = (Path(__file__).parents[2] / "docs" / "api.md").read_text()
ROWS = {
    name: (signature, rest)
    for name, signature, rest in re.findall(r"^\| `tr\.([\w.]+)(\(.*?\))` \|(.*?)\|", PAGE, re.M)
}


def public(namespace):
    return {name for name in dir(namespace) if not name.startswith("_")}


def find(name):
    return getattr(tr.nn, name[3:]) if name.startswith("nn.") else getattr(tr, name)


def test_the_page_lists_every_public_name():
    names = public(tr) - {"distributions", "nn", "pyro"} | {f"nn.{name}" for name in public(tr.nn)}
    assert names == ROWS.keys()


def test_every_other_module_is_private():
    def modules(package):
        return {each.name for each in pkgutil.iter_modules(package.__path__) if each.name[0] != "_"}

    assert (modules(tr), modules(tr.nn)) == ({"distributions", "nn", "pyro"}, set())


@pytest.mark.parametrize("name", ROWS)
def test_a_signature_is_as_written(name):
    found = inspect.signature(find(name))
    bare = [each.replace(annotation=each.empty) for each in found.parameters.values()]
    assert str(found.replace(parameters=bare, return_annotation=found.empty)) == ROWS[name][0]


@pytest.mark.parametrize(
    "name", [name for name in ROWS if name in tr.distributions.__all__ and name[0].isupper()]
)
def test_a_distribution_adds_only_what_is_listed(name):
    theirs = getattr(torch.distributions, name, torch.distributions.Distribution)
    # torch sets these on the instance, and we have them as properties.
    on_instance = name in ("Normal", "Laplace", "Gamma", "Dirichlet", "StudentT")
    inherited = public(theirs) | ({*theirs.arg_constraints} if on_instance else set())
    assert public(find(name)) - inherited == set(re.findall(r"`(\w+)`", ROWS[name][1]))


FAMILIES = re.findall(r"^\| `tr\.(\w+)\(.*?\)` \|.*?\|" + r" (yes )?\|" * 3, PAGE, re.M)


def example(name):
    row, family = torch.full((3,), 1 / 3), getattr(tr, name)
    if name == "MixtureSameFamily":
        return family(tr.Categorical(row), tr.Normal(row, row))
    if name == "MultivariateNormal":
        return family(row, row.diag())
    if name in ("RelaxedOneHotCategorical", "Multinomial"):
        return family(2, row)
    return family(row) if name in ("Dirichlet", "Bernoulli") or "Cat" in name else family(row, row)


@pytest.mark.parametrize("row", FAMILIES, ids=lambda row: row[0])
def test_a_family_has_what_the_table_says(row):
    def works(call):
        try:
            call()
        except (NotImplementedError, TypeError):
            return ""
        return "yes "

    assert len(FAMILIES) == 17  # all but Independent
    own = example(row[0])
    calls = own.rsample, lambda: own.sample((2,), noise="sobol"), lambda: tr.kl_divergence(own, own)
    assert tuple(map(works, calls)) == row[1:]
