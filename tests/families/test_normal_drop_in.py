"""Normal keeps the protocol and the habits of torch's."""

import copy
import itertools
import math
import pickle
from pathlib import Path

import pytest
import torch
from devices import generators, seeded_generator
from torch import distributions as td

import torchreparam as tr

pytestmark = pytest.mark.usefixtures("backend")
T = torch.tensor
SAMPLERS = ["sample", "rsample", "sample_and_log_prob", "rsample_and_log_prob"]


def draw(q, method, *shape, **options):
    result = getattr(q, method)(shape, **options)
    return result[0] if isinstance(result, tuple) else result


def test_attributes_and_repr_are_torchs():
    loc, scale = torch.randn(2, 3), torch.rand(3) + 0.5
    ours, theirs = tr.Normal(loc, scale), td.Normal(loc, scale)
    assert isinstance(ours, td.Normal)
    assert ours.loc is loc
    assert ours.mean is loc
    for name in ("loc", "scale", "mode", "stddev", "variance", "batch_shape", "event_shape"):
        torch.testing.assert_close(getattr(ours, name), getattr(theirs, name))
    torch.testing.assert_close(ours.perplexity(), theirs.perplexity())
    assert repr(ours) == repr(theirs)
    assert repr(tr.Normal(0, 2)) == repr(td.Normal(0, 2))
    by_log = tr.Normal(loc, log_scale=scale.log())
    rebuilt = type(by_log)(**{name: getattr(by_log, name) for name in by_log.arg_constraints})
    torch.testing.assert_close(rebuilt.scale, theirs.scale)


def test_dtypes_and_shapes_are_torchs():
    floats = [torch.float16, torch.bfloat16, torch.float32, torch.float64]
    kinds = list(itertools.product(floats, [(), (2,)]))
    values = [*kinds, (torch.int64, ()), (torch.int64, (2,))]
    for parameters in itertools.product(kinds, kinds):
        loc, scale = (torch.ones(shape, dtype=dtype) for dtype, shape in parameters)
        ours, theirs = tr.Normal(loc, scale), td.Normal(loc, scale)
        calls = [("entropy",), *itertools.product(["sample", "rsample"], [(), (3,)])]
        calls += [("log_prob", torch.ones(shape, dtype=dtype)) for dtype, shape in values]
        for name, *arguments in calls:
            a, b = getattr(ours, name)(*arguments), getattr(theirs, name)(*arguments)
            assert (a.dtype, a.shape) == (b.dtype, b.shape), (parameters, name, arguments)


def test_numbers_and_integers():
    expected = td.Normal(T([1.0, 2.0]), 1.5).log_prob(T(3.0))
    torch.testing.assert_close(tr.Normal(T([1, 2]), 1.5).log_prob(T(3)), expected)
    torch.testing.assert_close(tr.Normal(T([1.0, 2.0]), 1.5, False).log_prob(3), expected)
    assert tr.Normal(T([1, 2]), T(2)).rsample().dtype == torch.float32


def test_it_works_inside_torchs_wrappers():
    loc, scale, value = torch.randn(4, 3), torch.rand(3) + 0.5, torch.rand(5, 4, 3) + 0.1
    wrappers = [
        lambda q: td.Independent(q, 1).log_prob(value),
        lambda q: (
            td.TransformedDistribution(q, td.ExpTransform()).expand((5, 4, 3)).log_prob(value)
        ),
        lambda q: td.MixtureSameFamily(td.Categorical(scale), q).log_prob(value[..., 0]),
        lambda q: td.kl_divergence(q, td.Normal(0.0, 2.0)),
        lambda q: td.kl_divergence(td.Laplace(0.0, 2.0), q),
        lambda q: q.expand((2, 4, 3)).log_prob(value[0]),
        lambda q: q.expand((2, 4, 3)).entropy(),
        lambda q: q.expand((2, 4, 3)).cdf(value[0]),
        lambda q: q.icdf(value / 2),
    ]
    for use in wrappers:
        torch.testing.assert_close(use(tr.Normal(loc, scale)), use(td.Normal(loc, scale)))
    assert tr.Normal(0, 1).expand((1000,)).rsample().unique().numel() > 990


