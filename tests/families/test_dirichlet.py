"""The Dirichlet beside torch's in float64. Its extremes are in test_gamma_{draws,edges}.py."""

import copy
import math
import pickle

import pytest
import torch
from form_table import FORMS, form_of, make_argument
from quantiles import gamma_draw
from test_namesakes import assert_same_with_gradients, outcome
from test_ops import DTYPES, LAYOUTS
from torch import distributions as td
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import torchreparam as tr
from torchreparam._ops.engine.forms import Positive
from torchreparam._ops.formulas import dirichlet

pytestmark = pytest.mark.usefixtures("backend")
T, F64 = torch.tensor, torch.float64


def pair(form, shape=(2, 5)):
    raw, made = make_argument("s", form, shape, F64).requires_grad_(), form_of("s", form)
    return raw, tr.Dirichlet(made.given(raw)), td.Dirichlet(made.by_hand(raw))


def seeded(function, *arguments, **options):
    torch.manual_seed(1)
    return function(*arguments, **options)


@pytest.mark.parametrize("form", FORMS)
def test_scores_and_attributes_are_torchs(form):
    (raw, ours, theirs), (other, our_prior, prior) = pair(form), pair("softplus", (3, 1, 5))
    value = theirs.sample((4, 1)).requires_grad_()
    assert_same_with_gradients(ours.log_prob(value), theirs.log_prob(value), [raw, value])
    assert_same_with_gradients(ours.entropy(), theirs.entropy(), [raw])
    for p, q in (ours, our_prior), (ours, prior), (theirs, our_prior):
        assert_same_with_gradients(
            td.kl_divergence(p, q), td.kl_divergence(theirs, prior), [raw, other]
        )
    for name in "concentration", "mean", "variance":
        assert_same_with_gradients(getattr(ours, name), getattr(theirs, name), [raw])
    assert_close(ours.mode, theirs.mode)
    assert isinstance(ours, td.Dirichlet) and repr(tr.Dirichlet(raw.exp())) == repr(theirs)


@pytest.mark.parametrize("form", ["scale", "log_variance"])
def test_draws_have_the_gradient_of_their_gammas_quantiles(form):
    raw, ours, theirs = pair(form)
    a = theirs.concentration
    gammas = gamma_draw(seeded(dirichlet.randomness, Positive(a), (3, 2, 5), None), a)
    right, still = gammas / gammas.sum(-1, keepdim=True), td.Dirichlet(a.detach())
    later = seeded(ours.rsample, (3,))
    for found, exact in [
        ((later, ours.log_prob(later)), (right, theirs.log_prob(right))),
        ((seeded(ours.log_rsample, (3,)),), (right.log(),)),
        (seeded(ours.rsample_and_log_prob, (3,)), (right, theirs.log_prob(right))),
        (seeded(ours.rsample_and_log_prob, (3,), path_only=True), (right, still.log_prob(right))),
        (seeded(ours.sample_and_log_prob, (3,)), (right.detach(), theirs.log_prob(right.detach()))),
    ]:
        for each, other in zip(found, exact, strict=True):
            assert_same_with_gradients(each, other, [raw])


def test_a_draw_gets_its_log_probs_gradient():
    raw, ours, theirs = pair("scale")
    value = ours.rsample()
    assert_same_with_gradients(ours.log_prob(value), theirs.log_prob(value), [value, raw])
    value, log_prob = ours.rsample_and_log_prob(path_only=True)
    value.register_hook(torch.zeros_like)
    assert not torch.autograd.grad(log_prob.sum(), raw)[0].any()


def test_second_derivatives_of_the_scores():
    value = T([0.2, 0.3, 0.5], dtype=F64)

    def scores(a):
        q = tr.Dirichlet(a)
        return q.log_prob(value), q.entropy(), tr.kl_divergence(q, tr.Dirichlet(a.flip(0) + 1))

    assert torch.autograd.gradgradcheck(scores, T([0.4, 1.0, 7.0], dtype=F64, requires_grad=True))


