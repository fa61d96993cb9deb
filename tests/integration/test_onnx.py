"""Files from both of torch's ONNX exporters give eager's values and fair draws in onnxruntime."""

import math

import pytest
import torch
from onnx_files import either_exporter, exported, quietly, runner
from programs import CHECKED, PROGRAMS, Function
from scipy import stats
from torch import distributions as td
from torch.testing import assert_close

import torchreparam as tr

pytestmark = [pytest.mark.usefixtures("native"), quietly]
slow = pytest.mark.slow


# These three stand in for the programs of their names, without what ONNX has no op for in torch's
# classes either: a Gamma draw, a quantile, and a Multinomial's log-factorials.
def gamma(a, b):
    q = tr.Gamma(tr.Softplus(a), b.exp(), **CHECKED)
    return q.log_prob(a.exp()), tr.kl_divergence(q, tr.Gamma(2.0, 1.0))


def normal_of_scale(a, b):
    q = tr.Normal(a[0], b.exp(), **CHECKED).expand((2, *a.shape))
    drawn = q.sample(), tr.normal(a, b.square()), tr.normal(0.5, b[0].abs(), a.shape)
    return *drawn, q.log_prob(a), q.cdf(b)


def counts(a, b):
    # Each row has all its weight in one class, so that any way to draw gives the same counts.
    weights = (a == a.amax(-1, keepdim=True)).float()
    varied = tr.Multinomial((b[:, 0] > 0) * 10 + 5, weights, **CHECKED)
    return tr.Multinomial(20, weights, **CHECKED).sample((2,)), varied.sample(), varied.mean


def broadcasts(a, b):
    """One row of parameters, beside a batch that may have one row too when it is exported."""
    p, q = tr.Normal(a, b[:1].exp()), tr.Normal(a[:1], b.exp())
    return p.rsample(), p.entropy(), q.rsample((2,)), q.log_prob(b[:1]), tr.kl_divergence(p, q)


def shared_rows(a, b):
    return (tr.Categorical(logits=a[:, None, None]).log_prob((b[:, :, None] > a[:, None]).long()),)


EXPORTABLE = PROGRAMS | {
    each.__name__: lambda each=each: Function(each)
    for each in (gamma, normal_of_scale, counts, broadcasts, shared_rows)
}


def pattern(shape, dtype, device):
    count = torch.ones(shape, dtype=torch.int64).flatten().cumsum(0).reshape(shape)
    return ((count * 37 % 101).to(dtype) + 0.5) / 101


def assert_like_eager(program, dynamo, rows, dtype=torch.float32):
    shown, x = (torch.randn(size, 8, dtype=dtype) / 2 for size in (rows, 5))
    # onnxruntime has its own generator, so both sides take a fixed pattern for their noise.
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(torch, "rand", pattern)
        patch.setattr(torch, "randn", lambda *given, **named: pattern(*given, **named) * 4 - 2)
        run = runner(exported(program, shown, dynamo))
        with tr.use_backend("torch"):
            expected = [each.detach() for each in program(x)]
    assert_close(run(x), expected)


@pytest.mark.parametrize(
    ("name", "dynamo", "validates"),
    [
        pytest.param(name, dynamo, validates, marks=slow if dynamo or not validates else [])
        for name in EXPORTABLE
        for dynamo in (False, True)
        for validates in (True, False)
    ],
)
def test_a_file_gives_eagers_values_for_another_batch_size(name, dynamo, validates, monkeypatch):
    monkeypatch.setitem(CHECKED, "validate_args", validates)
    td.Distribution.set_default_validate_args(validates)
    assert_like_eager(EXPORTABLE[name](), dynamo, rows=3)


@pytest.mark.parametrize("name", ["normal", "tanh_normal", "categorical", "broadcasts"])
def test_the_tracer_may_be_shown_a_single_row(name):
    assert_like_eager(EXPORTABLE[name](), dynamo=False, rows=1)


