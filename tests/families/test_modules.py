"""nn.Distribution, nn.Normal and nn.Categorical."""

import copy
import inspect
import pickle

import pytest
import torch
from devices import generators, seeded_generator
from fitting import fit
from torch import distributions as td

import torchreparam as tr

T = torch.tensor
MATRIX = T([[2.0, 0.6], [0.6, 0.5]])
WEIGHTS = T([0.2, 0.3, 0.5])
LOC_SCALE = {"loc": 0.5, "scale": 2.0}
PAIR = {"concentration1": 2.0, "concentration0": 3.0}
STANDARD = td.Normal(torch.zeros(3), 1.0)

# The arguments of every family that torch has. A list holds several forms.
FAMILIES = {
    "Bernoulli": [{"probs": 0.3}, {"logits": 0.3}],
    "Beta": PAIR,
    "Binomial": {"total_count": 10, "probs": 0.3},
    "Categorical": [{"probs": WEIGHTS}, {"logits": WEIGHTS}],
    "Cauchy": LOC_SCALE,
    "Chi2": {"df": 3.0},
    "ContinuousBernoulli": {"probs": 0.3},
    "Dirichlet": {"concentration": WEIGHTS * 10},
    "Exponential": {"rate": 2.0},
    "FisherSnedecor": {"df1": 5.0, "df2": 7.0},
    "Gamma": {"concentration": 3.0, "rate": 2.0},
    "GeneralizedPareto": {**LOC_SCALE, "concentration": 0.2},
    "Geometric": {"probs": 0.3},
    "Gumbel": LOC_SCALE,
    "HalfCauchy": {"scale": 2.0},
    "HalfNormal": {"scale": 2.0},
    "Independent": {
        "base_distribution": tr.nn.Normal(torch.zeros(3), 1.0),
        "reinterpreted_batch_ndims": 1,
    },
    "InverseGamma": {"concentration": 3.0, "rate": 2.0},
    "Kumaraswamy": PAIR,
    "LKJCholesky": {"dim": 3, "concentration": 2.0},
    "Laplace": LOC_SCALE,
    "LogNormal": LOC_SCALE,
    "LogisticNormal": {"loc": WEIGHTS, "scale": WEIGHTS},
    "LowRankMultivariateNormal": {
        "loc": WEIGHTS,
        "cov_factor": WEIGHTS[:, None],
        "cov_diag": WEIGHTS,
    },
    "MixtureSameFamily": {
        "mixture_distribution": tr.nn.Categorical(WEIGHTS),
        "component_distribution": td.Normal(WEIGHTS, 1.0),
    },
    "Multinomial": {"total_count": 10, "probs": WEIGHTS},
    "MultivariateNormal": [
        {"loc": T([1.0, -1.0]), "covariance_matrix": MATRIX},
        {"loc": T([1.0, -1.0]), "precision_matrix": MATRIX},
        {"loc": T([1.0, -1.0]), "scale_tril": MATRIX.tril()},
    ],
    "NegativeBinomial": {"total_count": T(4.0), "probs": 0.3},
    "Normal": LOC_SCALE,
    "OneHotCategorical": {"probs": WEIGHTS},
    "OneHotCategoricalStraightThrough": {"logits": WEIGHTS},
    "Pareto": {"scale": 1.0, "alpha": 3.0},
    "Poisson": {"rate": 2.0},
    "RelaxedBernoulli": {"temperature": T(0.7), "probs": 0.3},
    "RelaxedOneHotCategorical": {"temperature": T(0.7), "probs": WEIGHTS},
    "StudentT": {"df": 4.0, **LOC_SCALE},
    "TransformedDistribution": {
        "base_distribution": tr.nn.Normal(0.0, 1.0),
        "transforms": td.ExpTransform(),
    },
    "VonMises": {"loc": 0.5, "concentration": 2.0},
    "Weibull": {"scale": 2.0, "concentration": 1.5},
    "Wishart": {"df": 4.0, "covariance_matrix": MATRIX},
}
REFUSED = {
    "Distribution": ({}, TypeError, "abstract"),
    "ExponentialFamily": ({}, TypeError, "abstract"),
    "Uniform": ({"low": 0.0, "high": 1.0}, ValueError, "low can't be learned.*depends on other"),
}
CASES = [
    pytest.param(getattr(td, name), arguments, id=f"{name}-{list(arguments)[-1]}")
    for name, forms in FAMILIES.items()
    for arguments in (forms if isinstance(forms, list) else [forms])
] + [
    pytest.param(tr.Normal, {"loc": 0.5, "log_scale": 0.2}, id="our Normal"),
    pytest.param(tr.TanhNormal, {**LOC_SCALE, "low": -3.0}, id="our TanhNormal"),
    pytest.param(tr.Bernoulli, {"probs": 0.3}, id="our Bernoulli of probs"),
    pytest.param(tr.Bernoulli, {"logits": 0.3}, id="our Bernoulli of logits"),
    pytest.param(
        tr.OneHotCategoricalStraightThrough, {"logits": WEIGHTS, "unimix": 0.1}, id="our one-hot"
    ),
    pytest.param(
        tr.RelaxedOneHotCategorical, {"temperature": T(0.7), "probs": WEIGHTS}, id="our relaxation"
    ),
    pytest.param(tr.Categorical, {"probs": WEIGHTS}, id="our Categorical"),
    pytest.param(
        tr.Multinomial, {"total_count": T([3, 4]), "probs": WEIGHTS}, id="our Multinomial"
    ),
]


