"""MultivariateNormal against torch's class in float64, SciPy and closed forms."""

import copy
import math
import pickle

import pytest
import torch
from devices import seeded_generator
from layouts import LAYOUTS
from memory import allocations, peak
from programs import four_draws, seeded, total
from scipy import stats
from torch import distributions as td
from torch.testing import assert_close

import torchreparam as tr

T = torch.tensor
MATRICES = ["scale_tril", "covariance_matrix", "precision_matrix"]
every_matrix = pytest.mark.parametrize("name", MATRICES)
# The batch shapes of `loc` and of the matrix.
BATCHES = [((), ()), ((4,), ()), ((), (4,)), ((2, 1, 4), (5, 1)), ((1,), (1, 1))]


def parameters(name, loc_batch=(), batch=(), size=3, dtype=torch.float64):
    factor = torch.randn(*batch, size, size, dtype=torch.float64).tril(-1) / 2
    factor = factor + (torch.rand(*batch, size) + 0.75).diag_embed()
    matrix = factor if name == "scale_tril" else factor @ factor.mT
    return [each.to(dtype).requires_grad_() for each in (torch.randn(*loc_batch, size), matrix)]


def built(module, name, loc, matrix, **options):
    return module.MultivariateNormal(loc, **{name: matrix}, **options)


def gradients(outputs, inputs, **options):
    return torch.autograd.grad(total(outputs), inputs, materialize_grads=True, **options)


def with_gradients(outputs, inputs):
    return outputs, gradients(outputs, inputs, retain_graph=True)


def drawn_by(q, noise):
    return q.loc + (q.scale_tril @ noise[..., None])[..., 0]


@every_matrix
@pytest.mark.parametrize(("loc_batch", "batch"), BATCHES)
def test_every_result_and_gradient_is_torchs(backend, name, loc_batch, batch):
    given, of_prior = parameters(name, loc_batch, batch), parameters(name, (), batch[-1:])
    shape = built(td, name, *given).mean.shape
    value, noise = (torch.randn(6, *shape, dtype=torch.float64).requires_grad_() for _ in range(2))

    def results(module):
        q, prior = built(module, name, *given), built(module, name, *of_prior)
        wide = q.expand((7, *q.batch_shape))
        outputs = [
            q.rsample((6,), noise=noise) if module is tr else drawn_by(q, noise),
            *(q.log_prob(value), q.log_prob(value.flatten()[:3]), wide.log_prob(value[0])),
            *(q.entropy(), wide.entropy(), td.kl_divergence(q, prior), td.kl_divergence(prior, q)),
            *(q.mean, q.mode, q.variance, q.stddev, wide.variance),
            *(getattr(each, matrix) for each in (q, wide) for matrix in MATRICES),
        ]
        return with_gradients(outputs, [*given, *of_prior, value, noise])

    assert_close(results(tr), results(td))


@every_matrix
@pytest.mark.parametrize("method", ["rsample", "path_only", "sample"])
@pytest.mark.parametrize("is_chosen", [False, True])
def test_a_scored_draw_has_the_derivatives_of_two_calls(backend, name, method, is_chosen):
    loc, matrix = given = parameters(name, (2,), (2,))
    noise = seeded(tr.Normal(torch.zeros_like(loc), 1.0).sample, (5,))
    options = {"noise": noise.requires_grad_()} if is_chosen else {}
    inputs = [*given, noise] if is_chosen else given

    def derivatives(outputs):
        first = gradients(outputs, inputs, create_graph=True)
        return outputs, first, gradients(first, inputs)

    q, theirs = (
        built(module, name, loc, matrix.tril() if name == "scale_tril" else matrix)
        for module in (tr, td)
    )
    value = drawn_by(theirs, noise)
    if method == "sample":
        found, value = seeded(q.sample_and_log_prob, (5,), **options), value.detach()
        assert not found[0].requires_grad
    else:
        found = seeded(q.rsample_and_log_prob, (5,), path_only=method == "path_only", **options)
    if method == "path_only":
        theirs = built(td, name, loc.detach(), matrix.detach())
    assert_close(derivatives(found), derivatives((value, theirs.log_prob(value))))


def test_a_hook_on_a_path_only_draw_sees_the_whole_gradient(backend):
    given = parameters("scale_tril")
    value, log_prob = built(tr, "scale_tril", *given).rsample_and_log_prob((4,), path_only=True)
    value.register_hook(torch.zeros_like)
    assert not any(each.any() for each in gradients([log_prob], given))


