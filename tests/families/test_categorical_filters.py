"""A Categorical's options, in combination, against a sort in float64."""

import math

import numpy as np
import pytest
import torch
from devices import seeded_generator
from option_table import (
    entropy_of,
    kl_of,
    log_probs_by_sorting,
    random_options,
    ranked_by_sorting,
    rows_with_ties,
)
from scipy import stats
from test_ops import DTYPES
from torch.testing import assert_close

import torchreparam as tr

pytestmark = pytest.mark.usefixtures("backend")

# On each side of a word, a short row, a tile and a part.
SIZES = [2, 6, 7, 16, 18, 32, 33, 64, 65, 513, 2049, 4133]


def cases(classes, count):
    for seed in range(count):
        rng = np.random.default_rng([classes, seed])
        shape = (2, 19 if classes < 100 else 2, classes) if classes < 10**4 else (2, classes)
        yield rng, rows_with_ties(rng, shape, DTYPES[seed % 4]), random_options(rng, shape)


def as_lists(kept):
    return [[each for each in row if each >= 0] for row in kept.flatten(0, -2).tolist()]


def learned(logits, options, wide):
    """Leaves for the logits, and for the temperature if that is a tensor."""
    move = (lambda x: x.detach().double().cpu()) if wide else (lambda x: x.detach())
    leaves = [move(logits).requires_grad_()]
    if torch.is_tensor(options.get("temperature")):
        leaves.append(move(options["temperature"]).requires_grad_())
        options = {**options, "temperature": leaves[-1]}
    return leaves, options


def assert_same_step(found, leaves, right, wide_leaves, working):
    upstream = [torch.randn_like(each) for each in found]
    found = [*found, *torch.autograd.grad(found, leaves, upstream, retain_graph=True)]
    upstream = [each.double().cpu() for each in upstream]
    right = [*right, *torch.autograd.grad(right, wide_leaves, upstream, retain_graph=True)]
    for mine, exact in zip(found, right, strict=True):
        size = 1 + exact.detach().nan_to_num(0, 0, 0).abs().max().item()
        atol = 64 * torch.finfo(working).eps * size
        assert_close(mine.double().cpu(), exact, rtol=torch.finfo(mine.dtype).eps, atol=atol)


@pytest.mark.parametrize("classes", [*SIZES, pytest.param(150_000, marks=pytest.mark.not_emulated)])
def test_the_kept_classes_are_those_of_a_sort(classes):
    for _, logits, options in cases(classes, 24 if classes < 10**4 else 12):
        policy, right = tr.Categorical(logits=logits, **options), ranked_by_sorting(logits, options)
        kept = policy.kept_classes()
        assert kept.shape == (*logits.shape[:-1], max(map(len, right)))
        assert as_lists(kept) == right, options
        assert policy.mode.flatten().tolist() == [row[0] for row in right]
        drawn = policy.sample((11,)).flatten(1).T.tolist()
        assert all({*own} <= {*row} for own, row in zip(drawn, right, strict=True))


@pytest.mark.parametrize("classes", [*SIZES, pytest.param(150_000, marks=pytest.mark.not_emulated)])
def test_scores_and_their_gradients_match_float64(classes):
    for rng, logits, options in cases(classes, 8 if classes < 10**4 else 4):
        working = torch.promote_types(logits.dtype, torch.float32)
        leaves, own = learned(logits, options, False)
        wide, exact = learned(logits, options, True)
        policy = tr.Categorical(logits=leaves[0], dtype=working, **own)
        value, log_prob = policy.sample_and_log_prob([(), (2,), (9,)][rng.integers(3)])
        logs = log_probs_by_sorting(wide[0], exact)
        picked = logs.expand(*value.shape, -1).gather(-1, value.cpu()[..., None])[..., 0]
        both = policy.log_prob_and_entropy(value)
        assert {each.dtype for each in (log_prob, *both)} == {working}
        assert_same_step([log_prob], leaves, [picked], wide, working)
        assert_same_step(both, leaves, [picked, entropy_of(logs)], wide, working)
        assert_close(policy.probs.double().cpu(), logs.exp(), rtol=1e-4, atol=1e-30)
        assert torch.equal(policy.logits.cpu() == -math.inf, logs == -math.inf)


@pytest.mark.parametrize("classes", SIZES)
def test_a_kl_and_its_gradients_match_float64(classes):
    for rng, logits, options in cases(classes, 8):
        working = torch.promote_types(logits.dtype, torch.float32)
        other = torch.randn(logits.shape[rng.integers(3) :]).to(logits.dtype)
        of_other = {"temperature": torch.tensor(1.5)}
        if "mask" in options and other.dim() >= options["mask"].dim():
            of_other["mask"] = options["mask"]
        sides = [(logits, options), (other, of_other)]
        (p, of_p), (q, of_q) = (learned(*side, False) for side in sides)
        found = tr.kl_divergence(
            tr.Categorical(logits=p[0], dtype=working, **of_p), tr.Categorical(logits=q[0], **of_q)
        )
        (wide_p, of_p), (wide_q, of_q) = (learned(*side, True) for side in sides)
        right = kl_of(log_probs_by_sorting(wide_p[0], of_p), log_probs_by_sorting(wide_q[0], of_q))
        assert_same_step([found], p + q, [right], wide_p + wide_q, working)


