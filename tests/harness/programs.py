"""Small models that between them call every public method, for the tests of whole-program tools.

Each takes `x` of shape (n, 8) and returns a tuple of tensors. Validation is on.
"""

import pytest
import torch
from torch import distributions as td

import torchreparam as tr

CHECKED = {"validate_args": True}


def four_draws(q):
    return (
        q.sample(),
        q.rsample((2,)),
        *q.sample_and_log_prob((2,)),
        *q.rsample_and_log_prob(),
        *q.rsample_and_log_prob(path_only=True),
    )


def normal(a, b):
    q = tr.Normal(a, log_scale=b, **CHECKED)
    return *four_draws(q), q.log_prob(b), q.entropy(), q.mean, q.variance


def normal_of_scale(a, b):
    q = tr.Normal(a[0], b.exp(), **CHECKED).expand((2, *a.shape))
    drawn = q.sample(), tr.normal(a, b.square()), tr.normal(0.5, b[0].abs(), a.shape)
    return *drawn, q.log_prob(a), q.cdf(b), q.log_cdf(b), q.icdf(b.sigmoid())


def tanh_normal(a, b):
    q = tr.TanhNormal(a, log_scale=b - 1, low=-2.0, high=3.0, **CHECKED)
    return *four_draws(q), q.log_prob(b.tanh()), q.median


def log_normal(a, b):
    q, prior = tr.LogNormal(a, tr.Softplus(b), **CHECKED), tr.LogNormal(b, 2.0)
    scores = q.log_prob(b.exp()), q.entropy(), tr.kl_divergence(q, prior)
    return *four_draws(q), *scores, q.mean


# The plain formulas of these two are long, so test_compiled_families.py has their other methods.
def gamma(a, b):
    q = tr.Gamma(tr.Softplus(a), b.exp(), **CHECKED)
    return *q.rsample_and_log_prob(), tr.kl_divergence(q, tr.Gamma(2.0, 1.0))


def gamma_kin(a, b):
    beta, heavy = tr.Beta(tr.Exp(a), 2.0, **CHECKED), tr.StudentT(3.0, a, tr.Exp(b), **CHECKED)
    shares = tr.Dirichlet(a.exp(), **CHECKED)
    return beta.log_prob(b.sigmoid()), heavy.log_prob(b), shares.log_prob(b.softmax(-1))


def bernoulli(a, b):
    q, prior = tr.Bernoulli(logits=a, **CHECKED), tr.Bernoulli(b.sigmoid(), **CHECKED)
    scores = tr.Independent(q, 1).log_prob((b > 0).to(a)), q.entropy(), tr.kl_divergence(q, prior)
    return q.sample(), *prior.sample_and_log_prob((2,)), *scores, q.mean, prior.logits


def relaxed(a, b):
    q = tr.RelaxedOneHotCategorical(b[:, :1].sigmoid() + 0.5, logits=a, **CHECKED)
    drawn = tr.gumbel_softmax(a, 0.7), tr.gumbel_softmax(a, b.mean().exp(), hard=True, dim=0)
    return *drawn, *four_draws(q), q.log_rsample(), q.log_prob(b.softmax(-1))


def one_hot(a, b):
    q = tr.OneHotCategoricalStraightThrough(logits=a, unimix=0.1, **CHECKED)
    prior = tr.OneHotCategoricalStraightThrough(b.exp(), **CHECKED)
    scores = q.log_prob(prior.sample()), q.entropy(), tr.kl_divergence(q, prior)
    return *four_draws(q), prior.rsample(), *scores, q.mode


def forms(a, b):
    p = tr.Normal(a, tr.Exp(b, factor=0.5, clamp=(-0.3, 0.4)), **CHECKED)
    q = tr.Normal(b, tr.Softplus(a, floor=0.1), **CHECKED)
    return *p.rsample_and_log_prob((2,)), q.log_prob(a), q.scale, tr.kl_divergence(p, q)


def chosen_noise(a, b):
    q = tr.Independent(tr.Normal(a, log_scale=b, **CHECKED), 1)
    return *q.rsample_and_log_prob((4,), noise="antithetic"), q.rsample(noise=b.sin())


def independent(a, b):
    q = tr.Independent(tr.Normal(a, b.exp(), **CHECKED), 1)
    bounded = tr.Independent(tr.TanhNormal(a, 0.5, high=b.exp(), **CHECKED), 1)
    return *four_draws(q), q.log_prob(b), q.entropy(), *bounded.rsample_and_log_prob()


def kl(a, b):
    p, q = tr.Normal(a, log_scale=b, **CHECKED), tr.Normal(b, a.exp(), **CHECKED)
    return (
        tr.kl_divergence(p, q),
        tr.kl_divergence(q, tr.Normal(0.0, 1.0)),
        tr.kl_divergence(tr.Independent(p, 1), tr.Independent(q, 1)),
        tr.kl_divergence(tr.Categorical(logits=a), tr.Categorical(b[0].exp())),
        tr.kl_divergence(td.Laplace(a, b.exp(), validate_args=False), p),
    )


def filtered(a, b):
    options = {"mask": (b > -1) | (a == a.amax(-1, keepdim=True)), "dtype": a.dtype, **CHECKED}
    q = tr.Categorical(logits=a, temperature=0.7, top_k=3, top_p=0.9, min_p=0.05, **options)
    warm = tr.Categorical(logits=b, temperature=a.detach()[:, 0].exp(), **CHECKED)
    value, log_prob = q.sample_and_log_prob()
    both = q.log_prob_and_entropy(value, ignore_index=0)
    return value, log_prob, *both, tr.kl_divergence(q, warm), q.mode