@pytest.mark.parametrize("method", ["rsample_and_log_prob", "sample_and_log_prob"])
def test_the_log_prob_of_a_draw_that_rounds_to_loc_is_from_its_noise(backend, method):
    q = tr.MultivariateNormal(torch.ones(2).requires_grad_(), scale_tril=torch.eye(2) * 1e-12)
    value, log_prob = getattr(q, method)(noise=T([1.0, -2.0]))
    assert (value == 1).all()
    assert log_prob.item() == pytest.approx(-2.5 - math.log(2 * math.pi * 1e-24), rel=1e-6)


def test_a_scored_draw_has_a_tangent_with_gradients_off(backend):
    def log_prob(loc):
        with torch.no_grad():
            q = tr.MultivariateNormal(torch.zeros(2), scale_tril=torch.eye(2) * 2)
            q.loc = loc
            return q.sample_and_log_prob(noise=T([1.0, 3.0]))[1]

    assert torch.func.jvp(log_prob, (torch.zeros(2),), (torch.ones(2),))[1] == 2


@every_matrix
def test_draws_have_the_law_that_scipy_gives(backend, name):
    loc, matrix = (each.detach() for each in parameters(name))
    covariance = {"scale_tril": matrix @ matrix.T, "precision_matrix": matrix.inverse()}
    covariance = covariance.get(name, matrix)
    value, log_prob = built(tr, name, loc, matrix).sample_and_log_prob((20_000,))
    law = stats.multivariate_normal(loc.cpu(), covariance.cpu())
    assert_close(log_prob, T(law.logpdf(value.cpu())))
    for direction in torch.randn(3, 3, dtype=torch.float64):
        z = (value - loc) @ direction / (direction @ covariance @ direction).sqrt()
        assert stats.kstest(z.cpu(), "norm").pvalue > 1e-3


@pytest.mark.parametrize("noise", [None, "antithetic", "sobol"])
def test_the_noise_is_a_normals_and_a_generator_decides_it(backend, noise):
    loc, scale = torch.randn(2, 37), torch.rand(37) + 0.5
    q, before = tr.MultivariateNormal(loc, scale_tril=scale.diag()), torch.rand(())
    diagonal = tr.Independent(tr.Normal(loc, scale), 1)
    for method in "sample", "rsample", "sample_and_log_prob", "rsample_and_log_prob":
        found, right = (
            getattr(each, method)((4, 3), generator=seeded_generator(5), noise=noise)
            for each in (q, diagonal)
        )
        assert_close(found, right)
    after = torch.rand(())
    torch.manual_seed(0)
    torch.randn(2, 37), torch.rand(37)
    assert (torch.rand(()), torch.rand(())) == (before, after)


@every_matrix
def test_on_plain_torch_a_seed_gives_torchs_draws(name):
    given = parameters(name, (4,), (2, 1), dtype=torch.float32)
    with tr.use_backend("torch"):
        assert_close(*(seeded(built(module, name, *given).rsample, (9,)) for module in (tr, td)))


@every_matrix
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16])
def test_a_result_is_rounded_once(backend, name, dtype):
    given, of_prior = (parameters(name, (2,), dtype=dtype) for _ in range(2))
    noise = torch.randn(2, 3).to(dtype)

    def results(module, cast):
        q, prior = (built(module, name, *map(cast, each)) for each in (given, of_prior))
        if module is tr:
            value, log_prob = q.rsample_and_log_prob(noise=noise)
        else:
            log_prob = q.log_prob(value := drawn_by(q, cast(noise)))
        scores = q.log_prob(cast(noise)), q.entropy(), td.kl_divergence(q, prior)
        return value, log_prob, *scores, q.variance, *(getattr(q, each) for each in MATRICES)

    found, right = results(tr, lambda each: each), results(td, torch.Tensor.double)
    bound = max(torch.finfo(dtype).eps, 4e-6)
    assert_close(found, [each.to(dtype) for each in right], rtol=bound, atol=4e-6)
    assert all(each.isfinite().all() for each in gradients(found, given))


def test_mixed_and_integer_dtypes_are_promoted(backend):
    q = tr.MultivariateNormal(T([1, 2]), T([[4, 0], [0, 1]]))
    right = td.MultivariateNormal(T([1.0, 2.0]).double(), T([4.0, 1.0]).diag().double())
    assert_close(q.log_prob(T([0, 1])), right.log_prob(T([0, 1])).float())
    assert_close(q.log_prob(right.loc), right.log_prob(right.loc))
    assert_close(td.kl_divergence(q, right), T(0.0).double())
    assert q.sample().dtype == torch.float32
    assert tr.MultivariateNormal(right.loc, torch.eye(2).half()).sample().dtype == torch.float64


