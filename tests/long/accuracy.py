"""`make accuracy`: every float32, and 2^24 random float64s, through each elementary function.

The generic lane type, which rounds differently, gets a sixteenth of the float32s.
"""

import numpy as np
import pytest
from lane_types import LANE_TYPES
from test_math import FUNCTIONS, every_function, sweep


@every_function
@pytest.mark.parametrize(
    ("lanes", "dtype", "count"),
    [
        ("own", np.float64, 2**24),
        ("own", np.float32, 2**32),
        ("generic", np.float64, 2**24),
        ("generic", np.float32, 2**28),
    ],
)
def test_the_worst_error_is_within_the_bound(lanes, dtype, count, name):
    worst, argument, tried = sweep(LANE_TYPES[lanes], name, dtype, count)
    print(f"\n{lanes} {dtype.__name__} {name}: {worst:.3f} ulp at {argument!r}, of {tried:,.0f}")
    assert worst <= FUNCTIONS[name][2]
