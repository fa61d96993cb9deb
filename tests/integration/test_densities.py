"""MultivariateNormal and MixtureSameFamily in modules, Joints, compiled code and pickles."""

import collections
import math
from pathlib import Path

import pytest
import torch
from fitting import fit
from programs import CHECKED, Function, example, four_draws, results, seeded, total
from torch import distributions as td
from torch.overrides import TorchFunctionMode
from torch.testing import assert_close

import torchreparam as tr

T = torch.tensor
FIXTURE = Path(__file__).parents[1] / "fixtures" / "densities_format_1.pt"  # never made again
LOC, FACTOR = T([1.0, -1.0]), T([[2.0, 0.0], [1.0, 0.5]])
MATRICES = {
    "scale_tril": FACTOR,
    "covariance_matrix": FACTOR @ FACTOR.T,
    "precision_matrix": T([[1.25, -2.0], [-2.0, 4.0]]),
}
every_matrix = pytest.mark.parametrize("name", MATRICES)


def module_of(name, family=tr.MultivariateNormal):
    return tr.nn.Distribution(family, loc=LOC, **{name: MATRICES[name]})


def mixture_module():
    return tr.nn.Distribution(
        tr.MixtureSameFamily,
        mixture_distribution=tr.nn.Categorical(T([0.25, 0.75])),
        component_distribution=tr.nn.Normal(LOC, T([1.0, 2.0])),
    )


class Calls(TorchFunctionMode):
    def __init__(self):
        super().__init__()
        self.counts = collections.Counter()

    def __torch_function__(self, func, types, args=(), kwargs=None):
        self.counts[func.__name__] += 1
        return func(*args, **kwargs or {})


@every_matrix
@pytest.mark.parametrize("mode", [torch.enable_grad, torch.no_grad])
def test_a_module_builds_factors_and_validates_its_matrix_once_a_call(name, mode):
    module, is_factor = module_of(name), name == "scale_tril"
    joint, prior = tr.nn.Joint([module]), tr.MultivariateNormal(LOC, torch.eye(2))
    for call in (
        lambda: module.rsample_and_log_prob((3,), path_only=True),
        lambda: module.sample_and_log_prob((3,)),
        lambda: module.log_prob(LOC),
        lambda: module().log_prob(LOC),
        lambda: tr.kl_divergence(module, prior),
        lambda: joint.rsample_and_log_prob((4,), noise="sobol"),
        joint.entropy,
    ):
        with mode(), Calls() as calls:
            call()
        built, factored = calls.counts["diag_embed"], calls.counts["linalg_cholesky_ex"]
        validated = calls.counts["triu" if is_factor else "le"]
        assert (built, factored, validated) == (1, 0 if is_factor else 1, 1)


@every_matrix
def test_a_module_takes_the_state_of_one_of_torchs_class(backend, name):
    ours, theirs = module_of(name).double(), module_of(name, td.MultivariateNormal).double()
    with torch.no_grad():
        for each in theirs.parameters():
            each += torch.randn_like(each) / 4
    ours.load_state_dict(theirs.state_dict())
    value, log_prob = ours.sample_and_log_prob((5,))
    right = theirs.log_prob(value)
    assert_close(log_prob, right)
    assert_close(
        torch.autograd.grad(total([log_prob]), [*ours.parameters()]),
        torch.autograd.grad(total([right]), [*theirs.parameters()]),
    )


@every_matrix
def test_a_module_may_start_in_half_precision(name):
    module = tr.nn.Distribution(
        tr.MultivariateNormal, loc=LOC.half(), **{name: MATRICES[name].half()}
    )
    assert_close(module.scale_tril, FACTOR.half(), rtol=0.02, atol=0)


@every_matrix
def test_a_snapshot_stays_where_it_was(name):
    joint = tr.nn.Joint([module_of(name), mixture_module()])
    value = joint.sample((3,))
    with torch.no_grad():
        old, before = joint(), joint.log_prob(value)
        for each in joint.parameters():
            each += 1
    assert old.log_prob(value).equal(before) and not joint.log_prob(value).equal(before)


def test_a_joint_gives_its_members_one_sequence_of_noise(backend):
    scale = T([2.0, 3.0])
    full = tr.nn.Distribution(tr.MultivariateNormal, loc=LOC, scale_tril=scale.diag())
    joints = [tr.nn.Joint([tr.Normal(0.0, 1.0), each]) for each in (full, tr.Normal(LOC, scale))]
    for noise in "sobol", "antithetic":
        assert_close(*(seeded(each.rsample_and_log_prob, (8,), noise=noise) for each in joints))
    assert_close(*(tr.kl_divergence(each, tr.Normal(0.0, 2.0)) for each in joints))
    with pytest.raises(TypeError, match="member 0, a MixtureSameFamily, takes no noise="):
        tr.nn.Joint([mixture_module()]).sample((2,), noise="sobol")


