"""MixtureSameFamily against torch's class in float64, SciPy and closed forms."""

import math

import pytest
import torch
from devices import seeded_generator
from layouts import LAYOUTS
from memory import allocations, peak
from programs import seeded
from scipy import stats
from test_multivariate_normal import gradients, with_gradients
from torch import distributions as td
from torch.testing import assert_close

import torchreparam as tr
import torchreparam.distributions as ours
from torchreparam._ops.engine.dispatch import kernels_for

T = torch.tensor
# Each takes a package of distributions and two real tensors of shape (*batch, components, 2).
COMPONENTS = {
    "Normal": lambda D, a, b: D.Normal(a[..., 0], b[..., 0].exp()),
    "shared scale": lambda D, a, b: D.Normal(a[..., 0], b.mean().exp()),
    "Independent": lambda D, a, b: D.Independent(D.Normal(a, b.exp()), 1),
    "torch's Normal": lambda D, a, b: td.Independent(td.Normal(a, b.exp()), 1),
    "LogNormal": lambda D, a, b: D.Independent(D.LogNormal(a, b.exp()), 1),
    "Bernoulli": lambda D, a, b: D.Independent(D.Bernoulli(logits=a + b), 1),
    "Gamma": lambda D, a, b: td.Gamma(a[..., 0].exp() + 1, b[..., 0].exp()),
    "Binomial": lambda D, a, b: td.Binomial(9, logits=a[..., 0] + b[..., 0]),
    "MultivariateNormal": lambda D, a, b: D.MultivariateNormal(a, b.exp().diag_embed() + 0.5),
}


def leaves(weights_batch=(), batch=(), count=4, dtype=torch.float64):
    shapes = (*weights_batch, count), (*batch, count, 2), (*batch, count, 2)
    return [(torch.randn(shape) / 2).to(dtype).requires_grad_() for shape in shapes]


def built(D, kind, logits, a, b, as_weights=False):
    weights = D.Categorical(logits.exp()) if as_weights else D.Categorical(logits=logits)
    return D.MixtureSameFamily(weights, COMPONENTS[kind](D, a, b))


@pytest.mark.parametrize("kind", COMPONENTS)
@pytest.mark.parametrize(
    ("weights_batch", "batch", "as_weights"),
    [((), (), True), ((3,), (3,), False), ((), (3,), True)],
)
def test_every_result_and_derivative_is_torchs(backend, kind, weights_batch, batch, as_weights):
    given = leaves(weights_batch, batch)
    value = built(ours, kind, *given).sample((5,)).requires_grad_(kind != "Bernoulli")
    inputs = [*given, value] if value.requires_grad else given

    def results(D):
        q = built(D, kind, *given, as_weights)
        log_prob = q.log_prob(value)
        assert log_prob.shape == (5, *q.batch_shape) and value.shape[1:] == q.mean.shape
        outputs = [log_prob, q.expand((5, *batch)).log_prob(value[0]), q.mean, q.variance]
        outputs += [q.cdf(value)] if kind == "Normal" else []
        first = gradients([log_prob], inputs, create_graph=True)
        return with_gradients(outputs, inputs), gradients(first, inputs)

    assert_close(results(ours), results(td))


@pytest.mark.parametrize("count", [1, 2, 4, 7, 17, 21, 64, 65, 1024, 1025])
@pytest.mark.parametrize("rows", [1, 16, 1003])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_any_number_of_rows_and_components_is_torchs(backend, count, rows, dtype):
    given, value = leaves((rows,), (rows,), count, dtype), torch.randn(rows, dtype=dtype)
    found = built(ours, "Normal", *given).log_prob(value)
    right = built(td, "Normal", *(each.double() for each in given)).log_prob(value.double())
    kernels = kernels_for(value, part="rows")
    is_native = backend == "native" and count <= kernels.most_components
    assert ("MixtureLogProb" in found.grad_fn.name()) == is_native
    close = dict.fromkeys(["rtol", "atol"], 50 * torch.finfo(dtype).eps)
    results = [(each, torch.autograd.grad(each, given, value)) for each in (found, right.to(dtype))]
    assert_close(*results, **close)