def test_off_the_simplex_it_has_torchs_formula():
    a, value = T([0.5, 2.0, 3.0]), T([0.2, 0.7, 0.4])
    assert_close(*(each(a, False).log_prob(value) for each in (tr.Dirichlet, td.Dirichlet)))


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("shape", [(1,), (7,), (0, 3), (2, 3000)])
def test_shapes_and_dtypes_and_a_draw_passes_any_priors_check(dtype, shape):
    a = (torch.rand(shape) * 3 + 0.5).to(dtype)
    q = tr.Dirichlet(a).expand((4, *shape[:-1]))
    value, log_prob = q.rsample_and_log_prob((2,))
    assert (value.shape, value.dtype) == ((2, 4, *shape), dtype) and q.concentration.shape == (
        4,
        *shape,
    )
    wide = td.Dirichlet(a.double(), False).expand(q.batch_shape)
    allowed = {"rtol": torch.finfo(dtype).eps * 4, "atol": 1e-5 * shape[-1], "check_dtype": False}
    assert_close(q.entropy(), wide.entropy(), **allowed)
    for found in log_prob, tr.Dirichlet(a).log_prob(value.clone()), tr.kl_divergence(q, q)[None]:
        assert (found.shape[1:], found.dtype) == (q.batch_shape, dtype)
        found.add_(1)
    if dtype.itemsize > 2:
        assert td.constraints.simplex.check(value).all()


@pytest.mark.parametrize("layout", LAYOUTS)
def test_any_layout_gives_what_a_clean_copy_gives(layout):
    def results(a):
        q = tr.Dirichlet(a.detach().requires_grad_())
        found = *seeded(q.rsample_and_log_prob), q.entropy()
        return found, torch.autograd.grad(sum(each.sin().sum() for each in found), q.concentration)

    a = LAYOUTS[layout](torch.rand(2, 3, 4, 9, dtype=F64) + 0.5)
    assert_close(results(a), results(a.clone(memory_format=torch.contiguous_format)))


@pytest.mark.device_assert
def test_it_refuses_what_torch_refuses():
    for bad in T(1.0), T([1.0, 0.0]), T([1.0, -1.0]), T([1.0, math.nan]):
        assert outcome(tr.Dirichlet, bad) is outcome(td.Dirichlet, bad) is ValueError
    for bad in T([0.5, 0.6]), T([1.5, -0.5]), T([0.2, 0.3, 0.5]), T([0.5, 0.6]).half(), 0.5:
        assert outcome(tr.Dirichlet(torch.ones(2)).log_prob, bad) is ValueError
    with pytest.raises(ValueError, match="concentration"):
        tr.Dirichlet([1.0, 2.0])
    with pytest.raises(RuntimeError, match="classes"):
        tr.kl_divergence(tr.Dirichlet(torch.ones(1)), tr.Dirichlet(torch.ones(3)))


@pytest.mark.parametrize("bad", [math.nan, math.inf, 0.0, -1.0])
@pytest.mark.parametrize("create_graph", [False, True])
def test_a_row_that_the_loss_leaves_out_gets_no_gradient(bad, create_graph):
    a = T([[0.5, 2.0], [bad, 1.0]], requires_grad=True)
    q, prior = tr.Dirichlet(a, False), tr.Dirichlet(torch.ones(2))
    found = (
        *q.rsample_and_log_prob(),
        q.entropy(),
        q.log_prob(T([0.5, 0.5])),
        tr.kl_divergence(q, prior),
    )
    for each in found:
        (gradient,) = torch.autograd.grad(
            each[0].square().sum(), a, retain_graph=True, create_graph=create_graph
        )
        assert gradient[0].isfinite().all() and gradient[0].any() and not gradient[1].any()


