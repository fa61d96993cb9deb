"""Bernoulli, one-hot and relaxed distributions as first stored. The fixture is never made again."""

from pathlib import Path

import pytest
import torch
from torch import distributions as td
from torch.testing import assert_close

import torchreparam as tr

FIXTURE = Path(__file__).parents[1] / "fixtures" / "discrete_format_1.pt"
PAIR, LOGITS = torch.tensor([0.25, 0.5]), torch.tensor([[0.0, 1.0, -2.0]])
STORED = {
    "bernoulli_of_probs": td.Bernoulli(PAIR),
    "bernoulli_of_logits": td.Bernoulli(logits=PAIR).expand((3, 2)),
    "one_hot": td.OneHotCategorical(torch.tensor([1.0, 3.0, 4.0])),
    "straight_through": td.OneHotCategoricalStraightThrough(0.75 * LOGITS.softmax(-1) + 0.25 / 3),
    "relaxed": td.RelaxedOneHotCategorical(torch.tensor(0.5), logits=LOGITS),
}


@pytest.mark.parametrize("name", STORED)
def test_it_opens_with_its_law(name, backend):
    found, right = torch.load(FIXTURE, weights_only=False)[name], STORED[name]
    assert type(found) is getattr(tr, type(right).__name__)
    value = found.sample((20,))
    assert_close(found.log_prob(value), right.log_prob(value))
