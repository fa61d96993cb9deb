"""Every op × dtype × layout × back end, against torch in float64."""

import itertools
import random

import pytest
import torch
from op_table import ROWS, is_log, make_argument

import torchreparam as tr

DTYPES = [torch.float32, torch.float64, torch.float16, torch.bfloat16]
SEED = 7

every_row = pytest.mark.parametrize("row", ROWS, ids=lambda row: row.name)
every_form = pytest.mark.parametrize("form", ["scale", "log_scale"])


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


def run(row, form, sample_shape, arguments, upstream=None):
    """Outputs, upstream gradients, and the gradient of each argument."""
    torch.manual_seed(SEED)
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


def noise_of(row, sample_shape, arguments):
    if not row.draws:
        return None
    shape = sample_shape + torch.broadcast_shapes(*(each.shape for each in arguments))
    wide = any(each.dtype == torch.float64 for each in arguments)
    torch.manual_seed(SEED)
    zero = torch.zeros(shape.numel(), dtype=torch.float64 if wide else torch.float32)
    return tr.Normal(zero, 1.0).rsample().view(shape).double()


def reference(row, form, noise, arguments, has_event=True):
    scales = [
        each.exp() if is_log(kind, form) else each
        for kind, each in zip(row.kinds, arguments, strict=True)
    ]
    *others, last = row.reference(noise, *scales)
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
    noise = noise_of(row, sample_shape, arguments)
    shape = torch.broadcast_shapes(*(each.shape for each in arguments))
    shape = sample_shape + shape if row.draws else shape
    # Expanded, so that the terms of each gradient's sum can be seen.
    wide = [each.detach().double().expand(shape).clone().requires_grad_() for each in arguments]
    exact = reference(row, form, noise, wide, any(each.dim() for each in arguments))
    working = torch.float64 if outputs[0].dtype == torch.float64 else torch.float32
    for ours, right in zip(outputs, exact, strict=True):
        assert ours.requires_grad == right.requires_grad
        summed = shape.numel() / max(right.numel(), 1)
        assert_within_rounding(ours, right, right.abs() + summed, working)
    if row.through_draw and outputs[0].itemsize == 2 and upstream[1] is not None:
        upstream = [checked_gradient_of_draw(outputs, exact, upstream, wide[0]), None]
    for ours, terms, argument in zip(
        found, gradients(exact, upstream, wide), arguments, strict=True
    ):
        assert ours.dtype == argument.dtype
        size = (terms.abs() + 4).sum_to_size(argument.shape)
        assert_within_rounding(ours, terms.sum_to_size(argument.shape), size, working)
    return outputs


def make_arguments(row, form, shapes, dtype):
    return [
        make_argument(kind, form, shape, dtype)
        for kind, shape in zip(row.kinds, itertools.cycle(shapes))
    ]


@every_row
@every_form
@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_any_broadcast_matches_torch(backend, row, form, dtype):
    for sample_shape, shapes in BROADCASTS:
        if row.draws and sample_shape:
            shapes = shapes[:2]  # the third is the shape of a draw
        outputs = check(row, form, sample_shape, make_arguments(row, form, shapes, dtype))
        assert all(each.dtype == dtype for each in outputs)


@every_row
@every_form
@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_any_layout_gives_what_a_clean_copy_gives(backend, row, form, dtype):
    for layout, shape in itertools.product(LAYOUTS.values(), [(2, 3, 5, 3), (2, 3, 4, 37)]):
        arguments = [layout(each) for each in make_arguments(row, form, [shape], dtype)]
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
    for _ in range(40):
        shape = [choose.choice([1, 2, 3, 8, 17, 40]) for _ in range(choose.randint(1, 3))]
        shape.insert(
            choose.randint(0, len(shape)), choose.choice([1, 5, 64, 130, 1025, 1026, 1100, 8193])
        )
        while torch.Size(shape).numel() > 100_000:
            shape.pop(0)
        shapes = [[choose.choice([1, size, size]) for size in shape] for _ in row.kinds]
        form, dtype = choose.choice(["scale", "log_scale"]), choose.choice(DTYPES)
        layouts = [choose.choice(list(LAYOUTS.values())[:-1]) for _ in row.kinds]
        arguments = make_arguments(row, form, shapes, dtype)
        check(row, form, (), [lay(each) for lay, each in zip(layouts, arguments, strict=True)])