def test_it_is_built_once_and_follows_its_steps():
    raw = torch.zeros(3, requires_grad=True)
    live, module = (
        tr.Dirichlet(tr.Softplus(raw)),
        tr.nn.Distribution(tr.Dirichlet, concentration=tr.Softplus(raw)),
    )
    with torch.no_grad():
        old = tr.Dirichlet(tr.Softplus(raw))
    for _ in range(2):
        (live.rsample()[0] + module.entropy()).backward()
        with torch.no_grad():
            raw += 1
    right = td.Dirichlet(torch.nn.functional.softplus(raw)).entropy()
    assert_close((live.entropy(), module.entropy()), (right, right))
    assert_close(old.concentration, torch.full((3,), math.log(2)))


@pytest.mark.parametrize("shape", [(), (1,), (2, 1)])
def test_an_assigned_concentration_may_broadcast_over_the_classes(shape):
    a = torch.full(shape, 2.0, dtype=F64, requires_grad=True)
    ours, whole = tr.Dirichlet(torch.ones(2, 3, dtype=F64)), tr.Dirichlet(a.expand(2, 3))
    ours.concentration = a
    theirs, value = td.Dirichlet(a.expand(2, 3)), T([0.2, 0.3, 0.5], dtype=F64)
    prior = td.Dirichlet(value)
    for found, right in [
        (ours.entropy(), theirs.entropy()),
        (ours.log_prob(value), theirs.log_prob(value)),
        (tr.kl_divergence(ours, prior), td.kl_divergence(theirs, prior)),
        *zip(seeded(ours.rsample_and_log_prob), seeded(whole.rsample_and_log_prob), strict=True),
    ]:
        assert_same_with_gradients(found, right, [a])


def test_one_class_does_not_broadcast_over_a_values():
    with pytest.raises(RuntimeError, match="value must have 1 classes"):
        tr.Dirichlet(T([2.0]), False).log_prob(T([0.2, 0.3, 0.5]))


@pytest.mark.cpu_only
def test_a_checkpoints_rerun_may_draw_another_value():
    generator = torch.Generator().manual_seed(2)

    def score(a):
        q = tr.Dirichlet(a)
        return q.log_prob(q.rsample(generator=generator))

    a = torch.full((4,), 0.06, requires_grad=True)
    for _ in range(10):
        checkpoint(score, a, use_reentrant=False).backward()
    assert a.grad.isfinite().all()


def test_a_mixture_of_them_draws_from_the_chosen_one():
    components = tr.Dirichlet(tr.Exp(T([[9.0, 0.0, 0.0], [0.0, 0.0, 9.0]])))
    value = tr.MixtureSameFamily(tr.Categorical(T([[1.0, 0.0], [0.0, 1.0]])), components).sample(
        (5,)
    )
    assert_close(value, T([[1.0, 0, 0], [0, 0, 1]]).expand(5, 2, 3), atol=0.01, rtol=0)


def test_a_joint_of_modules_knows_its_draws():
    member = tr.nn.Distribution(tr.Dirichlet, concentration=torch.full((2, 3), 1e-3))
    joint = tr.nn.Joint([member, tr.nn.Normal(0.0, 1.0)])
    right = seeded(joint.rsample_and_log_prob, (4,))[1]
    assert_close(joint.log_prob(seeded(joint.rsample, (4,))), right)


@pytest.mark.cpu_only
def test_copies_a_checkpoint_and_a_compiled_step_agree():
    def step(a):
        q = tr.Dirichlet(a)
        value, log_prob = q.rsample_and_log_prob()
        return (value.square().sum(-1) + log_prob + tr.kl_divergence(q, tr.Dirichlet(a + 1))).sum()

    def later(a):
        q = tr.Dirichlet(a)
        return q.log_prob(q.rsample()).sum()

    raw, ours, _ = pair("scale")
    for twin in copy.deepcopy(ours), pickle.loads(pickle.dumps(ours)):
        assert_close(seeded(twin.sample_and_log_prob), seeded(ours.sample_and_log_prob))
    assert_same_with_gradients(
        seeded(checkpoint, later, raw, use_reentrant=False), seeded(later, raw), [raw]
    )
    if tr.backend() != "torch":
        torch.compiler.reset()
        compiled = torch.compile(step, fullgraph=True, backend="eager")
        assert_same_with_gradients(seeded(compiled, raw), seeded(step, raw), [raw])
