"""`gumbel_softmax`, and the table of ops on its kernel, against torch in float64."""

import itertools
import math

import pytest
import torch
from devices import seeded_generator
from scipy import stats
from test_ops import DTYPES, LAYOUTS, reseed
from torch.testing import assert_close

import torchreparam as tr
from torchreparam._ops.engine.noise import SIGNED_UNIFORM, drawn_noise
from torchreparam._ops.rows.softmax import gumbel

pytestmark = pytest.mark.usefixtures("backend")
T, INF, F64 = torch.tensor, math.inf, torch.float64
every_dtype = pytest.mark.parametrize("dtype", DTYPES, ids=str)


def noise_for(shape, dtype):
    """test_stream.py pins the uniforms, and the tests of fit below hold the result to its law."""
    reseed()
    zero = torch.zeros((), dtype=torch.promote_types(dtype, torch.float32))
    signed = drawn_noise([shape], zero.dtype, [zero], None, SIGNED_UNIFORM)[0].double()
    return -torch.where(signed > 0, -(signed / 2).log(), -(signed / 2).log1p()).log()


def one_hot_with_gradient_of(shares, index):
    return torch.zeros_like(shares).scatter(-1, index, 1) + (shares - shares.detach())


def hard(scores):
    return one_hot_with_gradient_of(scores.softmax(-1), scores.argmax(-1, keepdim=True))


# From (logits, temperature), and from (logits + noise) / temperature.
OPS = {
    "soft": (tr.gumbel_softmax, lambda scores: scores.softmax(-1)),
    "hard": (lambda x, tau: tr.gumbel_softmax(x, tau, hard=True), hard),
    "log": (
        lambda x, tau: tr.RelaxedOneHotCategorical(tau, logits=x).log_rsample(),
        lambda scores: scores.log_softmax(-1),
    ),
}
every_op = pytest.mark.parametrize("op", OPS)


def check(op, logits, tau, layout=lambda x: x):
    (ours, theirs), dtype = OPS[op], logits.dtype
    leaves = [each.detach().requires_grad_() for each in (logits, tau)]
    wide = [each.detach().double().requires_grad_() for each in leaves]
    scores = (wide[0] + noise_for(logits.shape, dtype)) / wide[1]
    reseed()
    found, right = ours(*leaves), theirs(scores)
    assert found.dtype == dtype and found.is_contiguous()
    eps, working = (
        torch.finfo(each).eps for each in (dtype, torch.promote_types(dtype, torch.float32))
    )
    slack = 64 * working / tau.min().item()  # of the scores, which reach about 16
    assert_close(
        found.double(), right, rtol=eps + slack, atol=slack if op == "log" else eps * 2**-14
    )
    upstream = layout(torch.randn(found.shape).to(dtype))
    of_logits, of_tau = torch.autograd.grad(found, leaves, upstream)
    exact = torch.autograd.grad(right, wide, upstream.double())
    # Backward has the digits of the result. A share magnifies the rounding of its log.
    shares, given = scores.detach().softmax(-1), upstream.double().abs()
    size = (given + (given * shares).sum(-1, keepdim=True)) * shares
    if op == "log":
        size = given + given.sum(-1, keepdim=True) * shares * (1 - shares.log())
    size = (2 * eps + slack) * (size + 2**-12) / wide[1].detach()
    assert ((of_logits - exact[0]).abs() <= size.sum_to_size(logits.shape)).all()
    size = size * (2 - shares.log() + (scores.detach().abs() if tau.shape[-1:] > (1,) else 0))
    assert ((of_tau - exact[1]).abs() <= size.sum_to_size(tau.shape)).all()


def temperatures(shape, dtype):
    return torch.empty(shape).uniform_(0.5, 2).to(dtype)


@every_op
@every_dtype
def test_rows_of_any_length_match_torch(op, dtype):
    shapes = [(70, 1), (700, 2), (131, 7), (67, 16), (3, 11, 17), (19, 64), (5, 100), (3, 513)]
    shapes += [(1024,), (3, 1031), (2, 2048), (2, 4101), (0, 5)]
    for at, shape in enumerate(shapes):
        tau = temperatures((*shape[:-1], 1) if at % 2 else (), dtype)
        check(op, (2 * torch.randn(shape)).to(dtype), tau)


@every_op
@every_dtype
def test_any_layout_matches_torch(op, dtype):
    for layout, classes in zip(LAYOUTS.values(), itertools.cycle([5, 32, 37]), strict=False):
        logits = layout(torch.randn(2, 3, 4, classes).to(dtype))
        check(op, logits, temperatures((3, 1, 1), dtype), layout)


