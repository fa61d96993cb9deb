"""Statistical checks that a sampler's draws are independent standard Normals.

A sampler is a function from a count to a vector of that many draws, seeded by torch's default
generator. A check takes a sampler and returns a p-value, corrected for the number of statistics
that it looks at.
"""

import math

import numpy as np
import torch
from scipy import fft, special, stats

BLOCK = 64  # the kernel makes this many elements from 16 Philox counters


def kolmogorov_smirnov(draw):
    return _kolmogorov_smirnov(_float64(draw(2**19)))


def chi_square(draw):
    """Over 1,024 bins of equal probability, so it sees finer faults than the CDF shows."""
    bins = 1024
    quantiles = special.ndtr(_float64(draw(2**19)))
    return stats.chisquare(np.bincount((quantiles * bins).astype(int), minlength=bins)).pvalue


def moments(draw):
    """The first four, as Hermite polynomials: the one of degree k has mean 0 and variance k!."""
    x = _float64(draw(2**20))
    square = x * x
    polynomials = {1: x, 2: square - 1, 3: x * (square - 3), 4: square * (square - 6) + 3}
    return _largest_z(
        [h.sum() / math.sqrt(x.size * math.factorial(k)) for k, h in polynomials.items()]
    )


def tails(draw):
    """Counts beyond 3, 4 and 5 sigma: on the left, on the right and in all."""
    calls, size = 32, 2**20  # 19 draws are expected beyond 5 sigma, and none has odds of 4e-9
    chunks = (draw(size).numpy() for _ in range(calls))
    far = np.concatenate([x[np.abs(x) > 3] for x in chunks])
    p_values = []
    for sigma in (3, 4, 5):
        left, right = (far < -sigma).sum(), (far > sigma).sum()
        for count, sides in (left, 1), (right, 1), (left + right, 2):
            counts = stats.binom(calls * size, sides * special.ndtr(-sigma))
            p_values.append(2 * min(counts.cdf(count), counts.sf(count - 1)))
    return _bonferroni(p_values)


def correlation_within_a_call(draw):
    """At every lag up to 2**19."""
    return _serial_correlation(_float64(draw(2**20)))


def correlation_within_a_block(draw):
    """Between each two positions, as a fault in a few lanes is diluted in a lag's average."""
    blocks = 2**14
    pairs = np.triu_indices(BLOCK, k=1)
    scores = _scores(_float64(draw(blocks * BLOCK)).reshape(blocks, BLOCK))
    return _largest_z([(score.T @ score)[pairs] / math.sqrt(blocks) for score in scores])


def correlation_between_large_calls(draw):
    """At every offset, so it also sees calls whose streams overlap."""
    return _serial_correlation(_float64(torch.cat([draw(2**17) for _ in range(4)])))


def correlation_between_tiny_calls(draw):
    return _serial_correlation(_float64(torch.cat([draw(3) for _ in range(2**11)])))


def distribution_of_tiny_calls(draw):
    """A call of less than a vector takes the kernel's path for remainders."""
    return _kolmogorov_smirnov(_float64(torch.cat([draw(7) for _ in range(2**10)])))


def correlation_between_neighbouring_seeds(draw):
    calls = []
    for seed in range(2**8):
        torch.default_generator.manual_seed(seed)
        calls.append(draw(4 * BLOCK))
    return _serial_correlation(_float64(torch.cat(calls)))


def _float64(draws):
    assert draws.isfinite().all()
    return draws.double().numpy()


def _kolmogorov_smirnov(x):
    return stats.ks_1samp(x, special.ndtr, method="asymp").pvalue


def _scores(x):
    """The quantiles of the values and of their squares, with mean 0 and variance 1.

    Quantiles are bounded and symmetric, so sums of their products are Normal far into the tail.
    Those of raw squares are not, and would raise false alarms among a million lags.
    """
    centred = 2 * special.ndtr(x) - 1
    return math.sqrt(3) * centred, math.sqrt(3) * (2 * np.abs(centred) - 1)


def _serial_correlation(x):
    """Of values and of squares, at every lag around the circle."""
    half = x.size // 2
    z = []
    for score in _scores(x):
        products = fft.irfft(np.abs(fft.rfft(score)) ** 2)[1 : half + 1]
        products[-1] /= math.sqrt(2)  # at half the length, each pair is counted twice
        z.append(products / math.sqrt(x.size))
    return _largest_z(z)


def _largest_z(z):
    return np.size(z) * 2 * special.ndtr(-np.abs(z).max())


def _bonferroni(p_values):
    return len(p_values) * min(p_values)
