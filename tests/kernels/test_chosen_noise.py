"""What `noise=` makes: the caller's values, antithetic pairs and randomised Sobol points."""

import io
import math

import numpy as np
import pytest
import torch
from scipy import special, stats
from torch._subclasses import FakeTensorMode
from torch.fx.experimental.proxy_tensor import make_fx
from torch.utils.checkpoint import checkpoint

from torchreparam._frame import sobol
from torchreparam._frame.noise import chosen_noise

KINDS = ["antithetic", "sobol"]
each_kind = pytest.mark.parametrize("kind", KINDS)


def members(noise, sample_shape, shapes, dtype=torch.float64, like=None, generator=None):
    parameters = [torch.zeros(()) if like is None else like]
    shapes = [torch.Size(shape) for shape in shapes]
    return chosen_noise(noise, torch.Size(sample_shape), shapes, dtype, parameters, generator)


def draw(noise, sample_shape, shape, **options):
    return members(noise, sample_shape, [shape], **options)[0]


def cells(noise, count):
    return np.floor(special.ndtr(noise.detach().double().numpy()) * count).astype(int)


def assert_has_structure(kind, noise):
    """Pairs, or SciPy's points but for one digital shift of each dimension."""
    count = len(noise)
    if kind == "antithetic":
        assert torch.equal(noise[: count // 2], -noise[count // 2 :])
        assert noise.unique().numel() == noise.numel()
        return
    bits = math.ceil(math.log2(count))
    found = cells(noise.reshape(count, -1), 2**bits)
    expected = stats.qmc.Sobol(found.shape[1], scramble=False).random_base2(bits)[:count]
    assert np.array_equal(found ^ found[0], expected * 2**bits)


@pytest.fixture
def no_caches():
    sobol._tables.clear()
    sobol._cached_points.cache_clear()


@each_kind
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize("sample_shape", [(4,), (6, 2), (0,), (2, 0)])
@pytest.mark.parametrize("shapes", [[()], [(0,)], [(3, 2), (0, 2), (), (5,)]])
def test_shapes_and_dtypes(kind, dtype, sample_shape, shapes, backend):
    found = members(kind, sample_shape, shapes, dtype)
    assert [(each.shape, each.dtype) for each in found] == [
        (sample_shape + shape, dtype) for shape in shapes
    ]


@pytest.mark.parametrize("noise", [*KINDS, torch.tensor(1.0)], ids=str)
def test_noise_is_on_the_device_of_the_parameter_that_is_not_on_the_host(noise):
    parameters = [torch.zeros(()), torch.zeros(3, device="meta")]
    (found,) = chosen_noise(noise, (4,), [(3,)], torch.float32, parameters, None)
    assert found.is_meta and found.shape == (4, 3)


def test_given_values_are_not_copied_and_nothing_is_drawn():
    given, state = torch.randn(4, 1, dtype=torch.float64), torch.get_rng_state()
    found = draw(given, (2,), (4, 3))
    assert found.data_ptr() == given.data_ptr() and torch.equal(found, given.expand(2, 4, 3))
    assert torch.equal(state, torch.get_rng_state())


def test_given_values_are_converted_before_they_are_expanded_and_keep_their_graph():
    given = torch.randn(3, dtype=torch.bfloat16, requires_grad=True)
    found = draw(given, (5,), (3,), dtype=torch.float32)
    found.sum().backward()
    assert (found.dtype, found.stride(0), given.grad.tolist()) == (torch.float32, 0, [5, 5, 5])


@each_kind
def test_members_and_further_sample_dimensions_are_parts_of_one_draw(kind, backend):
    found = members(kind, (16, 2), [(3,), (), (3,)])
    assert_has_structure(kind, torch.cat([each.flatten(1) for each in found], 1))


@pytest.mark.parametrize("shape", [(1, 3), (2, 3), (12, 7), (64, 40), (4096, 33), (8, 21201)])
def test_sobol_points_are_scipys(shape):
    assert_has_structure("sobol", draw("sobol", shape[:1], shape[1:]))


@pytest.mark.parametrize("count", [2, 32, 1024])
def test_each_dimension_has_one_point_in_each_cell_and_anywhere_in_it(count):
    noise = draw("sobol", (count,), (2048 // count,))
    assert (np.sort(cells(noise, count), 0) == np.arange(count)[:, None]).all()
    within = special.ndtr(noise.numpy()) * count % 1
    assert stats.kstest(within.ravel(), "uniform").pvalue > 1e-3


@pytest.mark.parametrize(("kind", "count"), [("antithetic", 2), *(("sobol", n) for n in (1, 3, 8))])
def test_each_draw_alone_is_normal_with_independent_elements(kind, count):
    calls = torch.stack([draw(kind, (count,), (3,), dtype=torch.float32) for _ in range(2000)])
    for row in calls.unbind(1):
        assert stats.kstest(row.numpy(), "norm").pvalue.min() > 1e-4
        boxes = np.bincount(cells(row, 4) @ [16, 4, 1], minlength=64)
        assert stats.chisquare(boxes).pvalue > 1e-4


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize("sign", [-1, 1])
def test_the_furthest_sobol_draws_are_finite_and_symmetric(dtype, sign, monkeypatch):
    def extreme(high, size, device):
        return torch.full(size, high - 1 if sign > 0 and len(size) == 1 else 0)

    monkeypatch.setattr(torch, "randint", extreme)
    found = draw("sobol", (1,), (), dtype=dtype).item()
    assert found == pytest.approx(sign * stats.norm.isf(2.0**-53), rel=1e-6)


def test_the_gradient_of_a_logistic_regression_has_less_variance_and_no_bias():
    features, weights = torch.randn(200, 10).double(), torch.randn(10).double()
    labels = torch.bernoulli((features @ weights).sigmoid())

    def gradients(make):
        drawn = 0.3 * weights + 0.3 * torch.stack([make() for _ in range(300)])
        return ((labels - (drawn @ features.T).sigmoid()) @ features - drawn).mean(1)

    plain = gradients(lambda: torch.randn(32, 10))
    for kind, gain in ("antithetic", 2), ("sobol", 25):
        found = gradients(lambda kind=kind: draw(kind, (32,), (10,)))
        assert found.var(0).sum() * gain < plain.var(0).sum()
        assert stats.ttest_ind(found, plain, equal_var=False).pvalue.min() > 1e-4


@each_kind
def test_a_generator_is_the_only_source(kind, backend):
    state, generator = torch.get_rng_state(), torch.Generator().manual_seed(5)
    first, second = (draw(kind, (8,), (3,), generator=generator) for _ in range(2))
    assert torch.equal(state, torch.get_rng_state()) and (first != second).all()
    torch.manual_seed(5)
    assert torch.equal(first, draw(kind, (8,), (3,)))


class Scaled(torch.nn.Module):
    def __init__(self, kind):
        super().__init__()
        self.kind = kind

    def forward(self, x):
        return x * chosen_noise(self.kind, x.shape[:1], [x.shape[1:]], x.dtype, [x], None)[0]


def ones(*shape):
    return torch.ones(shape, dtype=torch.float64)


@each_kind
@pytest.mark.parametrize("reentrant", [False, True])
def test_a_checkpoint_repeats_the_noise(kind, reentrant, backend, no_caches):
    x = ones(8, 3).requires_grad_()
    found = checkpoint(Scaled(kind), x, use_reentrant=reentrant)
    found.sum().backward()
    assert torch.equal(x.grad, found)


def compiled(module, x):
    torch.compiler.reset()
    return torch.compile(module, fullgraph=True, backend="aot_eager", dynamic=True)


def exported(module, x, strict=False):
    shapes = ({1: torch.export.Dim.DYNAMIC},)
    file = io.BytesIO()
    torch.export.save(torch.export.export(module, (x,), dynamic_shapes=shapes, strict=strict), file)
    return torch.export.load(file).module()


PROGRAMS = {
    "compile": compiled,
    "export": exported,
    "strict export": lambda module, x: exported(module, x, strict=True),
    "trace": lambda module, x: torch.jit.trace(module, x, check_trace=False),
    "make_fx": lambda module, x: make_fx(module, tracing_mode="symbolic")(x),
    "grad": lambda module, x: torch.func.grad(lambda x: module(x).sum()),
    "functionalize": lambda module, x: torch.func.functionalize(module),
}


@each_kind
@pytest.mark.parametrize("name", PROGRAMS)
@pytest.mark.filterwarnings("ignore::torch.jit.TracerWarning", "ignore::DeprecationWarning")
def test_a_program_draws_afresh_at_any_width_and_spoils_no_cache(kind, name, native, no_caches):
    program = PROGRAMS[name](Scaled(kind), ones(8, 3))
    first, second = program(ones(8, 3)), program(ones(8, 3))
    assert (first != second).all()
    for noise in first, second, program(ones(8, 5)), draw(kind, (8,), (3,)):
        assert_has_structure(kind, noise)


def test_one_compiled_program_serves_many_shapes_and_may_draw_twice(backend):
    def twice(x):
        return Scaled("sobol")(x), Scaled("sobol")(x.T)

    program = compiled(twice, None)
    program(ones(12, 5))
    with torch.compiler.set_stance("fail_on_recompile"):
        for noise in program(ones(15, 7)):
            assert_has_structure("sobol", noise)


@each_kind
@pytest.mark.parametrize("randomness", ["same", "different"])
@pytest.mark.filterwarnings("error")
def test_vmap(kind, randomness, backend, no_caches):
    first, second = torch.vmap(Scaled(kind), randomness=randomness)(ones(2, 8, 20))
    assert torch.equal(first, second) == (randomness == "same")
    assert np.array_equal(cells(first, 8), cells(second, 8)) == (randomness == "same")
    for noise in first, second, draw(kind, (8,), (20,)):
        assert_has_structure(kind, noise)


@pytest.mark.parametrize(
    "mode", [torch.inference_mode, FakeTensorMode, lambda: torch.device("meta")]
)
def test_a_first_call_under_a_mode_spoils_no_later_call(mode, no_caches):
    with mode():
        assert draw("sobol", (8,), (3,), like=torch.zeros(3, device="cpu")).is_cpu
    x = ones(8, 3).requires_grad_()
    Scaled("sobol")(x).sum().backward()
    assert_has_structure("sobol", x.grad)


def test_large_sets_of_points_are_not_kept(no_caches):
    draw("sobol", (256,), (1000,))
    assert sobol._cached_points.cache_info().currsize == 0


@pytest.mark.parametrize(
    ("noise", "sample_shape", "shapes", "error", "message"),
    [
        ("Sobol", (4,), [(3,)], ValueError, "not 'Sobol'"),
        (0.0, (4,), [(3,)], TypeError, "not float"),
        (np.zeros(3), (4,), [(3,)], TypeError, "not ndarray"),
        ("sobol", (), [(4,)], ValueError, "pass a sample_shape"),
        ("antithetic", (), [(4,)], ValueError, "pass a sample_shape"),
        ("antithetic", (3, 2), [(4,)], ValueError, "starts with 3"),
        ("sobol", (4, 2), [(10600,), ()], ValueError, "at most 21201 .* got 21202"),
        ("sobol", (2**30 + 1,), [(3,)], ValueError, "several calls"),
        (torch.zeros(3), (), [(3,), (3,)], TypeError, "2 members"),
        (torch.zeros(3, dtype=torch.int64), (), [(3,)], TypeError, "not torch.int64"),
        (torch.zeros(3, dtype=torch.complex64), (), [(3,)], TypeError, "not torch.complex64"),
        (torch.zeros(3).to_sparse(), (), [(3,)], TypeError, "dense"),
        (torch.zeros(3, device="meta"), (), [(3,)], ValueError, "is on meta"),
        (torch.zeros(2), (), [(3,)], ValueError, r"\(2,\) doesn't broadcast"),
        (torch.zeros(3), (), [(1,)], ValueError, "doesn't broadcast"),
        (torch.zeros(1, 3), (), [(3,)], ValueError, "doesn't broadcast"),
    ],
)
def test_errors_name_the_argument(noise, sample_shape, shapes, error, message):
    with pytest.raises(error, match=message) as raised:
        members(noise, sample_shape, shapes)
    assert "noise" in str(raised.value)