def test_built_once_it_sees_optimizer_steps():
    mean, log_std = torch.zeros((), requires_grad=True), torch.zeros((), requires_grad=True)
    q, target = tr.Normal(mean, log_scale=log_std), tr.Normal(5, 5)
    optimizer = torch.optim.Adam([mean, log_std], lr=0.05)
    for _ in range(400):
        value, log_prob = q.rsample_and_log_prob((1000,))
        optimizer.zero_grad()
        (log_prob - target.log_prob(value)).mean().backward()
        optimizer.step()
    assert (q.mean.item(), q.stddev.item()) == pytest.approx((5, 5), abs=0.25)


def test_parameters_can_be_assigned():
    q = tr.Normal(torch.zeros(2), log_scale=torch.zeros(2))
    q.loc, q.scale = T([1.0, 2.0, 3.0]), T([2.0, 2.0, 4.0])
    torch.testing.assert_close(q.log_prob(T(0.0)), td.Normal(q.loc, q.scale).log_prob(T(0.0)))
    assert q.rsample().shape == (3,)


@pytest.mark.parametrize("method", SAMPLERS)
def test_seeding(method):
    q = tr.Normal(torch.zeros(70), 1.0)
    state = generators().get_rng_state()
    with torch.random.fork_rng(devices=[] if q.loc.is_cpu else [0], device_type=q.loc.device.type):
        first = draw(q, method, 2)
    seeded = [draw(q, method, 2, generator=seeded_generator(5)) for _ in range(2)]
    assert torch.equal(*seeded)
    assert torch.equal(state, generators().get_rng_state())
    assert torch.equal(first, draw(q, method, 2))
    assert not torch.equal(first, draw(q, method, 2))
    generators().set_rng_state(state)
    assert torch.equal(first, draw(q, "rsample", 2))


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)
@pytest.mark.parametrize("method", ["sample", "rsample"])
def test_plain_torch_draws_are_torchs_own(dtype, method):
    loc, scale = torch.randn(7, 5, dtype=dtype), torch.rand(5, dtype=dtype)
    draws = []
    for family in (tr.Normal, td.Normal):
        torch.manual_seed(3)
        with tr.use_backend("torch"):
            draws.append(draw(family(loc, scale), method, 3))
    assert torch.equal(*draws)


def test_parameters_may_be_edited_after_rsample():
    loc, scale = torch.zeros(9, requires_grad=True), torch.ones(9, requires_grad=True)
    value = tr.Normal(loc, scale).rsample()
    with torch.no_grad():
        loc.add_(1)
        scale.mul_(3)
    torch.testing.assert_close(torch.autograd.grad(value.sum(), scale)[0], value.detach())


def test_editing_a_tensor_that_backward_needs_is_an_error_or_harmless():
    scale = torch.ones(9, requires_grad=True)
    log_prob = tr.Normal(0.0, scale).log_prob(torch.ones(9))
    with torch.no_grad():
        scale.mul_(3)
    if tr.backend() == "torch":  # which has a copy; the slope is 0 where value = scale
        assert torch.autograd.grad(log_prob.sum(), scale)[0].tolist() == [0] * 9
        return
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        log_prob.sum().backward()


@pytest.mark.parametrize("form", ["scale", "log_scale"])
def test_inference_tensors_can_take_part_in_backward(form):
    with torch.inference_mode():
        value, fixed = T([3.0]), T([1.0 if form == "scale" else 0.0])
    loc, scale = T([1.0], requires_grad=True), T([1.0], requires_grad=True)
    tr.Normal(loc, scale).log_prob(value).backward()
    assert (loc.grad.item(), scale.grad.item()) == (2, 3)
    tr.Normal(loc, **{form: fixed}).log_prob(value).backward()
    assert loc.grad.item() == 4


