"""The matrix kernel: each way to read an operand or to sum one, and which maps it takes."""

import itertools

import emulator
import pytest
import torch
from form_table import make_argument
from test_map_edges import BY_NAME
from test_ops import DTYPES, LAYOUTS, check, run

pytestmark = pytest.mark.usefixtures("native")

SINGLE = [dtype for dtype in DTYPES if dtype != torch.float64]
# A thread takes 8 elements of 16 bits in the first, and 4 in the second.
LIGHT, HEAVY = (
    BY_NAME[f"summed_{each}_rsample_and_log_prob"] for each in ("normal", "tanh_normal")
)


@pytest.mark.parametrize(
    ("row", "dtype"),
    [
        (LIGHT, torch.float32),
        (LIGHT, torch.bfloat16),
        (HEAVY, torch.float16),
        # In the others, the barriers around the noise would make up for one that the sums lacked.
        (BY_NAME["summed_normal_log_prob"], torch.float32),
    ],
    ids=["float32", "bfloat16", "heavy float16", "no noise"],
)
@pytest.mark.parametrize(
    "shape",
    # Packs that straddle rows, with many steps; whole packs; one row a tile; rows in pieces.
    [(2008, 17), (8, 3), (1000, 40), (19, 1024), (17, 1032), (17, 2048 + 2056)],
    ids=str,
)
def test_matrices(row, dtype, shape):
    for form, other in ("scale", shape[1:]), ("softplus", (shape[0], 1)), ("log_scale", ()):
        check(row, form, (), row.arguments(form, [shape, other], dtype))
    halves = map(LAYOUTS["half of a chunk"], row.arguments("scale", [shape], dtype))
    check(row, "scale", (), list(halves))


@pytest.mark.parametrize("dtypes", [*itertools.permutations(SINGLE, 2)], ids=str)
def test_operands_of_two_dtypes(dtypes):
    for row, shape in itertools.product([LIGHT, BY_NAME["normal_log_prob"]], [(130, 24), (136, 9)]):
        described = zip(row.kinds, itertools.cycle(dtypes))
        check(
            row,
            "scale",
            (),
            [make_argument(kind, "scale", shape, each) for kind, each in described],
        )


@pytest.mark.parametrize("dtype", SINGLE, ids=str)
def test_the_two_kernels_give_the_same_bits(dtype):
    arguments = LIGHT.arguments("scale", [(6, 16, 40)], dtype)
    # With gaps in two dimensions, these are for the tiled kernel.
    spread = [torch.nn.functional.pad(each, (0, 1, 0, 1))[:, :-1, :-1] for each in arguments]
    (outputs, upstream, found) = run(LIGHT, "scale", (), arguments)
    (tiled_outputs, _, tiled) = run(LIGHT, "scale", (), spread, upstream)
    assert all(map(torch.equal, [*outputs, *found], [*tiled_outputs, *tiled]))


@pytest.mark.parametrize("dtype", SINGLE, ids=str)
def test_the_layouts_of_real_models_get_this_kernel(device, dtype):
    if device != emulator.DEVICE:
        pytest.skip("only the emulator lists its kernels")
    emulator.take_idle_kernels()
    every_kernel = set(emulator.take_idle_kernels())
    for row, columns in itertools.product([LIGHT, HEAVY], [6, 64]):
        arguments = row.arguments("log_scale", [(32, columns)], dtype)
        run(row, "log_scale", (), arguments)
        run(row, "log_scale", (), list(map(LAYOUTS["half of a chunk"], arguments)))
        run(row, "log_scale", (32,), [each[0] for each in arguments])
    launched = [each for each in every_kernel - {*emulator.take_idle_kernels()} if "Pass<" in each]
    assert launched and all("MatrixMap" in each for each in launched)
