"""`torchreparam.distributions` stands for `torch.distributions`."""

import importlib
import importlib.util
import pickle
import pkgutil

import pytest
import torch
from torch import distributions as td

import torchreparam as tr
import torchreparam.distributions as D

OURS = {
    name
    for name in tr.__all__
    if isinstance(getattr(tr, name), type) and issubclass(getattr(tr, name), td.Distribution)
} | {"kl_divergence"}
SUBMODULES = [each.name for each in pkgutil.iter_modules(td.__path__)]


def test_a_star_import_gives_ours_where_we_have_one_and_otherwise_torchs():
    found = {}
    exec("from torchreparam.distributions import *", found)
    del found["__builtins__"]
    assert found == {
        name: getattr(tr if name in OURS else td, name) for name in {*td.__all__, *OURS}
    }


@pytest.mark.parametrize("name", sorted(OURS - {"kl_divergence"}))
def test_a_class_subclasses_its_namesake_and_is_pickled_by_its_first_path(name):
    ours, theirs = getattr(D, name), getattr(td, name, td.Distribution)
    assert ours is not theirs and issubclass(ours, theirs)
    assert pickle.dumps(ours, 0).startswith(f"ctorchreparam\n{name}\n".encode())
    assert theirs.__module__.startswith("torch.distributions.")


def test_every_submodule_has_all_that_torchs_has():
    for name in SUBMODULES:
        ours, theirs = (importlib.import_module(f"{each.__name__}.{name}") for each in (D, td))
        assert getattr(D, name) is ours
        assert importlib.util.find_spec(f"{D.__name__}.{name}") is not None
        for key, value in vars(theirs).items():
            if key in OURS and key in theirs.__all__:
                assert getattr(ours, key) is getattr(tr, key) is not value
            elif not key.startswith("__"):
                assert getattr(ours, key) is value


def test_an_import_moves_by_its_first_word():
    from torchreparam.distributions.constraints import positive
    from torchreparam.distributions.kl import kl_divergence, register_kl
    from torchreparam.distributions.normal import Normal

    class Point(D.Distribution):
        arg_constraints = {}

    register_kl(Point, Normal)(lambda p, q: q.scale)
    assert Normal is tr.Normal and positive is td.constraints.positive
    assert kl_divergence(Point(), Normal(0.0, 2.0)) == torch.tensor(2.0)
