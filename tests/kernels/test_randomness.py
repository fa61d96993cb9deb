"""Normal draws pass each statistical check, and each check catches a sampler that is broken."""

import math

import noise_checks as checks
import pytest
import torch

import torchreparam as tr

# The tests are seeded. This is the chance that one fails after a harmless change of the stream.
FALSE_ALARM = 1e-6


def mixed(x, other, correlation):
    """Still a standard Normal, but correlated with `other`."""
    return math.sqrt(1 - correlation**2) * x + correlation * other


def shifted(count):
    return torch.randn(count) + 0.02


def too_wide(count):
    return torch.randn(count) * 1.01


def skewed(count):
    x = torch.randn(count)
    return x + 0.005 * (x * x - 1)


def sum_of_twelve_uniforms(count):
    return sum(torch.rand(count) for _ in range(12)) - 6


def on_a_coarse_grid(count):
    return torch.round(torch.randn(count) * 512) / 512


def clamped_short_of_five_sigma(count):
    return torch.randn(count).clamp_(-4.99, 4.99)


def short_left_tail(count):
    return torch.randn(count).clamp_(min=-3.99)


def rare_outliers(count):
    x = torch.randn(count)
    x[:: 2**19] = 6.0
    return x


def correlated_at_lag(lag):
    def draw(count):
        x = torch.randn(count + lag)
        return mixed(x[lag:], x[:-lag], 0.03)

    return draw


def repeats_after(period):
    return lambda count: torch.randn(period).repeat(count // period)


def partners_share_a_magnitude(count):
    """The values are uncorrelated, so only their squares show it."""
    x = torch.randn(count).view(-1, 2, 16)
    x[:, 1] = x[:, 0].copysign(x[:, 1])
    return x.flatten()


def partners_share_only_an_angle(count):
    """Box-Muller with a fresh radius for the sine: every element alone is still Normal."""
    radius = (-2 * torch.log1p(-torch.rand(count // 32, 2, 16))).sqrt()
    angle = 2 * math.pi * torch.rand(count // 32, 16)
    return (radius * torch.stack([angle.cos(), angle.sin()], dim=1)).flatten()


def two_lanes_correlated(count):
    x = torch.randn(count).view(-1, checks.BLOCK)
    x[:, 21] = mixed(x[:, 21], x[:, 5], 0.1)
    return x.flatten()


def two_lanes_share_a_magnitude(count):
    x = torch.randn(count).view(-1, checks.BLOCK)
    x[:, 21] = x[:, 5].copysign(x[:, 21])
    return x.flatten()


def fixed_stream(count):
    return torch.randn(count, generator=torch.Generator().manual_seed(1))


def key_is_a_small_offset(count):
    """Every call reads the same stream, from a place of its own."""
    offset = int(torch.randint(1024, ()))
    return fixed_stream(count + 1024)[offset : offset + count]


def only_the_signs_are_fresh(count):
    return fixed_stream(count).copysign(torch.randn(count))


class RemembersItsLastCall:
    def __init__(self):
        self.last = torch.zeros(())

    def __call__(self, count):
        previous, self.last = self.last, torch.randn(count)
        return mixed(self.last, previous, 0.2)


def remainder_is_uniform(count):
    remainder = count % 8
    uniform = math.sqrt(3) * (2 * torch.rand(remainder) - 1)
    return torch.cat([torch.randn(count - remainder), uniform])


def ignores_the_seeds_last_bit(count):
    return torch.randn(count, generator=torch.Generator().manual_seed(torch.initial_seed() // 2))


def seed_is_added_to_the_counter(count):
    seed = torch.initial_seed()
    return fixed_stream(count + 1024)[seed : seed + count]


BROKEN_SAMPLERS = {
    checks.kolmogorov_smirnov: {"shifted": shifted},
    checks.chi_square: {"coarse grid": on_a_coarse_grid},
    checks.moments: {
        "mean": shifted,
        "variance": too_wide,
        "skewness": skewed,
        "kurtosis": sum_of_twelve_uniforms,
    },
    checks.tails: {
        "clamped": clamped_short_of_five_sigma,
        "one side": short_left_tail,
        "outliers": rare_outliers,
    },
    checks.correlation_within_a_call: {
        **{f"lag {lag}": correlated_at_lag(lag) for lag in (1, 16, 64, 301, 2**16)},
        "counter wraps": repeats_after(2**19),
        "shared magnitude": partners_share_a_magnitude,
        "shared angle": partners_share_only_an_angle,
    },
    checks.correlation_within_a_block: {
        "values": two_lanes_correlated,
        "squares": two_lanes_share_a_magnitude,
    },
    checks.correlation_between_large_calls: {
        "overlap": key_is_a_small_offset,
        "squares": only_the_signs_are_fresh,
    },
    checks.correlation_between_tiny_calls: {
        "values": RemembersItsLastCall(),
        "squares": only_the_signs_are_fresh,
    },
    checks.distribution_of_tiny_calls: {"uniform remainder": remainder_is_uniform},
    checks.correlation_between_neighbouring_seeds: {
        "lost bit": ignores_the_seeds_last_bit,
        "overlap": seed_is_added_to_the_counter,
    },
}


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.mark.parametrize("check", BROKEN_SAMPLERS)
@pytest.mark.parametrize("method", ["sample", "rsample"])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)
@pytest.mark.parametrize("mode", ["native", "torch"])
def test_draws_pass(mode, dtype, method, check):
    with tr.use_backend(mode):
        normal = tr.Normal(torch.zeros((), dtype=dtype), torch.ones((), dtype=dtype))
        assert check(lambda count: getattr(normal, method)((count,))) > FALSE_ALARM


@pytest.mark.parametrize("argument", ["scale", "log_scale"])
@pytest.mark.parametrize("method", ["sample", "rsample"])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)
@pytest.mark.parametrize("mode", ["native", "torch"])
def test_draws_have_their_own_loc_and_scale(mode, dtype, method, argument):
    loc, log_scale = torch.randn(2, 32, dtype=dtype)
    scale = log_scale.exp()

    def standardised(count):
        normal = tr.Normal(loc, **{argument: scale if argument == "scale" else log_scale})
        return ((getattr(normal, method)((count // 32,)) - loc) / scale).flatten()

    with tr.use_backend(mode):
        assert checks.kolmogorov_smirnov(standardised) > FALSE_ALARM


@pytest.mark.parametrize(
    ("check", "draw"),
    [
        pytest.param(check, draw, id=f"{check.__name__}-{fault}")
        for check, samplers in BROKEN_SAMPLERS.items()
        for fault, draw in samplers.items()
    ],
)
def test_a_broken_sampler_is_caught(check, draw):
    assert check(draw) < FALSE_ALARM
