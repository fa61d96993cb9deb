"""Forms as they were first stored. The fixtures are never made again."""

from pathlib import Path

import pytest
import torch
from torch import distributions as td
from torch.nn.functional import softplus
from torch.testing import assert_close

import torchreparam as tr

FIXTURES = Path(__file__).parents[1] / "fixtures"
RAW = torch.tensor([-1.0, 3.0])
SCALES = {
    "exp": RAW.exp(),
    "clamped": (0.5 * RAW.clamp(max=2)).exp(),
    "softplus": softplus(RAW),
    "floor": 0.25 + softplus(RAW),
}
VALUE = torch.tensor([0.25, 0.5])


def stored(key):
    return torch.load(FIXTURES / "forms_format_1.pt", weights_only=False)[key]


def test_forms_open():
    assert_close({key: tr.Normal(0.0, form).scale for key, form in stored("forms").items()}, SCALES)


@pytest.mark.parametrize(
    ("name", "transforms"),
    [("Normal", []), ("TanhNormal", td.TanhTransform()), ("LogNormal", td.ExpTransform())],
)
def test_a_distribution_opens_with_its_form(name, transforms, backend):
    dists = stored(name)
    for key, scale in SCALES.items():
        right = td.TransformedDistribution(td.Normal(1.0, scale), transforms)
        assert type(dists[key]) is getattr(tr, name)
        assert_close(dists[key].log_prob(VALUE), right.log_prob(VALUE))


def from_state_dict():
    zeros, learned = torch.zeros(2), torch.nn.Parameter(torch.zeros(2))
    clamped, floored = tr.Exp(zeros, factor=0.5, clamp=(None, 2)), tr.Softplus(learned, floor=0.25)
    members = {
        "normal": tr.nn.Normal(0.0, tr.Softplus(zeros)),
        "log_normal": tr.nn.Distribution(tr.LogNormal, loc=0.0, scale=clamped, fixed=["scale"]),
        "laplace": tr.nn.Distribution(td.Laplace, loc=0.0, scale=floored),
    }
    joint = tr.nn.Joint(members)
    joint.load_state_dict(torch.load(FIXTURES / "forms_state_dict_format_2.pt", weights_only=True))
    return joint


@pytest.mark.parametrize("load", [lambda: stored("joint"), from_state_dict])
def test_modules_open_with_their_forms(load, backend):
    joint = load()
    right = {
        "normal": td.Normal(1.0, SCALES["softplus"]),
        "log_normal": td.LogNormal(1.0, SCALES["clamped"]),
        "laplace": td.Laplace(1.0, SCALES["floor"]),
    }
    total = sum(each.log_prob(VALUE).sum() for each in right.values())
    assert_close(joint.log_prob(dict.fromkeys(right, VALUE)), total)
    assert len(list(joint.parameters())) == 5