@pytest.mark.parametrize("dynamo", [False, pytest.param(True, marks=slow)])
@pytest.mark.parametrize("name", ["normal", "kl", "categorical", "multinomial"])
def test_float64(name, dynamo):
    assert_like_eager(EXPORTABLE[name](), dynamo, rows=3, dtype=torch.float64)


WEIGHTS = torch.tensor([0.0, 1.0, 0.0, 2.0, 5.0, 0.0])
SHARES = WEIGHTS / WEIGHTS.sum()


class Draws(torch.nn.Module):
    def forward(self, weights):
        q, choice = tr.Normal(weights[:, 3], 3.0), tr.Categorical(logits=weights.log())
        index, log_prob = choice.sample_and_log_prob()
        return (
            q.sample(),
            q.rsample(),
            index,
            tr.Categorical(weights).sample(),
            tr.multinomial(weights, 2).indices,
            tr.Multinomial(7, weights).sample(),
            log_prob,
        )


def assert_fair(counted, shares):
    assert counted[shares == 0].eq(0).all()
    expected = shares[shares > 0].double()
    expected = expected / expected.sum() * counted.sum()
    assert stats.chisquare(counted[shares > 0].double(), expected).pvalue > 1e-4


@either_exporter
def test_draws_are_fresh_and_fair_and_never_a_masked_class(dynamo):
    run, size = runner(exported(Draws(), WEIGHTS.repeat(3, 1), dynamo)), 20_000
    found, again = (run(WEIGHTS.repeat(size, 1)) for _ in range(2))
    first, second, of_logits, of_weights, pairs, counted, log_prob = found
    assert all((one != other).float().mean() > 0.3 for one, other in zip(found, again, strict=True))
    for each in first, second, (first + second - 4) / math.sqrt(2) + 2:
        assert stats.kstest(each, "norm", (2, 3)).pvalue > 1e-4
    both = (of_logits * 6 + of_weights).bincount(minlength=36)
    assert_fair(both, SHARES.outer(SHARES).flatten())
    assert_close(log_prob, SHARES[of_logits].log())
    ordered = (SHARES / (1 - SHARES)).outer(SHARES).fill_diagonal_(0)
    assert_fair((pairs[:, 0] * 6 + pairs[:, 1]).bincount(minlength=36), ordered.flatten())
    assert counted.sum(-1).eq(7).all()
    assert_fair(counted.sum(0), SHARES)
    binomial = torch.tensor(stats.binom.pmf(range(8), 7, 5 / 8))
    assert_fair(counted[:, 4].long().bincount(minlength=8), binomial)


class Scores(torch.nn.Module):
    def __init__(self, library):
        super().__init__()
        self.library = library

    def forward(self, x):
        normal, categorical = self.library.Normal, self.library.Categorical
        p, q = normal(x, x.exp()), normal(-x, (x * 1.3).exp())
        masked = categorical(logits=x.masked_fill(x == x.amin(-1, keepdim=True), -math.inf))
        kls = td.kl_divergence(p, q), td.kl_divergence(masked, categorical(logits=-x))
        return p.log_prob(-x), p.entropy(), masked.log_prob(x.argmax(-1)), masked.entropy(), *kls


@either_exporter
def test_scores_are_torchs(dynamo):
    x = torch.randn(50, 4)
    found = runner(exported(Scores(tr), torch.randn(3, 4), dynamo))(x)
    assert_close(found, [each.float() for each in Scores(td)(x.double())])


def test_a_program_that_was_exported_first_converts():
    class Policy(torch.nn.Module):
        def forward(self, weights):
            return tr.Categorical(weights).sample_and_log_prob()

    weights = WEIGHTS.repeat(2000, 1)
    program = torch.onnx.export(torch.export.export(Policy().eval(), (weights,)), verbose=False)
    index, log_prob = runner(program.model_proto)(weights)
    assert_fair(index.bincount(minlength=6), SHARES)
    assert_close(log_prob, SHARES[index].log())