def test_the_walk_covers_every_family():
    classes = {name for name, each in vars(td).items() if inspect.isclass(each)}
    families = {name for name in classes if issubclass(getattr(td, name), td.Distribution)}
    assert families == FAMILIES.keys() | REFUSED.keys()


@pytest.mark.parametrize("name", REFUSED)
def test_a_family_that_cannot_train_is_refused(name):
    arguments, error, words = REFUSED[name]
    with pytest.raises(error, match=words):
        tr.nn.Distribution(getattr(td, name), **arguments)


@pytest.mark.filterwarnings("ignore:Singular sample")
@pytest.mark.parametrize(("family", "arguments"), CASES)
def test_a_family_starts_at_its_values_and_trains(family, arguments):
    module = tr.nn.Distribution(family, **copy.deepcopy(arguments))
    direct = family(
        **{k: v() if isinstance(v, torch.nn.Module) else v for k, v in arguments.items()}
    )
    data = direct.sample((20,))
    for _ in range(2):  # the second backward needs no retain_graph
        log_prob = module.log_prob(data)
        torch.testing.assert_close(log_prob, direct.log_prob(data), rtol=1e-4, atol=1e-4)
        log_prob.sum().backward()
    gradients = [each.grad for each in module.parameters()]
    assert gradients
    assert all(each.isfinite().all() and each.any() for each in gradients)


@pytest.mark.filterwarnings("ignore:Low df values")
@pytest.mark.parametrize(("family", "arguments"), CASES)
def test_parameters_stay_valid_under_huge_steps(family, arguments):
    module = tr.nn.Distribution(family, **copy.deepcopy(arguments), validate_args=True)
    for size in [1e1, 1e2, 1e4, 1e30] * 5:
        with torch.no_grad():
            for parameter in module.parameters():
                parameter.normal_(0, size)
        module()  # validates


@pytest.mark.filterwarnings("ignore:Singular sample")
@pytest.mark.parametrize("assign", [False, True])
@pytest.mark.parametrize(("family", "arguments"), CASES)
@pytest.mark.cpu_only
def test_a_family_is_built_on_meta_and_filled_later(backend, family, arguments, assign):
    real, device = tr.nn.Distribution(family, **copy.deepcopy(arguments)), WEIGHTS.device
    copied = copy.deepcopy(arguments)
    with torch.device("meta"):
        module = tr.nn.Distribution(family, **copied)
    assert all(each.is_meta for each in module.raw.parameters())
    if not assign:
        module.to_empty(device=device)
    module.load_state_dict(real.state_dict(), assign=assign)
    data = real.sample((3,)).clone()  # which neither module then knows for its own
    torch.testing.assert_close(module.log_prob(data), real.log_prob(data))


def test_nested_modules_are_built_on_meta(backend):
    def make(rate):
        gamma = tr.nn.Distribution(td.Gamma, concentration=[2.0, 4.0], rate=rate)
        outer = tr.nn.Distribution(
            td.Independent, base_distribution=gamma, reinterpreted_batch_ndims=1
        )
        joint = tr.nn.Joint([outer, tr.nn.Normal(rate, 1.0, fixed=["loc"])])
        return torch.nn.ModuleList([joint, tr.nn.MovingAverage()])

    with torch.device("meta"):
        model = make(1.0)
    assert not any(hasattr(each, "reset_parameters") for each in model.modules())
    model.to_empty(device=WEIGHTS.device).load_state_dict(make(2.0).state_dict())
    torch.testing.assert_close(model[0].mean, [T([1.0, 2.0]), T(2.0)])
    with pytest.raises(ValueError, match="rate"):  # Validation is on again.
        td.Gamma(1.0, -1.0)


def fitted(module, truth):
    return fit(module, truth.sample((20_000,)), 100)


@pytest.mark.parametrize(
    ("family", "arguments"),
    [
        each
        for each in CASES
        if each.id.split("-")[0] in ("Normal", "Gamma", "Beta", "Dirichlet", "MultivariateNormal")
        or each.id == "Categorical-probs"
    ],
)
def test_a_fit_recovers_known_values(family, arguments):
    start = {
        k: torch.eye(2) if T(1.0).mul(v).dim() == 2 else T(1.0) + 0 * v
        for k, v in arguments.items()
    }
    module = fitted(tr.nn.Distribution(family, **start), family(**arguments))
    for name, truth in arguments.items():
        torch.testing.assert_close(
            getattr(module, name), torch.as_tensor(truth), rtol=0.05, atol=0.04
        )