ZERO_WEIGHTS = {
    "weights": lambda: tr.Categorical(T([0.0, 1.0])),
    "torch's weights": lambda: td.Categorical(T([0.0, 1.0])),
    "torch's, expanded": lambda: td.Categorical(T([0.0, 1.0])).expand((1,)),
    "logits": lambda: tr.Categorical(logits=T([-math.inf, 0.0])),
    "mask": lambda: tr.Categorical(logits=T([5.0, 0.0]), mask=T([False, True])),
    "top_k": lambda: tr.Categorical(logits=T([0.0, 1.0]), top_k=1),
}


@pytest.mark.parametrize("name", ZERO_WEIGHTS)
@pytest.mark.parametrize("first", [0.0, math.nan])
def test_a_weight_of_0_counts_as_0(backend, name, first):
    loc, weights = T([first, 14.0], requires_grad=True), ZERO_WEIGHTS[name]()
    assert weights.logits.shape[-1] == 2  # whose floor must not count, once it has been read
    q = tr.MixtureSameFamily(weights, tr.Normal(loc, 1.0, validate_args=False))
    log_prob = q.log_prob(T(0.0)).sum()
    assert log_prob.item() == pytest.approx(-98.91894, rel=1e-7)
    for create_graph in False, True:
        found = torch.autograd.grad(log_prob, loc, retain_graph=True, create_graph=create_graph)
        assert_close(found[0], T([0.0, -14.0]))
    assert_close(torch.autograd.grad(q.variance.sum(), loc)[0], T([0.0, 0.0]))
    assert q.mean == 14 and q.variance == 1 and q.sample((1000,)).min() > 7


def test_a_weight_below_every_floor_counts_and_one_of_0_has_no_gradient(backend):
    weights, loc = T([1e-30, 0.0, 1.0], requires_grad=True), T([0.0, 0.0, 14.0])
    log_prob = tr.MixtureSameFamily(tr.Categorical(weights), tr.Normal(loc, 1.0)).log_prob(T(0.0))
    assert log_prob.item() == pytest.approx(math.log(1e-30) + stats.norm.logpdf(0), rel=1e-6)
    assert_close(torch.autograd.grad(log_prob, weights)[0], T([1e30, 0.0, -1.0]))


def test_a_weight_that_has_underflowed_still_counts_after_a_draw(backend):
    weights = td.Categorical(logits=T([-200.0, 0.0]))
    q = tr.MixtureSameFamily(weights, tr.Normal(T([0.0, 30.0]), 1.0)).expand((1,))
    q.sample()  # for which torch's Categorical makes its `probs`, and keeps them
    assert q.log_prob(T(0.0)).item() == pytest.approx(stats.norm.logpdf(0) - 200)


@pytest.mark.parametrize("offset", [0.0, 10.0, 1e4, -1e4, torch.finfo(torch.float32).min])
@pytest.mark.parametrize("distance", [0.0, 8.0, 1000.0])
def test_large_logits_and_far_values_keep_their_digits(backend, offset, distance):
    logits, a, b = (each.detach() for each in leaves((6,), (6,), dtype=torch.float32))
    given = [each.requires_grad_() for each in (logits + offset, a, b)]
    wide = [each.double() for each in given]
    wide[0] = wide[0] - wide[0].detach().amax(-1, keepdim=True)
    value = torch.randn(6) + distance
    found = built(ours, "Normal", *given).log_prob(value)
    right = built(td, "Normal", *wide).log_prob(value.double())
    assert_close(found, right.float(), rtol=1e-6, atol=2e-6)
    # A posterior is the exponential of a log-prob, so it has that one's absolute error.
    slopes = [torch.autograd.grad(each.sum(), given) for each in (found, right)]
    assert_close(*slopes, rtol=3e-5, atol=1e-5)