@pytest.mark.parametrize("classes", SIZES)
def test_the_trainers_log_prob_has_the_bits_of_the_samplers(classes):
    for _, logits, options in cases(classes, 12):
        with torch.no_grad():
            sampler = tr.Categorical(logits=logits, dtype=torch.float32, **options)
            value, sampled = sampler.sample_and_log_prob()
        stored = {"among": sampler.kept_classes(), "temperature": options.get("temperature", 1.0)}
        for own in options, stored:
            weights = logits.clone().requires_grad_()
            trainer = tr.Categorical(logits=weights, dtype=torch.float32, **own)
            assert torch.equal(trainer.log_prob(value), sampled)
            assert torch.equal(trainer.log_prob_and_entropy(value)[0], sampled)


@pytest.mark.parametrize("classes", [18, 600, 2100])
def test_layouts_change_nothing(classes):
    logits, mask = torch.randn(6, classes).bfloat16(), torch.rand(6, classes) < 0.8
    per_row = {"temperature": torch.rand(6) + 0.5, "top_p": torch.rand(6) / 2 + 0.5}

    def step(lay):
        leaf = lay(logits).detach().requires_grad_()
        options = {name: torch.stack([each, each], -1)[:, 0] for name, each in per_row.items()}
        policy = tr.Categorical(logits=leaf, mask=lay(mask), dtype=torch.float32, **options)
        entropy = policy.entropy()
        return policy.kept_classes(), entropy, *torch.autograd.grad(entropy.sum(), leaf)

    expected = step(torch.clone)
    assert_close(step(lambda x: x.t().contiguous().t()), expected)
    assert_close(step(lambda x: torch.stack([x, x], -1)[..., 1]), expected)
    assert_close(step(lambda x: torch.cat([x[:, :1], x, x], -1)[:, 1 : classes + 1]), expected)


@pytest.mark.parametrize(("rows", "draws"), [(1, 20_000), (2000, 1)])
@pytest.mark.parametrize("classes", [18, 2100])
def test_draws_follow_the_filtered_distribution(classes, rows, draws):
    if rows * classes > 10**6 and not torch.zeros(()).is_cpu:
        rows = 200
    logits = torch.randn(classes)
    options = {"temperature": 0.6, "mask": torch.arange(classes) % 3 > 0, "top_k": 8, "top_p": 0.95}
    policy = tr.Categorical(logits=logits.expand(rows, -1), **options)
    counts = (
        policy.sample((draws,), generator=seeded_generator(1))
        .cpu()
        .flatten()
        .bincount(None, classes)
    )
    probs = log_probs_by_sorting(logits.double().cpu(), options).exp()
    assert counts[probs == 0].sum() == 0
    assert stats.chisquare(counts[probs > 0], probs[probs > 0] * rows * draws).pvalue > 1e-3


@pytest.mark.parametrize("dtype", DTYPES)
def test_logits_of_every_size_are_ranked_exactly(dtype):
    """Subnormals, both zeros and the ends of the range, in a row that is long enough for rounds."""
    limits = torch.finfo(dtype)
    sizes = [0, limits.tiny * limits.eps, limits.tiny, 1e-3, 1, 1 + limits.eps, limits.max]
    logits = torch.tensor([*sizes, *(-each for each in map(float, sizes))] * 9, dtype=dtype)
    counts = torch.arange(1, len(logits) + 1)
    rows = logits.expand(len(counts), -1)
    found = tr.Categorical(logits=rows, top_k=counts).kept_classes()
    order = np.argsort(-logits.double().cpu().numpy(), kind="stable").tolist()
    assert as_lists(found) == [order[:count] for count in counts.tolist()]


LONG_ROWS = {
    "spread": lambda x: x * 3,
    "equal": torch.zeros_like,
    "a few ulps apart": lambda x: 2**22 + x,
    "one far ahead": lambda x: x.index_fill(0, torch.tensor(4000), 60),
    "mostly masked": lambda x: x.masked_fill(x < 2.5, -math.inf),
    "the whole range": lambda x: x.tanh() * torch.finfo(torch.float32).max,
    "on the edges of bins": lambda x: ((x * 40).round() + 0.5) * math.log(2) / 32,
}


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize("temperature", [1e-30, 0.01, 1.0, 1e30])
@pytest.mark.parametrize("kind", LONG_ROWS)
def test_top_p_of_a_long_row_is_exact_at_any_spread(kind, temperature, dtype):
    shares = torch.tensor([1e-9, 0.3001, 0.9001, 1 - 1e-6], dtype=torch.float64)
    logits = LONG_ROWS[kind](torch.randn(4133, dtype=dtype)).expand(len(shares), -1)
    options = {"temperature": temperature, "top_p": shares}
    found = tr.Categorical(logits=logits, **options).kept_classes()
    assert as_lists(found) == ranked_by_sorting(logits, options)


@pytest.mark.cpu_only
def test_a_search_ends_when_subnormals_count_as_zero():
    torch.set_num_threads(1)
    torch.set_flush_denormal(True)
    try:
        found = tr.Categorical(logits=torch.zeros(600), top_k=300, top_p=0.5).kept_classes()
    finally:
        torch.set_flush_denormal(False)
    assert found.tolist() == [*range(150)]