def test_channels_last_is_kept():
    loc = torch.randn(2, 3, 4, 5).contiguous(memory_format=torch.channels_last)
    for q in (tr.Normal(loc, loc.exp()), tr.Normal(loc, 1.0)):
        value = q.rsample()
        assert value.stride() == q.log_prob(value).stride() == loc.stride()


def test_more_dimensions_than_the_kernels_take():
    loc = torch.zeros((1,) * 15 + (2,))
    assert tr.Normal(loc, 1.0).rsample((3, 1)).shape == (3, 1, *loc.shape)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float64], ids=str)
@pytest.mark.parametrize("position", [0, 8, 20_000, -1])
def test_validation_raises_torchs_errors(dtype, position):
    def with_one(bad):
        tensor = torch.ones(30_001, dtype=dtype)
        tensor[position] = bad
        return tensor

    def message(call, family):
        with pytest.raises(ValueError, match="Expected") as caught:
            call(family)
        return str(caught.value)

    for call in (
        lambda family: family(with_one(math.nan), with_one(1)),
        lambda family: family(with_one(1), with_one(0)),
        lambda family: family(with_one(1), with_one(-1)),
        lambda family: family(with_one(1), with_one(math.nan)),
        lambda family: family(with_one(1), with_one(1)).log_prob(with_one(math.nan)),
    ):
        assert message(call, tr.Normal) == message(call, td.Normal)
    for bad in (math.nan, -math.inf):
        with pytest.raises(ValueError, match="log_scale"):
            tr.Normal(0.0, log_scale=with_one(bad))
    tr.Normal(with_one(-math.inf), with_one(math.inf)).log_prob(with_one(math.inf))


@pytest.mark.device_assert
def test_a_negative_scale_with_validation_off():
    q = tr.Normal(0.0, T([1.0, -1.0]), validate_args=False)
    with pytest.raises(RuntimeError, match="scale"):
        q.sample()
    assert q.rsample().isfinite().all()
    assert q.log_prob(T(0.0)).isnan().tolist() == [False, True]


META = torch.ones(2, device="meta")


@pytest.mark.parametrize(
    ("call", "error", "words"),
    [
        (lambda: tr.Normal(0.0), ValueError, "log_scale"),
        (lambda: tr.Normal(0.0, 1.0, log_scale=0.0), ValueError, "not both"),
        (lambda: tr.Normal([0.0], 1.0), ValueError, "loc"),
        (lambda: tr.Normal(torch.ones(2), torch.ones(3)), RuntimeError, r"scale \(3,\)"),
        (lambda: tr.Normal(torch.ones(2), META, False), RuntimeError, "scale is on meta"),
        (lambda: tr.Normal(torch.ones(2), 1, False).log_prob(META), RuntimeError, "value is on"),
        (lambda: tr.Normal(torch.ones(2), 1).log_prob(torch.ones(3)), ValueError, "broadcast"),
        (lambda: tr.Normal(torch.ones(2), 1, False).log_prob(torch.ones(3)), RuntimeError, "size"),
        (lambda: tr.Normal(0, 1).log_prob(0.5), ValueError, "Tensor"),
        (lambda: tr.Normal(T(1j), 1), TypeError, "loc must be real"),
        (lambda: tr.Normal(0, 1).rsample(3), TypeError, "sample_shape"),
        (lambda: tr.Normal(0, 1).rsample((-1,)), RuntimeError, "sample_shape"),
        (lambda: tr.Normal(0, 1).rsample((2**50,)), RuntimeError, "allocate"),
        (lambda: tr.Normal(0, 1).rsample((2**40, 2**40)), RuntimeError, "allocate|overflow"),
        (lambda: tr.Normal(0, 1).rsample(generator=3), TypeError, "generator"),
        (lambda: tr.Normal(torch.ones(2), 1).expand((3,)), RuntimeError, "size"),
        (lambda: tr.normal(0.0, T([1.0, -1.0])), RuntimeError, "std"),
        (lambda: tr.normal(torch.ones(2, 3), 1.0, (3,)), RuntimeError, "size"),
    ],
)
@pytest.mark.device_assert
def test_bad_input_is_named(call, error, words):
    with pytest.raises(error, match=words):
        call()