@pytest.mark.parametrize("kind", ["Normal", "Independent"])
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_half_precision_is_rounded_once(backend, kind, dtype):
    logits, loc, log_scale = leaves((50,), (50,), dtype=dtype)
    if kind == "Normal":
        loc, log_scale = loc[..., 0], log_scale[..., 0]
    components = tr.Independent(tr.Normal(loc, log_scale=log_scale), loc.dim() - 2)
    value, found = tr.MixtureSameFamily(
        tr.Categorical(logits=logits), components
    ).sample_and_log_prob()
    wide = td.Independent(td.Normal(loc.double(), log_scale.double().exp()), loc.dim() - 2)
    right = td.MixtureSameFamily(td.Categorical(logits=logits.double()), wide).log_prob(value)
    assert value.dtype == found.dtype == dtype
    assert_close(found.double(), right, rtol=torch.finfo(dtype).eps / 2, atol=1e-6)


def test_mixed_and_integer_dtypes_are_promoted(backend):
    components = tr.Normal(T([0, 2]), 1)
    right = math.log(0.25 * stats.norm.pdf(0) + 0.75 * stats.norm.pdf(2))
    for weights, dtype in (T([1, 3]), torch.float32), (T([1, 3]).double(), torch.float64):
        found = tr.MixtureSameFamily(tr.Categorical(weights), components).log_prob(T(0))
        assert_close(found, T(right, dtype=dtype), rtol=1e-6, atol=0)


@pytest.mark.parametrize("kind", ["Normal", "Independent"])
@pytest.mark.parametrize("layout", LAYOUTS)
def test_a_layout_changes_nothing(backend, kind, layout):
    given = leaves((37,), (37,))
    value = built(ours, kind, *given).sample((3,))

    def results(value, *tensors):
        q = built(ours, kind, *tensors)
        return with_gradients([q.log_prob(value), *seeded(q.sample_and_log_prob, (2,))], given)

    assert_close(results(*map(LAYOUTS[layout], [value, *given])), results(value, *given))


@pytest.mark.parametrize("kind", ["Independent", "Gamma", "MultivariateNormal"])
@pytest.mark.parametrize(("draws", "batch", "count"), [(0, 2, 3), (2, 0, 3), (1, 1, 1)])
def test_empty_and_single_sizes(backend, kind, draws, batch, count):
    td.Distribution.set_default_validate_args(False)  # torch's check can't reshape these
    q = built(ours, kind, *leaves((batch,), (batch,), count))
    value, log_prob = q.sample_and_log_prob((draws,))
    assert value.shape == (draws, batch, *q.event_shape) and log_prob.shape == (draws, batch)


@pytest.mark.parametrize("is_transformed", [False, True])
@pytest.mark.parametrize("rows", [2, 2000])
def test_what_the_loss_leaves_out_has_a_gradient_of_0(backend, is_transformed, rows):
    td.Distribution.set_default_validate_args(False)
    logits, a, b = (each.detach() for each in leaves((rows,)))
    value = torch.randn(rows, dtype=torch.float64)
    value[1::4], logits[3::4] = math.nan, -math.inf

    def loss(logits, a, b):
        return built(ours, "Normal", logits, a, b).log_prob(value)[::2].sum()

    given = [each.clone().requires_grad_() for each in (logits, a, b)]
    right = built(td, "Normal", given[0][::2], *given[1:]).log_prob(value[::2]).sum()
    if is_transformed:
        found = torch.func.grad(loss, (0, 1, 2))(logits, a, b)
    else:
        found = torch.autograd.grad(loss(*given), given)
    assert_close(found, torch.autograd.grad(right, given))


@pytest.mark.parametrize("dims", [0, 1])
def test_truncated_components_may_have_different_bounds(backend, dims):
    loc, low, high = (T(each).view(2, *[1] * dims) for each in ([0.0, 3], [-1.0, 0], [1.0, 4]))
    components = tr.Independent(tr.TruncatedNormal(loc, 1.0, low=low, high=high), dims)
    q = tr.MixtureSameFamily(tr.Categorical(T([1.0, 3.0])), components)
    value, found = q.sample_and_log_prob((200,))
    x = value.flatten().cpu().numpy()
    right = (stats.truncnorm.pdf(x, -1, 1) + 3 * stats.truncnorm.pdf(x, -3, 1, 3)) / 4
    assert_close(found.exp(), T(right).float())
    with pytest.raises(ValueError, match="between low and high of some component"):
        q.log_prob(T([5.0]))