@pytest.mark.parametrize("op", ["soft", "hard"])
@pytest.mark.parametrize("shape", [(5,), (4, 5), (3, 1, 1), (3, 4, 1)])
def test_a_temperature_broadcasts_as_in_torch(op, shape):
    check(op, torch.randn(4, 5, dtype=F64), temperatures(shape, F64))


@every_op
def test_derivatives_of_any_order_and_mode(op):
    leaves = (
        torch.randn(2, 4, dtype=F64).requires_grad_(),
        temperatures((2, 1), F64).requires_grad_(),
    )

    def seeded(*given):
        reseed()
        return OPS[op][0](*given)

    def derivatives(found):
        total = [found.mul(torch.arange(4)).sin().sum()]
        for _ in range(3):
            parts = torch.autograd.grad(total[-1], leaves, create_graph=True)
            total.append(sum(each.sin().sum() for each in parts))
        return total

    right = OPS[op][1]((leaves[0] + noise_for((2, 4), F64)) / leaves[1])
    assert_close(derivatives(seeded(*leaves)), derivatives(right), rtol=1e-9, atol=1e-9)
    if op != "hard":
        assert torch.autograd.gradcheck(
            seeded, leaves, check_forward_ad=True, check_batched_grad=True
        )
        assert torch.autograd.gradgradcheck(seeded, leaves, check_batched_grad=True)


@pytest.mark.parametrize("dim", [0, 1, -2, 2])
def test_any_dimension_may_hold_the_classes(dim):
    logits, tau = torch.randn(3, 4, 5), temperatures((4, 1), torch.float32)
    found = tr.gumbel_softmax(logits, tau, dim=dim, generator=seeded_generator(1))
    last = [each.movedim(dim, -1) for each in (logits, tau.expand(3, 4, 5))]
    right = tr.gumbel_softmax(*last, generator=seeded_generator(1)).movedim(-1, dim)
    assert found.is_contiguous()
    assert_close(found, right)
    assert tr.gumbel_softmax(T(3.0)).shape == ()


@every_dtype
def test_hard_draws_are_one_hot_and_pass_a_chi_square_test(dtype):
    for logits in torch.full((8,), 64.0), torch.linspace(-4, 1, 19), T([0.0, -INF, 1.0]):
        logits, count = logits.to(dtype), 20_000
        draws = tr.gumbel_softmax(logits.expand(count, -1), 0.3, hard=True)
        assert ((draws == 0) | (draws == 1)).all() and draws.sum(-1).eq(1).all()
        expected, found = (count * logits.double().softmax(-1)).cpu(), draws.double().sum(0).cpu()
        assert found[expected == 0].eq(0).all()
        assert stats.chisquare(found[expected > 0], expected[expected > 0]).pvalue > 1e-4


@pytest.mark.parametrize("dtype", [torch.float32, F64], ids=str)
def test_soft_draws_have_the_concrete_distribution(dtype):
    """With w = probs / value^tau, the law is that of w / sum(w) being uniform on the simplex."""
    logits, tau = T([0.0, 1.0, -2.0, 0.5], dtype=dtype), 0.7

    def fit(draws):
        flat = (logits.double() - tau * draws.double().log()).softmax(-1).cpu()
        left = flat.flip(-1).cumsum(-1).flip(-1)
        sticks = [stats.beta(1, 3 - at).cdf(flat[:, at] / left[:, at]) for at in range(3)]
        cells = sum(4**at * (4 * each).astype(int).clip(max=3) for at, each in enumerate(sticks))
        joint = stats.chisquare(torch.bincount(T(cells, device="cpu"), minlength=64)).pvalue
        return min(joint, *(stats.kstest(each, "uniform").pvalue for each in sticks))

    rows = logits.expand(30_000, -1)
    assert fit(tr.gumbel_softmax(rows, tau)) > 1e-4
    assert fit(tr.gumbel_softmax(rows, 1.1 * tau)) < 1e-8


@pytest.mark.parametrize(
    ("dtype", "bits", "reach"), [(torch.float32, 32, [22.87, -3.130]), (F64, 64, [45.05, -3.808])]
)
def test_the_noise_reaches_as_far_as_the_docs_say(dtype, bits, reach):
    ends = gumbel(T([-1.0, 1.0], dtype=dtype) * 2.0**-bits)
    assert ends.tolist() == pytest.approx(reach, rel=3e-4)