def test_our_own_modules_fit_and_hand_raw_parameters_to_the_kernels(backend):
    normal = fitted(tr.nn.Normal(0.0, 1.0), td.Normal(3.0, 0.5))
    assert (normal.mean.item(), normal.scale.item()) == pytest.approx((3, 0.5), abs=0.02)
    categorical = fitted(tr.nn.Categorical(torch.ones(3)), td.Categorical(WEIGHTS))
    torch.testing.assert_close(categorical.probs, WEIGHTS, rtol=0, atol=0.02)
    for module in (normal, categorical) if backend == "native" else ():
        edges = module.sample_and_log_prob()[1].grad_fn.next_functions
        assert {node.name() for node, _ in edges if node} == {"torch::autograd::AccumulateGrad"}


def test_what_each_kind_of_argument_becomes():
    initial, leaf, shared = torch.ones(3), T(2.0, requires_grad=True), torch.nn.Parameter(T(1.0))
    learned = tr.nn.Normal(initial, 2, fixed=["scale"])
    assert (list(dict(learned.named_parameters())), list(dict(learned.named_buffers()))) == (
        ["raw.loc"],
        ["raw.scale"],
    )
    assert learned.mean is learned.raw.loc
    assert learned.mean.data_ptr() != initial.data_ptr()
    given = tr.nn.Normal(shared, leaf)
    assert (given.loc is shared, given.scale is leaf, list(given.parameters())) == (
        True,
        True,
        [shared],
    )
    called = tr.nn.Normal(lambda: leaf.square(), log_scale=Constant())
    draw = called.rsample  # looked up before the step
    with torch.no_grad():
        leaf.fill_(30.0)
    assert draw().item() == pytest.approx(900, abs=6)
    assert list(called.state_dict()) == ["given.log_scale.value"]
    assert tr.nn.Distribution(td.Binomial, total_count=5, probs=0.5).total_count == 5


class Constant(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.value = torch.nn.Parameter(T(0.0))

    def forward(self):
        return self.value * 1


def test_fixed_values_may_lie_on_an_edge_or_depend_on_each_other():
    assert tr.nn.Distribution(td.Bernoulli, probs=[0.0, 1.0], fixed="probs").probs.tolist() == [
        0,
        1,
    ]
    assert tr.nn.Distribution(td.Uniform, low=0, high=2, fixed=("low", "high")).mean == 1


def test_every_family_gets_our_sampling_methods():
    module = tr.nn.Distribution(td.Gamma, concentration=2.0, rate=1.0)
    state = generators().get_rng_state()
    draws = [module.rsample_and_log_prob((4,), generator=seeded_generator(1)) for _ in "ab"]
    assert torch.equal(draws[0][0], draws[1][0])
    assert torch.equal(state, generators().get_rng_state())
    torch.testing.assert_close(draws[0][1], td.Gamma(2.0, 1.0).log_prob(draws[0][0]))


def test_they_are_ordinary_modules():
    module = tr.nn.Distribution(
        td.MultivariateNormal, loc=[0, 1], covariance_matrix=MATRIX, fixed=["loc"]
    )
    assert (
        repr(module)
        == "Distribution(MultivariateNormal, loc: (2,) fixed, covariance_matrix: (2, 2) learned)"
    )
    for clone in (copy.deepcopy(module), pickle.loads(pickle.dumps(module))):
        assert torch.equal(clone.covariance_matrix, module.covariance_matrix)
        assert clone.raw.covariance_matrix is not module.raw.covariance_matrix
    assert module.double().sample().dtype == torch.float64
    assert not hasattr(module, "no_such_attribute")
    holder = tr.nn.Normal(Constant(), 1.0)
    assert not set(copy.deepcopy(holder).parameters()) & set(holder.parameters())


class Shifted(tr.nn.Normal):
    def log_prob(self, value):
        return super().log_prob(value) + 100


def test_a_module_subclass_is_honoured():
    module = Shifted(0.0, 1.0)
    value, log_prob = module.rsample_and_log_prob()
    for found in (log_prob, tr.nn.Joint([module]).log_prob([value])):
        torch.testing.assert_close(found, td.Normal(0.0, 1.0).log_prob(value) + 100)


def test_a_frozen_parameter_stays_frozen_and_shared():
    frozen = torch.nn.Parameter(torch.zeros(2), requires_grad=False)
    assert tr.nn.Normal(frozen, 1.0).loc is frozen


def test_a_fixed_value_is_exact_and_loads_to_and_from_a_learned_one():
    def make(scale, fixed):
        return torch.nn.Sequential(tr.nn.Distribution(td.Pareto, scale=scale, alpha=2, fixed=fixed))

    assert make(11, ["scale"])[0].scale == 11
    for saved, loaded in ((["scale"], []), ([], ["scale"]), (["scale"], ["scale"])):
        model = make(1, loaded)
        model.load_state_dict(make(11, saved).state_dict())
        assert model[0].scale.item() == pytest.approx(11)
