"""`make accuracy`: every float32, and 2^24 random float64s, through each elementary function."""

import numpy as np
import pytest
from lane_types import LANE_TYPES
from test_math import FUNCTIONS, every_function, sweep


@every_function
@pytest.mark.parametrize(("dtype", "count"), [(np.float64, 2**24), (np.float32, 2**32)])
@pytest.mark.parametrize("lanes", ["own", "generic"])
def test_the_worst_error_is_within_the_bound(lanes, dtype, count, name):
    worst, argument, tried = sweep(LANE_TYPES[lanes], name, dtype, count)
    print(f"\n{lanes} {dtype.__name__} {name}: {worst:.3f} ulp at {argument!r}, of {tried:,.0f}")
    assert worst <= FUNCTIONS[name][2]
