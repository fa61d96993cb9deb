"""A learned class that starts masked stays so."""

import copy
import math
import pickle

import pytest
import torch
from test_modules import fitted
from torch import distributions as td

import torchreparam as tr

T = torch.tensor


def test_a_masked_class_stays_masked(backend):
    module = fitted(tr.nn.Categorical([1.0, 0.0, 1.0]), td.Categorical(T([1.0, 0.0, 3.0])))
    assert module.probs.tolist() == pytest.approx([0.25, 0, 0.75], abs=0.02)


def test_a_masked_class_survives_weight_decay():
    module = tr.nn.Categorical([0.5, 0.5, 0.0])
    module.entropy().backward()
    torch.optim.Adam(module.parameters(), weight_decay=1e-4).step()
    assert module.probs.tolist() == [0.5, 0.5, 0]


MASKED = {
    "probs": lambda: tr.nn.Categorical([0.5, 0.5, 0.0]),
    "logits": lambda: tr.nn.Categorical(logits=[0.0, 0.0, -math.inf]),
    "torch's probs": lambda: tr.nn.Distribution(td.OneHotCategorical, probs=[0.5, 0.5, 0.0]),
    "torch's logits": lambda: tr.nn.Distribution(td.Multinomial, logits=[0.0, 0.0, -math.inf]),
}


def reloaded(module, saved_as, loaded_as, **options):
    fresh = copy.deepcopy(module).requires_grad_(False)
    next(fresh.parameters()).zero_()
    fresh.to(loaded_as).load_state_dict(module.to(saved_as).state_dict(), **options)
    return fresh.float().requires_grad_()


JOURNEYS = {
    "none": lambda module: module,
    "half": lambda module: module.half().float(),
    "half in a parent": lambda module: torch.nn.Sequential(module).half().double()[0],
    "bfloat16": lambda module: module.bfloat16().float(),
    "pickle": lambda module: pickle.loads(pickle.dumps(module)),
    "into half": lambda module: reloaded(module, torch.float32, torch.float16),
    "from half": lambda module: reloaded(module, torch.float16, torch.float32),
    "assigned": lambda module: reloaded(module, torch.float32, torch.float16, assign=True),
}


@pytest.mark.parametrize("journey", JOURNEYS)
@pytest.mark.parametrize("name", MASKED)
def test_a_mask_outlasts_casts_loads_and_any_decay(backend, name, journey):
    module = JOURNEYS[journey](MASKED[name]())
    (raw,) = module.parameters()
    optimizer = torch.optim.SGD([raw], lr=1.0, weight_decay=0.5)
    for _ in range(70):  # These would take -1e18 to 0.
        optimizer.zero_grad()
        (0 * module.probs.sum()).backward()
        optimizer.step()
    assert raw.isfinite().all()
    assert module.probs.tolist() == [0.5, 0.5, 0]


def test_a_logit_reads_as_it_was_given(backend):
    assert MASKED["logits"]().half().log_prob(T(2)) == -math.inf
    logits = T([0.0, -1e4, torch.finfo(torch.float16).min, -math.inf]).half()
    assert tr.nn.Categorical(logits=logits).log_prob(torch.arange(4)).tolist() == logits.tolist()


def test_an_edit_lifts_a_mask(backend):
    module = MASKED["logits"]()
    torch.nn.init.zeros_(module.raw.logits)
    torch.testing.assert_close(module.probs, torch.ones(3) / 3)
