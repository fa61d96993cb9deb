"""`generator=` for a distribution that takes none, alone and among threads."""

import inspect
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch import distributions as td
from torch.overrides import TorchFunctionMode
from torch.utils.checkpoint import checkpoint

import torchreparam as tr


def ones():
    return torch.ones(3)


def gamma():
    return td.Gamma(2 * ones(), 3.0)


ONE = "Chi2 Dirichlet Exponential HalfCauchy HalfNormal Poisson StudentT"
TWO = """Beta Cauchy FisherSnedecor Gamma Gumbel InverseGamma Kumaraswamy Laplace LogNormal
    LogisticNormal Normal Pareto VonMises Weibull"""
PROBS = """Bernoulli Categorical ContinuousBernoulli Geometric OneHotCategorical
    OneHotCategoricalStraightThrough"""
FAMILIES = {
    **{name: lambda cls: cls(ones()) for name in ONE.split()},
    **{name: lambda cls: cls(ones(), 2 * ones()) for name in TWO.split()},
    **{name: lambda cls: cls(ones() / 3) for name in PROBS.split()},
    **{
        name: lambda cls: cls(5, ones() / 3)
        for name in ("Binomial", "Multinomial", "NegativeBinomial")
    },
    "GeneralizedPareto": lambda cls: cls(ones(), ones(), ones()),
    "Independent": lambda cls: cls(gamma(), 1),
    "LKJCholesky": lambda cls: cls(3, ones()),
    "LowRankMultivariateNormal": lambda cls: cls(ones(), torch.ones(3, 2), ones()),
    "MixtureSameFamily": lambda cls: cls(td.Categorical(ones()), gamma()),
    "MultivariateNormal": lambda cls: cls(ones(), torch.eye(3)),
    "RelaxedBernoulli": lambda cls: cls(torch.tensor(0.5), ones() / 3),
    "RelaxedOneHotCategorical": lambda cls: cls(torch.tensor(0.5), ones()),
    "TransformedDistribution": lambda cls: cls(gamma(), td.ExpTransform(cache_size=1).inv),
    "Uniform": lambda cls: cls(0.0, ones()),
    "Wishart": lambda cls: cls(torch.tensor(9.0), torch.eye(2)),
}
TORCHS = sorted(
    name
    for name, each in vars(td).items()
    if isinstance(each, type) and issubclass(each, td.Distribution)
    if name not in ("Distribution", "ExponentialFamily")
)


def seeded(seed):
    return torch.Generator().manual_seed(seed)


def expected(base, seed):
    """What the base draws by itself, from the seed that the generator gives."""
    if "generator" in inspect.signature(base.sample).parameters:  # as torch's Gamma from 2.14 on
        return base.sample((20,), generator=seeded(seed))
    with torch.random.fork_rng([]):
        torch.manual_seed(int(torch.randint(2**63 - 1, (), generator=seeded(seed))))
        return base.sample((20,))


def drawn(base, seed):
    return tr.Independent(base, 0).sample((20,), generator=seeded(seed))


class BeforeEachOp(TorchFunctionMode):
    def __init__(self, action):
        self.action = action

    def __torch_function__(self, func, types, args=(), kwargs=None):
        self.action()
        return func(*args, **(kwargs or {}))


@pytest.mark.filterwarnings("ignore:Singular sample")
@pytest.mark.parametrize("name", TORCHS)
def test_torchs_family_never_touches_the_default_generator(name):
    base = FAMILIES[name](getattr(td, name))
    right, before, states = expected(base, 1), torch.get_rng_state(), []
    with BeforeEachOp(lambda: states.append(torch.get_rng_state())):
        found = drawn(base, 1)
    assert torch.equal(found, right)
    assert len(states) > 1
    assert all(torch.equal(state, before) for state in (*states, torch.get_rng_state()))


def test_threads_in_lockstep_draw_what_they_draw_one_after_the_other():
    module = tr.nn.Distribution(td.Gamma, concentration=2 * ones(), rate=3.0)
    right = [module.rsample((20,), generator=seeded(seed)) for seed in (1, 2)]
    barrier = threading.Barrier(2, timeout=30)

    def work(seed):
        with BeforeEachOp(barrier.wait):
            return module.rsample((20,), generator=seeded(seed))

    with ThreadPoolExecutor(2) as pool:
        assert all(map(torch.equal, pool.map(work, (1, 2)), right))


class Dropped(td.Normal):
    """It draws with a function that takes no generator."""

    def sample(self, sample_shape=()):
        self.meanwhile()
        return torch.dropout(super().sample(sample_shape), 0.5, True)

    def meanwhile(self):
        pass


class Shuffled(td.ExpTransform):
    def _call(self, x):
        return x[torch.randperm(len(x))]


OTHERS = {
    "a subclass": lambda: Dropped(ones(), 1.0),
    "a subclass inside torch's": lambda: td.Independent(Dropped(ones(), 1.0), 1),
    "a transform": lambda: td.TransformedDistribution(gamma(), [Shuffled()]),
    "ours inside torch's": lambda: td.Independent(tr.Normal(ones(), 1.0), 1),
}


@pytest.mark.parametrize("name", OTHERS)
def test_other_code_draws_from_the_seed_and_the_default_generator_is_put_back(name, backend):
    base, before = OTHERS[name](), torch.get_rng_state()
    assert torch.equal(drawn(base, 1), expected(base, 1))
    assert torch.equal(torch.get_rng_state(), before)


def test_threads_take_turns_with_other_code():
    base, before = Dropped(ones(), 1.0), torch.get_rng_state()
    right, barrier = [expected(base, seed) for seed in (1, 2)], threading.Barrier(2, timeout=0.3)

    def wait_for_the_other():
        with pytest.raises(threading.BrokenBarrierError):
            barrier.wait()

    base.meanwhile = wait_for_the_other
    with ThreadPoolExecutor(2) as pool:
        assert all(map(torch.equal, pool.map(drawn, [base] * 2, (1, 2)), right))
    assert torch.equal(torch.get_rng_state(), before)


def test_a_checkpoint_inside_a_base_draws_the_same_again():
    class Checkpointed(td.Normal):
        def rsample(self, sample_shape=()):
            return checkpoint(super().rsample, sample_shape, use_reentrant=False)

    scale = ones().requires_grad_()
    value = tr.Independent(Checkpointed(0.0, scale), 1).rsample(generator=seeded(1))
    assert torch.equal(torch.autograd.grad(value.sum(), scale)[0], value)


def test_compiled_code_draws_as_eager_code_does():
    compiled = torch.compile(drawn, backend="aot_eager")
    for seed in 1, 2:
        assert torch.equal(compiled(gamma(), seed), expected(gamma(), seed))