@every_row
@every_form
def test_an_upstream_gradient_may_be_missing_or_expanded(backend, row, form):
    arguments = make_arguments(row, form, [(6, 11), (11,)], torch.float32)
    outputs = check(row, form, (3,), arguments)
    for used in range(len(outputs)):
        upstream = [None] * len(outputs)
        upstream[used] = torch.tensor(1.5).expand(outputs[used].shape)
        check(row, form, (3,), arguments, upstream)


@every_row
@pytest.mark.parametrize("dtypes", list(itertools.permutations(DTYPES, 2)), ids=str)
def test_mixed_dtypes(native, row, dtypes):
    arguments = [
        make_argument(kind, "scale", (9, 21), dtype)
        for kind, dtype in zip(row.kinds, itertools.cycle(dtypes))
    ]
    check(row, "scale", (), arguments)


@every_row
@every_form
def test_only_some_arguments_need_a_gradient(backend, row, form):
    arguments = make_arguments(row, form, [(4, 9), (9,)], torch.float64)
    _, upstream, together = run(row, form, (2,), arguments)
    for position, create_graph in itertools.product(range(len(arguments)), [False, True]):
        alone = [each.detach().requires_grad_(i == position) for i, each in enumerate(arguments)]
        torch.manual_seed(SEED)
        outputs = row.ours(form, (2,), *alone)
        (found,) = gradients(outputs, upstream, [alone[position]], create_graph=create_graph)
        torch.testing.assert_close(found, together[position], rtol=1e-12, atol=1e-12)


@pytest.mark.parametrize("row", [row for row in ROWS if not row.detaches], ids=lambda row: row.name)
@every_form
def test_gradcheck_and_gradgradcheck(backend, row, form):
    arguments = make_arguments(row, form, [(2, 3), (3,), (2, 1)], torch.float64)
    arguments = [each.requires_grad_() for each in arguments]

    def seeded(*arguments):
        torch.manual_seed(SEED)
        return tuple(row.ours(form, (2,), *arguments))

    assert torch.autograd.gradcheck(
        seeded, arguments, check_forward_ad=True, check_batched_grad=True
    )
    assert torch.autograd.gradgradcheck(seeded, arguments, check_batched_grad=True)


@every_row
@every_form
def test_three_orders_of_derivative_where_arguments_depend_on_each_other(backend, row, form):
    root = torch.rand(3, dtype=torch.float64).add(0.5).requires_grad_()

    bases = make_arguments(row, form, [(3,)], torch.float64)

    def chain():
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

    noise = noise_of(row, (2,), chain())
    torch.manual_seed(SEED)
    ours = derivatives(row.ours(form, (2,), *chain()))
    exact = derivatives(reference(row, form, noise, chain()))
    torch.testing.assert_close(ours, exact, rtol=1e-9, atol=1e-9)


@every_row
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)
@pytest.mark.cpu_only
def test_bits_do_not_depend_on_the_thread_count(native, row, dtype):
    for shapes in [[(300, 1001)], [(300, 1), (1001,), (300, 1001)], [(300_007,), ()]]:
        arguments = make_arguments(row, "scale", shapes, dtype)
        results = []
        for threads in (1, 2, 7):
            torch.set_num_threads(threads)
            outputs, _, found = run(row, "scale", (), arguments)
            results.append([*outputs, *found])
        assert all(all(map(torch.equal, results[0], other)) for other in results[1:])


@every_row
def test_results_can_be_edited_in_place(backend, row):
    arguments = make_arguments(row, "scale", [(4, 9), (9,)], torch.float64)
    _, upstream, unedited = run(row, "scale", (), arguments)
    arguments = [each.requires_grad_() for each in arguments]
    torch.manual_seed(SEED)
    outputs = [each.mul_(2) for each in row.ours("scale", (), *arguments)]
    found = gradients(outputs, upstream, arguments)
    torch.testing.assert_close(found, [2 * each for each in unedited])


@every_row
def test_the_native_back_end_runs_the_kernel(native, row):
    arguments = make_arguments(row, "scale", [(4, 9)], torch.float32)
    assert "torchreparam" in run(row, "scale", (), arguments)[0][-1].grad_fn.name()
