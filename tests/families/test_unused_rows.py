"""A row that is left out of the loss has a gradient of 0, even if it has no mass, NaN or +inf.

The reference is torch's class in float64, on sound rows in place of the bad ones.
"""

import itertools
import math

import pytest
import torch
from torch import distributions
from torch.distributions import kl_divergence

import torchreparam as tr

pytestmark = pytest.mark.usefixtures("native")

MASKED = {"logits": -math.inf, "probs": 0.0}
ROWS, BAD = 11, [1, 4, 10]
each_form = pytest.mark.parametrize("form", MASKED)
each_dtype = pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
short_and_long = pytest.mark.parametrize("classes", [5, 600])


def sound(form, shape, dtype):
    entries = torch.randn(shape, dtype=dtype)
    return entries if form == "logits" else entries.exp()


def spoiled(form, rows):
    rows = rows.clone()
    rows[BAD[0]], rows[BAD[1], ..., 2], rows[BAD[2], ..., 2] = MASKED[form], math.nan, math.inf
    return rows


def leaving_out_bad_rows(*shape, dtype):
    upstream = torch.randn(*shape, ROWS, dtype=dtype)
    upstream[..., BAD] = 0
    return upstream


def gradients(score, family, parameters, upstream):
    dtype = torch.float64 if family is distributions else upstream.dtype
    leaves = [each.detach().to(dtype).requires_grad_() for each in parameters]
    found = torch.autograd.grad(score(family, *leaves), leaves, upstream.to(dtype))
    return [each.to(upstream.dtype) for each in found]


def assert_left_out(score, good, bad, upstream):
    found = gradients(score, tr, bad, upstream)
    for ours, theirs in zip(found, gradients(score, distributions, good, upstream), strict=True):
        scale = max(1, theirs.abs().max().item())
        atol = 32 * torch.finfo(upstream.dtype).eps * scale
        torch.testing.assert_close(ours, theirs, rtol=0, atol=atol)
        assert len(ours) != ROWS or not ours[BAD].any()


def assert_nan_in_bad_rows_alone(gradient):
    assert gradient[BAD].isnan().all()
    assert gradient.isnan().flatten(1).any(1).nonzero().flatten().tolist() == BAD


@pytest.mark.parametrize("draws", [2, 20])
@each_dtype
@short_and_long
@each_form
def test_categorical_log_probs_and_entropies(form, classes, dtype, draws):
    good, value = sound(form, (ROWS, classes), dtype), torch.randint(classes, (draws, ROWS))
    value[1] = value[0]
    bad = spoiled(form, good)

    def made(family, rows):
        return family.Categorical(**{form: rows}, validate_args=False)

    def log_prob(family, rows):
        return made(family, rows).log_prob(value)

    def entropy(family, rows):
        return made(family, rows).entropy()[None]

    def both(family, rows):
        if family is distributions:
            return torch.cat([log_prob(family, rows), entropy(family, rows)])
        log_probs, entropies = made(family, rows).log_prob_and_entropy(value)
        return torch.cat([log_probs, entropies[None]])

    for score, count in [(log_prob, draws), (entropy, 1), (both, draws + 1)]:
        upstream = leaving_out_bad_rows(count, dtype=dtype)
        assert_left_out(score, [good], [bad], upstream)
        last_alone, cancelling = upstream.clone(), upstream.clone()
        last_alone[-1, BAD] = 1
        cancelling[0, BAD], cancelling[1:2, BAD] = 1, -1
        for used in (last_alone, cancelling):
            assert_nan_in_bad_rows_alone(gradients(score, tr, [bad], used)[0])


@each_dtype
@short_and_long
@each_form
def test_multinomial_log_probs(form, classes, dtype):
    good = sound(form, (ROWS, classes), dtype)
    counts = torch.randint(3, (ROWS, classes)).to(dtype).repeat(3, 1, 1)
    padded = counts.clone()
    padded[2, [0, BAD[0]]] = math.nan

    def score(family, rows):
        value = padded if family is tr else counts.double()
        return family.Multinomial(**{form: rows}, validate_args=False).log_prob(value)

    upstream = leaving_out_bad_rows(3, dtype=dtype)
    upstream[2, 0] = 0
    assert_left_out(score, [good], [spoiled(form, good)], upstream)
    upstream[0, BAD], upstream[1, BAD] = 1, -1
    assert_nan_in_bad_rows_alone(gradients(score, tr, [spoiled(form, good)], upstream)[0])


@pytest.mark.parametrize("other", [(ROWS,), ()], ids=["paired", "broadcast"])
@pytest.mark.parametrize("side", [0, 1])
@short_and_long
@pytest.mark.parametrize("forms", list(itertools.product(MASKED, repeat=2)), ids="-".join)
def test_either_side_of_a_kl(forms, classes, side, other):
    def score(family, *sides):
        pairs = zip(forms, sides, strict=True)
        return kl_divergence(*(family.Categorical(**{f: x}, validate_args=False) for f, x in pairs))

    batches = [other if i != side else (ROWS,) for i in range(2)]
    good = [sound(f, (*b, classes), torch.float32) for f, b in zip(forms, batches, strict=True)]
    bad = [spoiled(forms[i], each) if i == side else each for i, each in enumerate(good)]
    upstream = leaving_out_bad_rows(dtype=torch.float32)
    assert_left_out(score, good, bad, upstream)
    upstream[BAD] = 1
    assert_nan_in_bad_rows_alone(gradients(score, tr, bad, upstream)[side])


@each_dtype
@short_and_long
@each_form
@pytest.mark.parametrize("name", ["Categorical", "Multinomial"])
def test_one_used_draw_of_a_bad_row_makes_all_of_its_gradient_nan(name, form, classes, dtype):
    value = torch.randint(classes, (ROWS,))
    if name == "Multinomial":
        value = 2 * torch.eye(classes, dtype=dtype)[value]

    def score(family, rows):
        return getattr(family, name)(**{form: rows}, validate_args=False).log_prob(value)

    bad = spoiled(form, sound(form, (ROWS, classes), dtype))
    assert_nan_in_bad_rows_alone(gradients(score, tr, [bad], torch.ones(ROWS, dtype=dtype))[0])