@every_matrix
@pytest.mark.parametrize("layout", LAYOUTS)
def test_a_layout_changes_nothing(backend, name, layout):
    given = [*parameters(name, (5,), (2, 1)), torch.randn(2, 5, 3).double().requires_grad_()]

    def results(loc, matrix, value):
        q = built(tr, name, loc, matrix)
        outputs = *seeded(four_draws, q), q.rsample(noise=value), q.log_prob(value), q.entropy()
        assert all(each.is_contiguous() for each in outputs)
        return with_gradients(outputs, given)

    assert_close(results(*map(LAYOUTS[layout], given)), results(*given))


@pytest.mark.parametrize(("draws", "batch", "size"), [(0, 2, 3), (2, 0, 3), (2, 2, 0), (1, 1, 1)])
def test_empty_and_single_sizes(backend, draws, batch, size):
    given = parameters("covariance_matrix", (), (batch,), size)
    q = tr.MultivariateNormal(*given)
    for value, log_prob in q.rsample_and_log_prob((draws,)), q.sample_and_log_prob((draws,)):
        assert value.shape == (draws, batch, size) and log_prob.shape == (draws, batch)
        assert_close(q.log_prob(value), log_prob)
        gradients([log_prob], given)


@pytest.mark.cpu_only
@pytest.mark.parametrize("method", ["rsample", "sample", "path_only", "log_prob", "with a NaN"])
def test_a_factor_is_not_repeated_for_its_draws(backend, method):
    given = parameters("scale_tril", (), (8,), 64, torch.float32)
    q, value = built(tr, "scale_tril", *given, validate_args=False), torch.randn(1000, 8, 64)
    value[0, 0, 0] = math.nan if method == "with a NaN" else 0
    calls = {
        "rsample": lambda: q.rsample_and_log_prob((1000,)),
        "sample": lambda: q.sample_and_log_prob((1000,)),
        "path_only": lambda: q.rsample_and_log_prob((1000,), path_only=True),
    }
    with allocations() as sizes:
        gradients(calls.get(method, lambda: [q.log_prob(value)])(), given)
    assert value.nbytes <= peak(sizes) < 16 * value.nbytes  # repeated factors alone are 64 times


def test_the_kl_of_close_distributions_does_not_cancel(backend):
    loc, factor = (each.detach() for each in parameters("scale_tril", dtype=torch.float32))
    pair = (loc, factor), (loc + 1e-4, factor * 1.0001)
    p, q = (built(tr, "scale_tril", *each) for each in pair)
    right = td.kl_divergence(*(built(td, "scale_tril", x.double(), y.double()) for x, y in pair))
    assert td.kl_divergence(p, q).item() == pytest.approx(right.item(), rel=2e-3)
    assert td.kl_divergence(p, p) == 0


@pytest.mark.filterwarnings("error")
def test_it_has_a_kl_with_each_of_torchs_multivariate_normals():
    given = parameters("covariance_matrix")
    ours, theirs = tr.MultivariateNormal(*given), td.MultivariateNormal(*given)
    full = built(td, "precision_matrix", *parameters("precision_matrix"))
    low_rank = td.LowRankMultivariateNormal(full.loc, full.scale_tril[:, :2], full.variance)
    for other in full, low_rank:
        assert_close(td.kl_divergence(ours, other), td.kl_divergence(theirs, other))
        assert_close(td.kl_divergence(other, ours), td.kl_divergence(other, theirs))