def test_no_draws_pass_validation(backend):
    assert built(ours, "Normal", *leaves()).sample_and_log_prob((0,))[1].shape == (0,)


def test_a_value_outside_every_component_has_a_log_prob_of_minus_infinity(backend):
    components = td.Uniform(T([0.0, 2.0]), T([1.0, 4.0]), validate_args=False)
    q = tr.MixtureSameFamily(tr.Categorical(T([1.0, 1.0])), components, validate_args=False)
    assert_close(q.log_prob(T([0.5, 1.5, 3.0])), T([0.5, 0.0, 0.25]).log())


@pytest.mark.parametrize("kind", COMPONENTS)
@pytest.mark.parametrize(("weights_batch", "batch"), [((2, 1), (3,)), ((), (2,)), ((2,), ())])
def test_draws_have_each_rows_own_mean_and_variance(backend, kind, weights_batch, batch):
    logits, a, b = (each.detach() for each in leaves(weights_batch, batch))
    shape, count = torch.broadcast_shapes(weights_batch, batch), 4000
    right = built(td, kind, logits.expand(*shape, 4), a.expand(*shape, 4, 2), b - 1)
    value = built(ours, kind, logits, a, b - 1).sample((count,))
    assert value.shape == (count, *right.mean.shape)
    for seen, mean in (value, right.mean), ((value - right.mean) ** 2, right.variance):
        assert ((seen.mean(0) - mean).abs() < 4.5 * seen.std(0) / count**0.5).all()


@pytest.mark.parametrize("D", [ours, td])
def test_draws_pass_a_test_of_fit_and_a_generator_decides_them(backend, D):
    weights, loc, scale = [0.2, 0.5, 0.3], [-3.0, 0.0, 1.0], [0.5, 2.0, 0.1]
    q = tr.MixtureSameFamily(D.Categorical(T(weights)), D.Normal(T(loc), T(scale)))
    value, again = (q.sample((20_000,), generator=seeded_generator(3)) for _ in range(2))
    after = torch.rand(())
    assert value.equal(again) and after == (torch.manual_seed(0) and torch.rand(()))
    fit = stats.kstest(value.cpu(), lambda x: stats.norm.cdf(x[:, None], loc, scale) @ weights)
    assert fit.pvalue > 1e-3


@pytest.mark.parametrize("shared", [False, True])
def test_a_full_covariance_goes_with_its_own_component(backend, shared):
    """There are enough draws for the factors to be gathered in pieces."""
    size, loc = 24, T([[-100.0], [100.0]])
    scale_tril = torch.ones(size, size).tril() / 4 * (1 if shared else T([1.0, 2]).view(2, 1, 1))
    components = tr.MultivariateNormal(loc.expand(2, size), scale_tril=scale_tril)
    value = tr.MixtureSameFamily(tr.Categorical(T([1.0, 1.0])), components).sample((2000,))
    for at, side in enumerate([value[:, 0] < 0, value[:, 0] > 0]):
        steps = (value[side] - loc[at]).diff() * 4 / (1 if shared else at + 1)
        assert stats.kstest(steps.flatten().cpu(), "norm").pvalue > 1e-3


@pytest.mark.parametrize(
    "name",
    """Beta Cauchy Dirichlet Exponential Gamma Gumbel HalfCauchy HalfNormal Laplace LogNormal Normal
    Pareto Poisson StudentT Uniform VonMises Weibull""".split(),  # noqa: SIM905
)
def test_one_of_torchs_families_draws_as_its_chosen_component_would(name):
    family, shape = getattr(td, name), (3, 2) if name == "Dirichlet" else (3,)
    names = ["low", "high"] if name == "Uniform" else family.arg_constraints
    given = {each: torch.rand(shape) + 1 + at for at, each in enumerate(names)}
    weights = tr.Categorical(T([0.0, 1.0, 0.0]))
    found = seeded(tr.MixtureSameFamily(weights, family(**given)).sample, (50,))
    seeded(weights.sample, (50,))
    assert_close(found, family(**{key: each[1] for key, each in given.items()}).sample((50,)))