@every_dtype
@pytest.mark.parametrize("is_hard", [False, True])
def test_a_masked_class_is_exactly_zero_and_gives_no_nan(dtype, is_hard):
    logits = T([[0.0, -INF, 1.0], [-INF, -INF, 2.0]], dtype=dtype, requires_grad=True)
    tau = T(0.5, requires_grad=True)
    found = tr.gumbel_softmax(logits, tau, is_hard)
    assert found[logits == -INF].eq(0).all() and found[1, 2] == 1
    upstream = torch.where(logits == -INF, math.nan, T([1.0, 2.0, 4.0])).to(dtype)
    for create_graph in False, True:
        options = {"create_graph": create_graph, "retain_graph": True}
        of_logits, of_tau = torch.autograd.grad(found, [logits, tau], upstream, **options)
        assert of_logits[logits == -INF].eq(0).all() and of_logits[1, 2] == 0
        assert of_logits[0, 0] < 0 < of_logits[0, 2] and of_tau.isfinite()


@pytest.mark.not_emulated
def test_float16_has_no_nan_in_many_draws():
    found = tr.gumbel_softmax(torch.zeros(1, 1000, dtype=torch.float16).expand(40_000, -1))
    assert_close(found.sum(-1, dtype=torch.float32), torch.ones(40_000), rtol=0, atol=2e-3)


@pytest.mark.parametrize("tau", [1e-50, 1e-4, 1e50])
def test_any_temperature_gives_a_point_of_the_simplex(tau):
    found = tr.gumbel_softmax(T([9e3, 12e3, -INF, 11e3]).half(), tau)
    right = [1 / 3, 1 / 3, 0, 1 / 3] if tau > 1 else [0, 1, 0, 0]
    assert found.tolist() == pytest.approx(right, abs=1e-3)


def test_a_class_with_nearly_all_keeps_its_gradient_in_bfloat16():
    logits = T([9.0, 0.0]).bfloat16().repeat(200, 1).requires_grad_()
    found = tr.gumbel_softmax(logits)
    (slope,) = torch.autograd.grad(found, logits, T([3.0, 2.0]).bfloat16().expand(200, 2))
    rare = found[:, 1].float()
    assert found[:, 0].eq(1).any()
    assert_close(slope[:, 0].float(), rare * (1 - rare), rtol=0.02, atol=1e-6)


@pytest.mark.parametrize("is_hard", [False, True])
def test_the_kernel_saves_one_tensor_of_the_results_size(backend, is_hard):
    logits, saved = torch.randn(6, 50, requires_grad=True), []
    with torch.autograd.graph.saved_tensors_hooks(lambda x: saved.append(x) or x, lambda x: x):
        found = tr.gumbel_softmax(logits, 0.5, is_hard)
    assert all(each.data_ptr() != logits.data_ptr() for each in saved)
    if backend == "native":
        assert [each.shape for each in saved] == [found.shape]
        assert is_hard or saved[0].data_ptr() == found.data_ptr()


@pytest.mark.cpu_only
@pytest.mark.parametrize("backend", ["native"], indirect=True)
def test_bits_do_not_depend_on_the_thread_count():
    logits, results = torch.randn(901, 77, requires_grad=True), []
    for threads in 1, 3:
        torch.set_num_threads(threads)
        found = tr.gumbel_softmax(logits, generator=seeded_generator(1))
        results.append([found, *torch.autograd.grad(found, logits, logits.detach())])
    assert all(map(torch.equal, *results))


@pytest.mark.device_assert
@pytest.mark.parametrize(
    ("change", "error", "name"),
    [
        *[({"tau": each}, ValueError, "tau") for each in (0, -1.0, math.nan, INF)],
        ({"tau": T([[1.0], [-1.0]])}, (ValueError, RuntimeError), "tau"),
        ({"tau": T([1.0, 1.0])}, RuntimeError, "tau"),
        ({"tau": "1"}, TypeError, "tau"),
        ({"dim": 2}, IndexError, "dim"),
        ({"dim": 1.0}, TypeError, "dim"),
        ({"generator": 1}, TypeError, "generator"),
        ({"logits": [1.0]}, TypeError, "logits"),
        ({"logits": torch.ones(2, 0)}, ValueError, "logits"),
        *[
            ({"logits": T([[0.0, 0.0], row])}, RuntimeError, "no mass")
            for row in ([-INF, -INF], [0.0, math.nan], [0.0, INF])
        ],
    ],
)
def test_bad_input_is_an_error_that_names_it(change, error, name):
    with pytest.raises(error, match=name):
        tr.gumbel_softmax(**{"logits": torch.zeros(2, 3), **change}).cpu()