def test_a_joint_of_both_is_fitted_to_data(native):
    weights, components = td.Categorical(T([0.7, 0.3])), td.Normal(T([3.0, -2.0]), T([0.5, 1.0]))
    laws = td.MultivariateNormal(-LOC, torch.eye(2) + 1), td.MixtureSameFamily(weights, components)
    data = [each.sample((2000,)) for each in laws]
    joint = tr.nn.Joint([module_of("scale_tril"), mixture_module()])
    fit(joint, data, 60)
    assert_close(joint[0].covariance_matrix, data[0].T.cov(correction=0), rtol=0, atol=0.01)
    assert_close(joint[1].mixture_distribution.probs, weights.probs, rtol=0, atol=0.04)
    assert_close(joint[1].component_distribution.loc, components.loc, rtol=0, atol=0.15)


def full_covariance(a, b):
    factor = (a[:, :, None] * b[:, None]).tril(-1) + b.exp().diag_embed()
    q = tr.MultivariateNormal(a, scale_tril=factor, **CHECKED)
    matrix = (factor[0, :, None] * factor[0]).sum(-1)
    prior = tr.MultivariateNormal(b[0], matrix, **CHECKED)
    other = tr.MultivariateNormal(b, precision_matrix=matrix, **CHECKED).expand((2, a.shape[0]))
    scores = prior.log_prob(a), other.entropy(), tr.kl_divergence(q, prior)
    return *four_draws(q), prior.rsample((2,), noise="antithetic"), *scores, q.covariance_matrix


def mixtures(a, b):
    normals = tr.Normal(a, log_scale=b, **CHECKED)
    q = tr.MixtureSameFamily(tr.Categorical(b.exp(), **CHECKED), normals, **CHECKED)
    full = tr.MultivariateNormal(a.view(-1, 2, 2), scale_tril=b.view(-1, 2, 2).exp().diag_embed())
    of_full = tr.MixtureSameFamily(tr.Categorical(logits=b[0, :2]), full)
    return *q.sample_and_log_prob((2,)), q.mean, of_full.sample()


class Modules(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.joint = tr.nn.Joint([module_of("covariance_matrix"), mixture_module()])

    def forward(self, x):
        drawn = self.joint[0].rsample_and_log_prob((2,))
        return *drawn, self.joint.log_prob([x[:, :2], x[:, 2]])


PROGRAMS = {
    "full_covariance": lambda: Function(full_covariance),
    "mixtures": lambda: Function(mixtures),
    "modules": Modules,
}


@pytest.mark.parametrize("name", PROGRAMS)
@pytest.mark.parametrize(
    "compiler",
    ["eager", *(pytest.param(each, marks=pytest.mark.slow) for each in ("aot_eager", "inductor"))],
)
def test_one_graph_gives_eagers_draws_and_gradients(native, name, compiler):
    torch.compiler.reset()
    program, x = PROGRAMS[name]().double(), example()
    # Otherwise Inductor draws the key from a stream of its own.
    options = {"fallback_random": True} if compiler == "inductor" else None
    compiled = torch.compile(program, fullgraph=True, backend=compiler, options=options)
    assert_close(results(compiled, program, x), results(program, program, x))


def test_compiled_code_leaves_a_missing_value_out_and_refuses_a_bad_matrix(native):
    def log_prob(covariance, value):
        q = tr.MultivariateNormal(LOC, covariance, **CHECKED)
        q._validate_args = False
        return q.log_prob(value)

    torch.compiler.reset()
    compiled = torch.compile(log_prob, fullgraph=True, backend="aot_eager")
    covariance, value = torch.eye(2, requires_grad=True), T([[0.0, 1.0], [math.nan, 0.0]])
    right = td.MultivariateNormal(LOC, covariance).log_prob(value[0])
    found = compiled(covariance, value)[0]
    assert_close(*(torch.autograd.grad(each, covariance) for each in (found, right)))
    for matrix, message in (FACTOR, "must be symmetric"), (-torch.eye(2), "positive definite"):
        with pytest.raises(RuntimeError, match=message):
            compiled(matrix.clone().requires_grad_(), value)


@pytest.mark.parametrize("name", [*MATRICES, "mixture"])
def test_one_that_was_stored_opens_with_its_law(backend, name):
    found = torch.load(FIXTURE, weights_only=False)[name]
    right = td.MultivariateNormal(LOC, scale_tril=FACTOR).expand((2,))
    if name == "mixture":
        components = td.Independent(td.Normal(FACTOR, 2.0), 1)
        right = td.MixtureSameFamily(td.Categorical(T([1.0, 3.0])), components)
    assert type(found) is getattr(tr, type(right).__name__)
    assert (found.batch_shape, found.event_shape) == (right.batch_shape, right.event_shape)
    value, log_prob = found.sample_and_log_prob((20,))
    assert_close(log_prob, right.log_prob(value))