@pytest.mark.cpu_only
@pytest.mark.parametrize("kind", [kind for kind in COMPONENTS if kind != "Binomial"])
def test_only_the_chosen_component_is_drawn_from(backend, kind):
    q = built(ours, kind, *leaves(count=2000, dtype=torch.float32))
    with allocations() as sizes:
        value = q.sample((10_000,))
    assert value.nbytes <= peak(sizes) < 16 * value.nbytes


def test_a_draw_has_the_chosen_components_form_and_bounds(backend):
    low, raw = T([0.0, 10.0, 20.0]), T([0.0, -3.0, 2.0])
    weights = tr.Categorical(T([0.0, 1.0, 0.0]))
    q = tr.MixtureSameFamily(weights, tr.TanhNormal(0.5, tr.Softplus(raw), low=low, high=low + 1))
    found, _ = seeded(q.sample, (50,)), seeded(weights.sample, (50,))
    right = tr.TanhNormal(0.5, math.log1p(math.exp(-3)), low=10.0, high=11.0).sample((50,))
    assert_close(found, right)


def test_a_components_own_methods_count(backend):
    class Shifted(tr.Normal):
        def sample(self, sample_shape=()):
            return super().sample(sample_shape) + 100

        def log_prob(self, value):
            return super().log_prob(value - 100)

    weights, loc = tr.Categorical(T([1.0, 3.0])), T([[0.0], [2.0]])
    q = tr.MixtureSameFamily(weights, tr.Independent(Shifted(loc, 1.0), 1))
    value, log_prob = q.sample_and_log_prob((9,), generator=seeded_generator(0))
    right = td.MixtureSameFamily(td.Categorical(weights.probs), td.Normal(loc[:, 0], 1.0))
    assert value.min() > 90
    assert_close(log_prob, right.log_prob(value[:, 0] - 100))


WEIGHTS, NORMALS = tr.Categorical(torch.ones(2, 3)), tr.Normal(torch.zeros(3), 1.0)
EMPTY = tr.Categorical(torch.ones(3), validate_args=True, mask=T(False).expand(3))
MIXTURE = tr.MixtureSameFamily(WEIGHTS, NORMALS)
UNCHECKED = tr.MixtureSameFamily(WEIGHTS, tr.Normal(torch.zeros(3), 1.0, False), False)


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: tr.MixtureSameFamily(NORMALS, NORMALS), ValueError, "mixture_distribution must"),
        (lambda: tr.MixtureSameFamily(WEIGHTS, T(1.0)), ValueError, "component_distribution must"),
        (lambda: tr.MixtureSameFamily(WEIGHTS, tr.Normal(0, 1)), ValueError, "the 3 classes"),
        (lambda: tr.MixtureSameFamily(WEIGHTS, WEIGHTS), ValueError, "the 3 classes"),
        (lambda: tr.MixtureSameFamily(WEIGHTS, NORMALS.expand((5, 3))), ValueError, "broadcast"),
        (lambda: tr.MixtureSameFamily(EMPTY, NORMALS).log_prob(T(0.0)), ValueError, "mask"),
        (lambda: MIXTURE.log_prob(T(math.nan)), ValueError, "support"),
        (lambda: MIXTURE.log_prob(torch.zeros(5)), ValueError, "not broadcastable"),
        (lambda: UNCHECKED.log_prob(torch.zeros(5)), RuntimeError, r"x \(5,\)"),
        (lambda: UNCHECKED.log_prob(1.0), TypeError, "x must be a Tensor"),
        (lambda: MIXTURE.sample(generator=1), TypeError, "generator must be"),
        (lambda: MIXTURE.sample((-1,)), RuntimeError, "sample_shape"),
        (lambda: MIXTURE.rsample(), NotImplementedError, "use sample_and_log_prob"),
        (lambda: MIXTURE.entropy(), NotImplementedError, "has no entropy: estimate"),
        (
            lambda: tr.MixtureSameFamily(
                tr.Categorical(T([1.0, -1.0, 1.0]), validate_args=False), NORMALS
            ).log_prob(T(0.0)),
            RuntimeError,
            "negative weight",
        ),
    ],
)
def test_bad_input_is_named(call, error, message):
    with pytest.raises(error, match=message):
        call()
