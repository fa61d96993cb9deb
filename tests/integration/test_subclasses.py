"""Subclasses that are modules, and what a family says of a method that it lacks."""

import copy

import pytest
import torch
from torch import distributions as td
from torch.testing import assert_close

import torchreparam as tr

pytestmark = pytest.mark.usefixtures("backend")
T = torch.tensor


def squashed(loc, scale):
    return td.TransformedDistribution(td.Normal(loc, scale), td.TanhTransform())


# Our family, torch's, their arguments, and a value.
FAMILIES = {
    "Normal": (tr.Normal, td.Normal, {"loc": [0.5, 1.0], "scale": [1.0, 2.0]}, 0.3),
    "TanhNormal": (tr.TanhNormal, squashed, {"loc": [0.5, 1.0], "scale": [1.0, 2.0]}, 0.3),
    "logits": (tr.Categorical, td.Categorical, {"logits": [0.5, 1.0]}, 1),
    "probs": (tr.Categorical, td.Categorical, {"probs": [0.25, 0.75]}, 1),
}


def as_buffer(module, name, tensor):
    delattr(module, name)
    module.register_buffer(name, tensor)


def as_parameter(module, name, tensor):
    setattr(module, name, torch.nn.Parameter(tensor))


@pytest.mark.parametrize("register", [as_buffer, as_parameter])
@pytest.mark.parametrize("family", FAMILIES)
def test_a_module_may_register_the_parameters(family, register):
    ours, theirs, arguments, value = FAMILIES[family]

    class Prior(torch.nn.Module, ours):
        def __init__(self):
            torch.nn.Module.__init__(self)
            ours.__init__(self, **{name: T(each) for name, each in arguments.items()})
            for name in arguments:
                register(self, name, getattr(self, name).clone())

    prior = Prior().double()
    assert list(prior.state_dict()) == list(arguments)
    prior.load_state_dict({name: each.flip(0) for name, each in prior.state_dict().items()})
    for each in (prior, copy.deepcopy(prior)):
        held = {name: getattr(each, name) for name in arguments}
        found, right = each.log_prob(T(value)), theirs(**held).log_prob(T(value))
        assert_close(found, right)
        assert each.sample((3,)).shape == theirs(**held).sample((3,)).shape
        if register is as_parameter:
            inputs = list(each.parameters())
            assert_close(*(torch.autograd.grad(y.sum(), inputs) for y in (found, right)))


USES = {name: lambda dist, name=name: getattr(dist, name) for name in ("mean", "mode", "stddev")}
USES |= {
    "rsample": lambda dist: dist.rsample(),
    "rsample with a generator": lambda dist: dist.rsample(generator=None),
    "entropy": lambda dist: dist.entropy(),
    "cdf": lambda dist: dist.cdf(dist.sample()),
    "icdf": lambda dist: dist.icdf(T(0.5)),
    "enumerate_support": lambda dist: dist.enumerate_support(),
}


@pytest.mark.parametrize("events", [None, 1])
@pytest.mark.parametrize("family", ["Normal", "TanhNormal", "Categorical", "Multinomial"])
def test_what_a_family_lacks_comes_with_advice(family, events):
    names = ("loc", "scale") if "Normal" in family else ("probs",)
    dist = getattr(tr, family)(**dict.fromkeys(names, torch.ones(2, 3)))
    dist, messages = dist if events is None else tr.Independent(dist, events), []
    for use in USES.values():
        try:
            use(dist)
        except NotImplementedError as error:
            messages.append(str(error))
    assert messages and all(len(each.split()) > 5 for each in messages), messages


@pytest.mark.parametrize("use", [*USES.values(), lambda dist: dist.rsample_and_log_prob()])
def test_so_does_what_a_base_of_torchs_lacks(use):
    base = td.TransformedDistribution(td.Poisson(torch.ones(3)), [])
    with pytest.raises(NotImplementedError, match=r"has no \w+: \w+ |Enumeration over cartesian"):
        use(tr.Independent(base, 1))


def test_a_later_base_may_supply_what_a_family_lacks():
    class Centred(td.Distribution):
        mean = property(lambda self: T(0.0))

    class Action(tr.TanhNormal, Centred):
        pass

    assert Action(1.0, 1.0).mean == 0