def last_layer(a, b):
    value = b.argmax(-1)
    weight, bias = torch.stack([a.sum(0), b.sum(0), a.mean(0)]), a.mean(0)[:3]
    options = {"temperature": b[:, 0].exp(), "softcap": 2.0, "ignore_index": 3}
    return (
        *tr.linear_log_prob_and_entropy(a, weight, value, bias, **options),
        *tr.linear_log_prob_and_entropy(b, weight, value % 3, temperature=0.7),
    )


def categorical(a, b):
    q, of_weights = tr.Categorical(logits=a, **CHECKED), tr.Categorical(b.exp(), **CHECKED)
    index = q.sample((2,))
    scores = q.log_prob(index), q.entropy(), *of_weights.log_prob_and_entropy(index)
    return index, *of_weights.sample_and_log_prob(), *scores, q.mode, q.probs, q.logits


def multinomial(a, b):
    return *tr.multinomial(a.exp(), 3), *tr.multinomial(logits=b, num_samples=5, replacement=True)


def counts(a, b):
    q = tr.Multinomial(20, logits=a, **CHECKED)
    varied = tr.Multinomial((b[:, 0] > 0) * 10 + 5, b.exp(), **CHECKED)
    value = q.sample((2,))
    return value, q.log_prob(value), q.entropy(), q.mean, *varied.sample_and_log_prob()


def estimators(a, b):
    index, log_prob = tr.Categorical(logits=a).sample_and_log_prob((3,))
    cost = (index - b[:, 0]).square()
    return tuple(tr.reinforce(cost, log_prob, baseline=each) for each in (1.0, tr.leave_one_out))


def inside_torchs(a, b):
    q = tr.Normal(a, b.exp())
    mixture = td.MixtureSameFamily(tr.Categorical(logits=b), q, validate_args=False)
    moved = td.TransformedDistribution(q, [td.AffineTransform(1.0, 2.0)], validate_args=False)
    return mixture.log_prob(a[:, 0]), moved.log_prob(moved.rsample())


def over_torchs(a, b):
    q = tr.Independent(td.Gumbel(a, b.exp(), validate_args=False), 1)
    return q.rsample_and_log_prob(path_only=True)


class Function(torch.nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, x):
        return self.function(*x.chunk(2, -1))


class Modules(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.normal = tr.nn.Normal(torch.randn(8), 2.0)
        self.choice = tr.nn.Categorical(torch.rand(3) + 0.5)
        self.gumbel = tr.nn.Distribution(td.Gumbel, loc=0.0, scale=2.0, validate_args=False)
        self.squashed = tr.nn.Distribution(tr.TanhNormal, loc=0.5, scale=1.0, fixed=["scale"])

    def forward(self, x):
        index, log_prob = self.choice.sample_and_log_prob(x.shape[:1])
        return (
            *four_draws(self.normal),
            self.normal.log_prob(x)
            + self.normal.entropy()
            + self.normal.cdf(x)
            + self.normal.scale,
            log_prob,
            *self.choice.log_prob_and_entropy(index),
            *self.gumbel.rsample_and_log_prob((2,)),
            *self.squashed.rsample_and_log_prob((2,)),
            tr.kl_divergence(self.normal, tr.Normal(x, 1.0)),
        )


class Joints(torch.nn.Module):
    def __init__(self):
        super().__init__()
        members = {"w": tr.nn.Normal(torch.randn(8), 2.0), "b": tr.nn.Normal(0.5, log_scale=0.0)}
        self.normals = tr.nn.Joint(members)
        self.mixed = tr.nn.Joint([tr.nn.Categorical(logits=torch.randn(3)), tr.nn.Normal(1.0, 2.0)])

    def forward(self, x):
        values, log_prob = self.normals.rsample_and_log_prob(x.shape[:1])
        drawn, score = self.mixed.sample_and_log_prob((2,))
        return (
            *values.values(),
            log_prob,
            self.normals.log_prob({"w": x, "b": x[:, 0]}),
            *self.normals.rsample().values(),
            *self.normals.sample().values(),
            self.normals.mean["w"] * 2,
            tr.kl_divergence(self.normals, tr.Normal(0.0, 1.0)),
            *drawn,
            score + self.mixed.entropy() + self.mixed.log_prob(drawn),
        )


FUNCTIONS = [
    normal,
    normal_of_scale,
    tanh_normal,
    log_normal,
    gamma,
    gamma_kin,
    bernoulli,
    relaxed,
    one_hot,
    forms,
    chosen_noise,
    independent,
    kl,
    categorical,
    filtered,
    last_layer,
    multinomial,
    counts,
    estimators,
    inside_torchs,
    over_torchs,
]
PROGRAMS = {each.__name__: lambda each=each: Function(each) for each in FUNCTIONS}
PROGRAMS |= {"modules": Modules, "joints": Joints}


def traceable(name):
    if name == "over_torchs" and torch.__version__ < "2.12":
        pytest.skip("this Dynamo can't list the attributes of an object that the graph has made")
    return PROGRAMS[name]().double()


def example(rows=3):
    return (torch.randn(rows, 8, dtype=torch.float64) / 2).requires_grad_()


def seeded(function, *arguments, **options):
    torch.manual_seed(1)
    return function(*arguments, **options)


def total(outputs):
    """A loss whose upstream gradients differ from output to output, and element to element."""
    return sum(
        (each + at).sin().sum() for at, each in enumerate(outputs) if each.is_floating_point()
    )


def results(call, program, x):
    """The outputs of `call(x)`, and the gradients to `x` and to the program's parameters."""
    inputs = [x, *program.parameters()]
    for each in inputs:
        each.grad = None
    outputs = seeded(call, x)
    total(outputs).backward()
    return tuple(outputs), [each.grad for each in inputs]
