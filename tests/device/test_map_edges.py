"""The op harness at sizes on each side of a pack, a warp, a block of noise, a tile and a split."""

import pytest
import torch
from op_table import ROWS
from test_ops import DTYPES, LAYOUTS, check, every_row

import torchreparam as tr

BY_NAME = {row.name: row for row in ROWS}
SIZES = [1, 3, 4, 5, 8, 9, 63, 64, 65, 127, 128, 132, 511, 512, 513, 1023, 1024, 1025, 1028, 2048]
SIZES += [2056, 3 * 1024 + 4, 3 * 2048 + 8]  # past a grid of three blocks

every_dtype = pytest.mark.parametrize("dtype", DTYPES, ids=str)
# The loops are the same for every pass, so these two stand for the rest: one draws, and both sum.
two_rows = pytest.mark.parametrize(
    "row",
    [BY_NAME["summed_normal_rsample_and_log_prob"], BY_NAME["normal_log_prob"]],
    ids=lambda row: row.name,
)


@every_row
@every_dtype
def test_every_kernel_of_every_op(native, row, dtype):
    for form, shapes in [
        ("scale", [(2056,)]),
        ("log_scale", [(2056,)]),
        ("log_scale", [(70, 17), (17,)]),
    ]:
        check(row, form, (), row.arguments(form, shapes, dtype))


@pytest.mark.parametrize(
    "name", ["normal_rsample_and_log_prob", "summed_normal_rsample_and_log_prob"]
)
@every_dtype
def test_flat_sizes(native, name, dtype):
    row = BY_NAME[name]
    for size in SIZES:
        check(row, "scale", (), row.arguments("scale", [(size,)], dtype))


@pytest.mark.parametrize("skipped", [1, 2, 4])
@every_dtype
def test_each_argument_off_its_alignment(native, dtype, skipped):
    row = BY_NAME["normal_log_prob"]
    for position in range(3):
        arguments = row.arguments("scale", [(1032,)], dtype)
        padded = torch.cat([arguments[position].new_zeros(skipped), arguments[position]])
        arguments[position] = padded[skipped:]
        check(row, "scale", (), arguments)


@two_rows
@pytest.mark.parametrize("dtype", DTYPES[:3], ids=str)
@pytest.mark.parametrize(
    "shape",
    [(700, 2), (500, 3), (130, 32), (9, 255), (5, 513), (4, 1024), (3, 1027), (2, 4100)],
    ids=str,
)
def test_rows_of_any_length(native, row, dtype, shape):
    for other in [shape[1:], (shape[0], 1), ()]:
        check(row, "log_scale", (), row.arguments("log_scale", [shape, other], dtype))
    halves = map(LAYOUTS["half of a chunk"], row.arguments("scale", [shape], dtype))
    check(row, "scale", (), list(halves))


@two_rows
@pytest.mark.parametrize(
    "shapes",
    [
        [(15 * 1024 + 1,), ()],
        [(140_000,), ()],  # a sum of splits that is split again
        [(130, 1000), (1000,)],
        [(2, 17_000), (2, 1)],
        [(17, 3, 1030), (3, 1), (17, 1, 1030)],
        [(600, 2, 3, 5), (2, 1, 5), (600, 1, 3, 1)],
        [(2,) * 12, (1, 2) * 6, (2, 1) * 6],
    ],
    ids=str,
)
def test_sums_that_are_split_or_interleaved(native, row, shapes):
    check(row, "scale", (), row.arguments("scale", shapes, torch.float32))


def test_members_that_need_several_launches(native):
    shapes = [(1 + index * 7 % 60,) for index in range(33)] + [(3, 700), (), (0,), (2, 3, 4)]
    members = [tr.nn.Normal(torch.randn(shape), torch.rand(shape) + 0.5) for shape in shapes]
    joint, parameters = tr.nn.Joint(members), [p for each in members for p in each.parameters()]
    values, log_prob = joint.sample_and_log_prob((5,))
    theirs = sum(
        torch.distributions.Normal(each.loc.double(), each.scale.double())
        .log_prob(value.double())
        .reshape(5, value[0].numel())
        .sum(-1)
        for each, value in zip(members, values, strict=True)
    )
    upstream = torch.randn(5)
    expected = torch.autograd.grad(theirs, parameters, upstream.double())
    for ours in log_prob, joint.log_prob(values):
        torch.testing.assert_close(ours, theirs.float())
        found = torch.autograd.grad(ours, parameters, upstream)
        torch.testing.assert_close(found, expected, rtol=1e-4, atol=1e-4)