@pytest.mark.parametrize("flaw", ["nan value", "infinite value", "nan factor", "zero factor"])
@pytest.mark.parametrize("is_transformed", [False, True])
def test_what_the_loss_leaves_out_has_a_gradient_of_0(backend, flaw, is_transformed):
    loc, factor = (each.detach() for each in parameters("scale_tril", (), (2,)))
    value = torch.randn(2, 3, dtype=torch.float64)
    bad = {"nan": math.nan, "infinite": math.inf, "zero": 0}[flaw.split()[0]]
    (value if "value" in flaw else factor)[1, 1] = bad

    def scores(module, loc, factor, value):
        q = built(module, "scale_tril", loc, factor, validate_args=False)
        at_value = built(module, "scale_tril", value, torch.eye(3).double(), validate_args=False)
        return q.log_prob(value), td.kl_divergence(at_value, q), q.entropy()

    def slopes(module, row, *given):
        def loss(*given):
            return sum(each[row] for each in scores(module, *given))

        if is_transformed:
            return torch.func.grad(loss, (0, 1, 2))(*given)
        given = [each.clone().requires_grad_() for each in given]
        return torch.autograd.grad(loss(*given), given)

    right = slopes(td, 0, loc, factor[:1], value[:1])
    padded = right[0], *(torch.cat([each, 0 * each]) for each in right[1:])
    assert_close(slopes(tr, 0, loc, factor, value), padded)
    assert not any(each.isfinite().all() for each in slopes(tr, 1, loc, factor, value))
    log_prob, kl, _ = scores(tr, loc, factor, value)
    limit = T(math.inf if flaw == "infinite value" else math.nan).double()
    assert_close((log_prob[1], kl[1]), (-limit, limit), equal_nan=True)


@every_matrix
def test_one_built_outside_the_loop_follows_each_step(backend, name):
    given, data = parameters(name, (2,)), torch.randn(9, 2, 3, dtype=torch.float64)
    q, optimizer = built(tr, name, *given).expand((9, 2)), torch.optim.SGD(given, 1e-3)
    for _ in range(3):
        fresh = built(td, name, *given)
        assert_close(q.covariance_matrix[0], fresh.covariance_matrix)
        optimizer.zero_grad()
        total([q.log_prob(data)]).backward()
        assert_close([each.grad for each in given], gradients([fresh.log_prob(data)], given))
        optimizer.step()


@every_matrix
def test_built_with_gradients_off_it_is_what_torchs_would_be(backend, name):
    given, value = parameters(name), torch.randn(3, dtype=torch.float64).requires_grad_()
    with torch.no_grad():
        ours, theirs = built(tr, name, *given), built(td, name, *given)
        given[1] *= 2
    assert_close(*(with_gradients([q.log_prob(value)], [*given, value]) for q in (ours, theirs)))


@every_matrix
@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_an_attribute_has_its_gradient_however_it_was_read(name, mode):
    given = parameters(name, (2,))
    ours, theirs = built(tr, name, *given), built(td, name, *given)
    with mode():
        read = [getattr(ours, each) for each in MATRICES]
    right = [getattr(theirs, each) for each in MATRICES]
    assert_close(*(with_gradients(each, given) for each in (read, right)))


@every_matrix
def test_an_assignment_counts(backend, name):
    q, given = tr.MultivariateNormal(torch.zeros(3), torch.eye(3)), parameters(name, (), (2,))
    setattr(q, name, given[1])
    q.loc = given[0]
    value, log_prob = q.rsample_and_log_prob()
    assert_close(log_prob, built(td, name, *given).log_prob(value))
    assert_close(q.log_prob(value[0]), built(td, name, *given).log_prob(value[0]))


@every_matrix
def test_a_copy_is_trained_through_its_own_matrix(name):
    q = built(tr, name, *parameters(name))
    computed = built(tr, name, *(each * 1 for each in parameters(name)))
    for twin in copy.deepcopy(q), pickle.loads(pickle.dumps(computed)):
        given = twin.loc, getattr(twin, name)
        right = built(td, name, *given).entropy()
        assert_close(*(with_gradients([each], given) for each in (twin.entropy(), right)))


@pytest.mark.cpu_only
def test_autocast_does_not_round_a_draw(backend):
    q = built(tr, "scale_tril", *parameters("scale_tril", (), (2,), dtype=torch.float32))
    with torch.autocast("cpu"):
        found = seeded(four_draws, q), q.covariance_matrix
    assert_close(found, (seeded(four_draws, q), q.covariance_matrix))


@pytest.mark.filterwarnings("ignore::torch.jit.TracerWarning", "ignore::DeprecationWarning")
def test_a_trace_keeps_the_digits_of_float64():
    def scores(loc, factor):
        q = built(tr, "scale_tril", loc, factor, validate_args=False)
        value, log_prob = q.rsample_and_log_prob()
        return value, log_prob, q.log_prob(value)

    given = parameters("scale_tril")
    value, *found = torch.jit.trace(scores, parameters("scale_tril"), check_trace=False)(*given)
    right = built(td, "scale_tril", *given).log_prob(value)
    assert_close(found, [right, right], rtol=1e-13, atol=0)


