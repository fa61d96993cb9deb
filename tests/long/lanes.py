"""`make lanes`: the torch-free kernels on other instruction sets and compilers.

Each must pass the tests of test_math.py, and every loop of csrc/cpu/ must give there what it gives
on this machine's own lane type, which the other tests hold to torch.
"""

import functools
import io

import pytest
import test_math
import torch
from lane_types import LANE_TYPES, OWN

DTYPES = [torch.float16, torch.bfloat16, torch.float32, torch.float64]


def each_of(names):
    return pytest.mark.parametrize("lanes", [LANE_TYPES[name] for name in names], ids=names)


# No loop has one lane, and the sanitized build stands for the generic 16.
each_other = each_of([name for name in LANE_TYPES if name not in ("own", "scalar", "generic-16")])


@each_of([name for name in LANE_TYPES if name not in test_math.USUAL])
class TestOtherLaneTypes(test_math.OnEachLaneType):
    pass


@functools.cache
def results_of(lanes):
    """The kind, name and values of each result of tests/native/loops_probe.cpp."""
    output, results = io.BytesIO(lanes.run("loops_probe")), []
    while line := output.readline().decode():
        kind, dtype, length, name = line.strip().split(maxsplit=3)
        values = torch.frombuffer(bytearray(output.read(int(length))), dtype=DTYPES[int(dtype)])
        results.append((kind, f"{name} in {values.dtype}", values))
    return results


def pairs_of(lanes, wanted):
    """The name of each result of this kind, with its values on `lanes` and on our own."""
    both = zip(results_of(lanes), results_of(OWN), strict=True)
    pairs = [(name, found, own) for (kind, name, found), (_, _, own) in both if kind == wanted]
    assert len(pairs) > 100
    return pairs


def assert_agree(pairs, epsilons):
    """To so many epsilons of the working dtype, and one rounding to half precision."""
    for name, found, own in pairs:
        allowed = epsilons * torch.finfo(torch.promote_types(own.dtype, torch.float32)).eps
        allowed += torch.finfo(own.dtype).eps if epsilons and own.itemsize == 2 else 0
        torch.testing.assert_close(
            found, own, rtol=allowed, atol=allowed, equal_nan=True, msg=f"{name}: {{}}".format
        )


@each_other
def test_random_words_classes_and_counts_are_the_same(lanes):
    assert_agree(pairs_of(lanes, "draw"), 0)


@each_other
def test_elementwise_results_have_the_same_bits_and_sums_agree(lanes):
    each, sums = pairs_of(lanes, "each"), pairs_of(lanes, "sum")
    if lanes.fused and OWN.fused:
        assert_agree(each, 0)
        assert_agree(sums, 64)
    else:
        # A product that is rounded before its sum can overflow where the fused one does not.
        assert_agree([pair for pair in each + sums if "special" not in pair[0]], 1024)