class Shifted(tr.Normal):
    def log_prob(self, value):
        return super().log_prob(value) + 100


class Softplus(tr.Normal):
    def __init__(self, loc, rho):
        self.loc, self.rho = loc, rho
        td.Distribution.__init__(self, loc.shape)

    @property
    def scale(self):
        return torch.nn.functional.softplus(self.rho)


def test_subclasses_are_honoured():
    for method in SAMPLERS[2:]:
        value, log_prob = getattr(Shifted(0.0, 1.0), method)((3,))
        torch.testing.assert_close(log_prob, td.Normal(0.0, 1.0).log_prob(value) + 100)
    assert type(Shifted(0.0, 1.0).expand((2,))) is Shifted
    q = Softplus(torch.ones(3), torch.randn(3))
    value, log_prob = q.rsample_and_log_prob()
    torch.testing.assert_close(log_prob, td.Normal(q.loc, q.scale).log_prob(value))


def test_copies_and_pickles():
    q = Shifted(torch.randn(3), log_scale=torch.randn(()), validate_args=False).expand((2, 3))
    q.note = "kept"
    for clone in (copy.copy(q), copy.deepcopy(q), pickle.loads(pickle.dumps(q))):
        assert (type(clone), vars(clone).keys()) == (Shifted, vars(q).keys())
        assert torch.equal(clone.log_prob(T(0.5)), q.log_prob(T(0.5)))


def test_a_pickle_holds_the_arguments_and_no_internals():
    data = pickle.dumps(tr.Normal(0.0, log_scale=0.0))
    for internal in (b"torchreparam._", b"_spread", b"_is_log", b"_loc"):
        assert internal not in data


@pytest.mark.cpu_only
def test_format_1_opens():
    with torch.serialization.safe_globals([tr.Normal]):
        saved = torch.load(Path(__file__).parents[1] / "fixtures" / "normal_format_1.pt")
    by_scale, by_log = saved["scale"], saved["log_scale"]
    assert (by_scale.loc.tolist(), by_scale.scale.tolist()) == ([1, 2], [0.5, 0.5])
    assert by_log.batch_shape == (3, 2)
    assert by_log.loc.requires_grad
    assert by_log.entropy()[0].tolist() == pytest.approx([-108.58106, 1.4189385])
    assert by_log.log_prob(T(math.nan)).isnan().all()  # validate_args=False was kept


class Stored(tr.Normal):
    scale = property(lambda self: self.kept, lambda self, scale: setattr(self, "kept", scale))

    def __getstate__(self):
        return dict(self.__dict__)


class Learnable(torch.nn.Module, tr.Normal):
    def __init__(self):
        super().__init__()
        self.loc, self.scale = (torch.nn.Parameter(torch.ones(3)) for _ in range(2))
        td.Distribution.__init__(self, torch.Size([3]))


class Diagonal(tr.Normal):
    def __init__(self, loc, scale):
        super().__init__(loc, scale)
        td.Distribution.__init__(self, loc.shape[:-1], loc.shape[-1:])


@pytest.mark.parametrize(
    ("make", "shape"),
    [
        (lambda: Stored(torch.ones(1), 1.0).expand((3,)), (3,)),
        (Learnable, (3,)),
        (lambda: Diagonal(torch.ones(2, 3), 1.0), (2, 3)),
    ],
)
def test_subclasses_that_keep_their_parameters_their_own_way(make, shape):
    for q in (make(), copy.deepcopy(make())):
        value = q.rsample((2,))
        assert value.shape[1:] == q.batch_shape + q.event_shape == shape
        torch.testing.assert_close(q.log_prob(value), td.Normal(1.0, 1.0).log_prob(value))