def test_a_subclass_that_is_a_module_may_keep_buffers_and_score_in_its_own_way():
    class Prior(tr.MultivariateNormal, torch.nn.Module):
        def __init__(self, *given):
            super().__init__(*given)
            for name in "loc", "_unbroadcasted_scale_tril":
                held = getattr(self, name)
                delattr(self, name)
                self.register_buffer(name, held)

        def log_prob(self, value):
            return super().log_prob(value) + 1

    q, right = Prior(torch.zeros(2), torch.eye(2)), td.MultivariateNormal(T([1.0, 2]), torch.eye(2))
    q.load_state_dict({"loc": right.loc, "_unbroadcasted_scale_tril": torch.eye(2)})
    value, log_prob = copy.deepcopy(q).double().rsample_and_log_prob((3,))
    assert_close(log_prob, right.log_prob(value.float()).double() + 1, rtol=1e-6, atol=1e-6)


LOC, EYE = torch.zeros(2), torch.eye(2)
STANDARD = tr.MultivariateNormal(LOC, EYE)
UNCHECKED = tr.MultivariateNormal(LOC, EYE, validate_args=False)


@pytest.mark.parametrize(
    ("name", "matrix"),
    [
        ("scale_tril", [[1.0, 0.5], [0, 1]]),
        ("scale_tril", [[1.0, 0], [0, 0]]),
        ("scale_tril", [[1.0, 0], [math.nan, 1]]),
        *((name, [[1.0, 0.5], [0, 1]]) for name in MATRICES[1:]),
        *((name, [[1.0, 2], [2, 1]]) for name in MATRICES[1:]),
        *((name, [[1.0, 0], [0, math.nan]]) for name in MATRICES[1:]),
    ],
)
@pytest.mark.parametrize("is_learned", [False, True])
def test_validation_refuses_the_matrices_that_torchs_does(backend, name, matrix, is_learned):
    for module in td, tr:
        with pytest.raises(ValueError, match=f"Expected parameter {name}"):
            built(module, name, LOC, T(matrix, requires_grad=is_learned))


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: tr.MultivariateNormal(LOC), ValueError, "Exactly one of"),
        (lambda: tr.MultivariateNormal(LOC, EYE, EYE), ValueError, "Exactly one of"),
        (lambda: tr.MultivariateNormal(0.0, EYE), TypeError, "loc must be a Tensor"),
        (lambda: tr.MultivariateNormal(LOC[0], EYE), ValueError, "loc must be at least one-"),
        (lambda: tr.MultivariateNormal(LOC / 0, EYE), ValueError, "parameter loc"),
        (lambda: tr.MultivariateNormal(LOC, LOC), ValueError, "covariance_matrix must be at least"),
        (lambda: tr.MultivariateNormal(LOC, EYE[:1]), ValueError, "covariance_matrix must end in"),
        (lambda: tr.MultivariateNormal(LOC, EYE * 1j), TypeError, "covariance_matrix must be real"),
        (lambda: tr.MultivariateNormal(LOC, scale_tril=tr.Exp(EYE)), TypeError, "scale_tril must"),
        (lambda: tr.MultivariateNormal(EYE, EYE.expand(3, 2, 2)), RuntimeError, "loc's batch"),
        (
            lambda: tr.MultivariateNormal(LOC, precision_matrix=-EYE, validate_args=False),
            torch.linalg.LinAlgError,
            "precision_matrix must be positive definite",
        ),
        (lambda: STANDARD.log_prob(LOC / 0), ValueError, "support"),
        (lambda: STANDARD.log_prob(LOC[:1]), ValueError, "event_shape"),
        (lambda: UNCHECKED.log_prob(torch.zeros(3)), RuntimeError, r"value \(3,\)"),
        (lambda: UNCHECKED.log_prob(1.0), TypeError, "value must be a Tensor"),
        (lambda: STANDARD.rsample(noise=torch.zeros(3)), ValueError, "noise of shape"),
        (lambda: STANDARD.sample(generator=1), TypeError, "generator must be"),
        (lambda: STANDARD.sample((-1,)), RuntimeError, "sample_shape"),
        (lambda: STANDARD.cdf(LOC), NotImplementedError, "has no cdf: estimate"),
        (
            lambda: td.kl_divergence(STANDARD, tr.MultivariateNormal(LOC[:1], EYE[:1, :1])),
            ValueError,
            "same event shape",
        ),
    ],
)
def test_bad_input_is_named(call, error, message):
    with pytest.raises(error, match=message):
        call()
