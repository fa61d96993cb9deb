"""Every op × dtype × layout × back end, against torch in float64.

The forms of a scale are spread over each test's cases. The full product is marked slow.
"""

import dataclasses
import itertools
import random

import pytest
import torch
from form_table import FORMS, make_argument
from op_table import ROWS

from torchreparam._ops.engine.noise import drawn_noise

DTYPES = [torch.float32, torch.float64, torch.float16, torch.bfloat16]
SEED = 7
# That of a Gamma draw's gradient in float64, at these concentrations. The docs allow 1e-10.
SLOPE_ERROR = 1e-12

every_row = pytest.mark.parametrize("row", ROWS, ids=lambda row: row.name)
every_form = pytest.mark.parametrize(
    "only", [None, *(pytest.param(form, marks=pytest.mark.slow) for form in FORMS)]
)


def rows(is_wanted):
    return pytest.mark.parametrize("row", [*filter(is_wanted, ROWS)], ids=lambda row: row.name)


def spread(row, only, cases, salt=""):
    """A form for each case: `only`, or else all in turn, in an order that the row and salt fix.

    The loops that sum are the same for every op. So of the rows that sum, one for each family has
    all of the cases, and the rest have a quarter. The families with latents, whose plain
    formulas are long, have a quarter in their other rows too.
    """
    if only:
        return [(only, case) for case in cases]
    choose, forms, cases = random.Random(f"{row.name} {salt}"), FORMS, list(cases)
    if len(row.counts) == 2:
        mixed = zip(FORMS, choose.sample(FORMS, len(FORMS)), strict=True)
        forms = [*itertools.product(FORMS[:2], repeat=2), *mixed]
    if (row.sums or row.family.noise is None) and (row.op, row.sums) != (
        "rsample_and_log_prob",
        True,
    ):
        cases = choose.sample(cases, -(-len(cases) // 4))
    return list(zip(itertools.cycle(choose.sample(forms, len(forms))), cases))


def some_forms(row, only, count, salt):
    return [form for form, _ in spread(row, only, range(1 if only else count), salt)]


def few_forms(row, only, count, salt):
    """For a test whose time goes by the length of the formula."""
    if only or row.family.noise is not None:
        return some_forms(row, only, count, salt)
    return some_forms(row, only, 1, salt)


def is_long_sum(row):
    """Plain torch sums after the formula, so the shorter families show all that a sum can."""
    return row.sums and row.family.noise is None


def lazily_negated(x):
    if x.dtype not in (torch.float32, torch.float64):
        return torch._neg_view(-x)
    return torch.complex(x, -x).conj().imag


# Each keeps the values, and changes where they lie. `expanded` keeps only the first row.
LAYOUTS = {
    "contiguous": lambda x: x,
    "half of a chunk": lambda x: torch.cat([x, x], -1).chunk(2, -1)[1],
    "transposed": lambda x: x.transpose(0, -1).contiguous().transpose(0, -1),
    "stepped": lambda x: x.repeat_interleave(3, -1)[..., ::3],
    "misaligned": lambda x: torch.cat([x.new_zeros(1), x.flatten()])[1:].view(x.shape),
    "negated": lazily_negated,
    "expanded": lambda x: x[:1].expand(x.shape),
    "channels_last": lambda x: x.movedim(1, -1).contiguous().movedim(-1, 1),
}

# A sample shape, then the arguments' shapes, which an op with more arguments goes round again.
BROADCASTS = [
    ((), [()]),
    ((5,), [()]),
    ((), [(0,)]),
    ((0,), [(3,)]),
    ((), [(1, 3), (0, 1), (3,)]),
    ((), [(513,)]),
    ((), [(20011,), (), (20011,)]),
    ((700,), [(64,), (64,), (700, 64)]),
    ((9001,), [(3,), (3,), (9001, 3)]),
    ((3,), [(9001,), (9001,), (3, 9001)]),
    ((), [(70, 1), (1, 1301), (70, 1301)]),
    ((64,), [(), (1025,), (64, 1025)]),
    ((9,), [(2049,), (2049,), (9, 2049)]),
    ((), [(9001, 2), (9001, 1), (2,)]),
    ((2,), [(5, 1, 7, 1), (11, 1, 13), (1, 7, 13)]),
]


def reseed():
    """`torch.manual_seed` formats a stack trace for each unused device, which is slow."""
    on_cpu = torch.get_default_device().type == "cpu"
    (torch.default_generator if on_cpu else torch).manual_seed(SEED)


def run(row, form, sample_shape, arguments, upstream=None):
    """Outputs, upstream gradients, and the gradient of each argument."""
    reseed()
    arguments = [each.detach().requires_grad_() for each in arguments]
    outputs = row.ours(form, sample_shape, *arguments)
    if upstream is None:
        upstream = [torch.randn(each.shape).to(each.dtype) for each in outputs]
    return outputs, upstream, gradients(outputs, upstream, arguments, retain_graph=True)


def gradients(outputs, upstream, arguments, **options):
    pairs = [(y, g) for y, g in zip(outputs, upstream, strict=True) if g is not None]
    pairs = [(y, g.to(y.dtype)) for y, g in pairs if y.requires_grad]
    if not pairs:
        return [torch.zeros_like(each) for each in arguments]
    ys, gs = zip(*pairs, strict=True)
    return torch.autograd.grad(ys, arguments, gs, materialize_grads=True, **options)


def noise_of(row, form, sample_shape, arguments):
    if not row.draws:
        return None
    if row.has_latents:  # Pinned in test_gamma_stream.py, and held to their law in test_fit.py.
        (built,) = dataclasses.replace(row, sums=False).built(form, arguments)
        reseed()
        return built._ops.rsample.randomness(*built._to_draw(sample_shape, False), None).double()
    shape = sample_shape + torch.broadcast_shapes(*(each.shape for each in arguments))
    wide = any(each.dtype == torch.float64 for each in arguments)
    reseed()
    zero = torch.zeros(shape.numel(), dtype=torch.float64 if wide else torch.float32)
    # Pinned in test_stream.py, and held to its law in test_fit.py.
    (noise,) = drawn_noise([zero.shape], zero.dtype, [zero], None, row.family.noise)
    return noise.view(shape).double()


def reference(row, form, noise, arguments, has_event=True, of="reference"):
    *others, last = getattr(row, of)(noise, *row.by_hand(form, arguments))
    return (*others, last.sum(-1) if row.sums and has_event else last)


def assert_within_rounding(ours, exact, size, working):
    """One rounding to the result's dtype, and a few in the working dtype on terms of this size."""
    assert ours.shape == exact.shape
    allowed = torch.finfo(ours.dtype).eps / 2 * exact.abs() + 16 * torch.finfo(working).eps * size
    allowed = allowed + torch.finfo(ours.dtype).smallest_normal * torch.finfo(ours.dtype).eps
    overflowed = ours.isinf() & (ours == exact.to(ours.dtype))
    excess = ((ours.double() - exact).abs() / allowed).masked_fill(overflowed, 0)
    assert (excess <= 1).all(), f"{excess.max():.3g} times the allowed error in {ours.dtype}"


def checked_gradient_of_draw(outputs, exact, upstream, loc):
    """What a half-precision draw gets: the log-prob's part, rounded once, added to its own."""
    (found,) = torch.autograd.grad(outputs[1], outputs[0], upstream[1], retain_graph=True)
    (to_loc,) = gradients(exact, [None, upstream[1]], [loc], retain_graph=True)
    (slope,) = torch.autograd.grad(exact[0].sum(), loc, retain_graph=True)
    assert_within_rounding(found, to_loc / slope, (to_loc.abs() + 4) / slope, torch.float32)
    return found if upstream[0] is None else found + upstream[0]


def check(row, form, sample_shape, arguments, upstream=None):
    outputs, upstream, found = run(row, form, sample_shape, arguments, upstream)
    noise = noise_of(row, form, sample_shape, arguments)
    shape = torch.broadcast_shapes(*(each.shape for each in arguments))
    shape = sample_shape + shape if row.draws else shape
    # Expanded, so that the terms of each gradient's sum can be seen.
    wide = [each.detach().double().expand(shape).clone().requires_grad_() for each in arguments]
    has_event = any(each.dim() for each in arguments)
    exact = reference(row, form, noise, wide, has_event)
    working = torch.float64 if outputs[0].dtype == torch.float64 else torch.float32
    for ours, right in zip(outputs, exact, strict=True):
        assert ours.requires_grad == right.requires_grad
        summed = shape.numel() / max(right.numel(), 1)
        assert_within_rounding(ours, right, right.abs() + summed, working)
    if row.through_draw and outputs[0].itemsize == 2 and upstream[1] is not None:
        # A clamp would hide the slope of the draw.
        bare = [each.detach().requires_grad_() for each in row.by_hand(form, wide)]
        from_bare = reference(row, "scale", noise, bare, has_event)
        loc = bare[max(row.kinds.find("r"), 0)]
        upstream = [checked_gradient_of_draw(outputs, from_bare, upstream, loc), None]
    cancelled = [torch.zeros(())] * len(wide)
    if row.cancelled and outputs[0].itemsize > 2:  # In half precision no digits can be spared.
        pair = reference(row, form, noise, wide, has_event, of="cancelled")
        cancelled = gradients(pair, upstream, wide)
    for ours, terms, lost, argument in zip(
        found, gradients(exact, upstream, wide), cancelled, arguments, strict=True
    ):
        assert ours.dtype == argument.dtype
        size = (terms.abs() + 4 + lost.abs()).sum_to_size(argument.shape)
        # Autograd adds what two nodes give in the argument's dtype.
        adding = torch.float32 if row.cancelled and ours.dtype != torch.float64 else working
        if row.has_latents and adding == torch.float64:
            size = size * SLOPE_ERROR / (16 * torch.finfo(adding).eps)
        assert_within_rounding(ours, terms.sum_to_size(argument.shape), size, adding)
    return outputs


@every_row
@every_form
@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_any_broadcast_matches_torch(backend, row, only, dtype):
    for form, (sample_shape, shapes) in spread(row, only, BROADCASTS, dtype):
        if row.draws and sample_shape:
            shapes = shapes[:2]  # the third is the shape of a draw
        outputs = check(row, form, sample_shape, row.arguments(form, shapes, dtype))
        assert all(each.dtype == dtype for each in outputs)


@every_row
@every_form
@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_any_layout_gives_what_a_clean_copy_gives(backend, row, only, dtype):
    cases = itertools.product(LAYOUTS.values(), [(2, 3, 5, 3), (2, 3, 4, 37)])
    for form, (layout, shape) in spread(row, only, cases, dtype):
        arguments = [layout(each) for each in row.arguments(form, [shape], dtype)]
        outputs = check(row, form, (), arguments)
        upstream = [layout(torch.randn(each.shape).to(dtype)) for each in outputs]
        check(row, form, (), arguments, upstream)
        if backend == "native":
            clean = [each.clone(memory_format=torch.contiguous_format) for each in arguments]
            # A float64 sum runs in memory order, so its last bit may differ.
            outputs = outputs[:-1] if row.sums and dtype == torch.float64 else outputs
            assert all(map(torch.equal, outputs, run(row, form, (), clean)[0]))


@every_row
def test_random_shapes_and_strides(backend, row):
    choose = random.Random(row.name)
    for form in some_forms(row, None, 18, "random"):
        shape = [choose.choice([1, 2, 3, 8, 17, 40]) for _ in range(choose.randint(1, 3))]
        shape.insert(
            choose.randint(0, len(shape)), choose.choice([1, 5, 64, 130, 1025, 1026, 1100, 8193])
        )
        while torch.Size(shape).numel() > 100_000:
            shape.pop(0)
        shapes = [[choose.choice([1, size, size]) for size in shape] for _ in row.kinds]
        dtype = choose.choice(DTYPES)
        layouts = [choose.choice(list(LAYOUTS.values())[:-1]) for _ in row.kinds]
        arguments = row.arguments(form, shapes, dtype)
        check(row, form, (), [lay(each) for lay, each in zip(layouts, arguments, strict=True)])


@every_row
@every_form
def test_an_upstream_gradient_may_be_missing_or_expanded(backend, row, only):
    for form in some_forms(row, only, 3, "upstream"):
        arguments = row.arguments(form, [(6, 11), (11,)], torch.float32)
        outputs = check(row, form, (3,), arguments)
        for used in range(len(outputs)):
            upstream = [None] * len(outputs)
            upstream[used] = torch.tensor(1.5).expand(outputs[used].shape)
            check(row, form, (3,), arguments, upstream)


@rows(lambda row: len(row.counts) == 2 and not row.sums)
def test_p_and_q_may_have_any_two_forms(backend, row):
    # Five turns, so that each form meets each dtype on either side.
    dtypes = itertools.cycle([*DTYPES, torch.float32])
    for forms, dtype in zip(itertools.product(FORMS, repeat=2), dtypes, strict=False):
        check(row, forms, (), row.arguments(forms, [(3, 37), (37,), (3, 1)], dtype))


@every_row
def test_mixed_dtypes(native, row):
    for form, dtypes in spread(row, None, itertools.permutations(DTYPES, 2)):
        described = zip(row.kinds, row.forms(form), itertools.cycle(dtypes))
        arguments = [make_argument(kind, own, (9, 21), dtype) for kind, own, dtype in described]
        check(row, form, (), arguments)


@every_row
@every_form
def test_only_some_arguments_need_a_gradient(backend, row, only):
    for form in some_forms(row, only, 2, "some"):
        arguments = row.arguments(form, [(4, 9), (9,)], torch.float64)
        _, upstream, together = run(row, form, (2,), arguments)
        for at, create_graph in itertools.product(range(len(arguments)), [False, True]):
            alone = [each.detach().requires_grad_(i == at) for i, each in enumerate(arguments)]
            reseed()
            outputs = row.ours(form, (2,), *alone)
            (found,) = gradients(outputs, upstream, [alone[at]], create_graph=create_graph)
            torch.testing.assert_close(found, together[at], rtol=1e-12, atol=1e-12)


# A seed does not fix the quantile of a rejection sampler's draw, as finite differences would need.
@rows(lambda row: not (row.detaches or row.has_latents or is_long_sum(row)))
@every_form
def test_gradcheck_and_gradgradcheck(backend, row, only):
    for form in few_forms(row, only, 2, backend):
        arguments = row.arguments(form, [(2, 3), (3,), (2, 1)], torch.float64)
        arguments = [each.requires_grad_() for each in arguments]

        def seeded(*arguments, form=form):
            reseed()
            return tuple(row.ours(form, (2,), *arguments))

        assert torch.autograd.gradcheck(
            seeded, arguments, check_forward_ad=True, check_batched_grad=True
        )
        assert torch.autograd.gradgradcheck(seeded, arguments, check_batched_grad=True)


@rows(lambda row: not is_long_sum(row))
@every_form
def test_three_orders_of_derivative_where_arguments_depend_on_each_other(backend, row, only):
    root = torch.rand(3, dtype=torch.float64).add(0.5).requires_grad_()

    def chain(bases):
        made, link = [], root
        for base in bases:
            link = link.sin() + 0.3
            made.append(base + 0.2 * link * base.abs())
        return made

    def derivatives(outputs):
        found = [sum((each + 0.3).sin().sum() for each in outputs)]
        for _ in range(3):
            found += torch.autograd.grad(found[-1].sin().sum(), root, create_graph=True)
        return found

    for form in few_forms(row, only, len(FORMS), "orders"):
        bases = row.arguments(form, [(3,)], torch.float64)
        noise = noise_of(row, form, (2,), chain(bases))
        reseed()
        ours = derivatives(row.ours(form, (2,), *chain(bases)))
        exact = derivatives(reference(row, form, noise, chain(bases)))
        torch.testing.assert_close(ours, exact, rtol=1e-9, atol=1e-9)


@every_row
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)
@pytest.mark.cpu_only
def test_bits_do_not_depend_on_the_thread_count(native, row, dtype):
    cases = [[(300, 1001)], [(300, 1), (1001,), (300, 1001)], [(300_007,), ()]]
    for form, shapes in spread(row, None, cases, dtype):
        arguments = row.arguments(form, shapes, dtype)
        results = []
        for threads in (1, 2, 7):
            torch.set_num_threads(threads)
            outputs, _, found = run(row, form, (), arguments)
            results.append([*outputs, *found])
        assert all(all(map(torch.equal, results[0], other)) for other in results[1:])


@every_row
def test_results_can_be_edited_in_place(backend, row):
    arguments = row.arguments("scale", [(4, 9), (9,)], torch.float64)
    _, upstream, unedited = run(row, "scale", (), arguments)
    arguments = [each.requires_grad_() for each in arguments]
    reseed()
    outputs = [each.mul_(2) for each in row.ours("scale", (), *arguments)]
    found = gradients(outputs, upstream, arguments)
    torch.testing.assert_close(found, [2 * each for each in unedited])


@every_row
def test_the_native_back_end_runs_the_kernel(native, row):
    arguments = row.arguments("scale", [(4, 9)], torch.float32)
    node = run(row, "scale", (), arguments)[0][-1].grad_fn
    if row.op == "own_log_prob" and not arguments[0].is_cpu:
        node = node.next_functions[0][0]  # A `where` chooses, as a branch would wait for the GPU.
    if row.op in row.family.tails:
        node = node.next_functions[0][0]  # It is rounded from float64.
    assert "torchreparam" in node.name()
