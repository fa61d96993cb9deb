"""Every op that draws follows its family's law, by SciPy's CDF. Broken samplers don't."""

import math

import numpy as np
import pytest
import torch
from family_table import families
from form_table import FORMS
from op_table import ROWS
from scipy import special, stats

from torchreparam._ops.engine.noise import SIGNED_UNIFORM, drawn_noise

pytestmark = pytest.mark.not_emulated
FALSE_ALARM = 1e-6
DRAWS, COLUMNS = 2**15, 5
# That of its own draw is left out, for it draws nothing new.
DRAWING = [
    row
    for row in ROWS
    if row.draws and not row.sums and row.op != "own_log_prob" and not row.family.discrete_ops
]

every_dtype = pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)


def p_value(quantiles):
    """That they are uniform, corrected for the number of statistics."""
    quantiles = quantiles.flatten()
    z, count = special.ndtri(quantiles), quantiles.size
    assert not np.isnan(z).any()
    square = z * z
    # The Hermite polynomial of degree k has mean 0 and variance k!.
    hermite = {1: z, 2: square - 1, 3: z * (square - 3), 4: square * (square - 6) + 3}
    found = [
        2 * special.ndtr(-abs(h.sum()) / math.sqrt(count * math.factorial(k)))
        for k, h in hermite.items()
    ]
    for mass in 1e-2, 2e-4:
        law = stats.binom(count, mass)
        counts = np.array([(quantiles < mass).sum(), (quantiles > 1 - mass).sum()])
        found += [*2 * np.minimum(law.cdf(counts), law.sf(counts - 1))]
    found.append(stats.ks_1samp(quantiles, lambda x: x, method="asymp").pvalue)
    return len(found) * np.min(found)


def fit(family, draws, parameters):
    value, *parameters = (each.detach().double().cpu().numpy() for each in (draws, *parameters))
    return p_value(family.scipy(*parameters).cdf(value))


@pytest.mark.parametrize("row", DRAWING, ids=lambda row: row.name)
@every_dtype
def test_draws_follow_the_law(backend, row, dtype):
    seed = DRAWING.index(row) + dtype.itemsize // 8
    torch.manual_seed(seed)
    form = FORMS[seed % len(FORMS)]
    arguments = row.arguments(form, [(COLUMNS,)], dtype)
    draws = row.ours(form, (DRAWS,), *arguments)[0]
    draws = draws.exp() if row.op == "log_rsample" else draws
    assert fit(row.family, draws, row.by_hand(form, arguments)) > FALSE_ALARM


def clipped(draw):
    draws = draw()
    ends = (draws.kthvalue(rank, 0).values for rank in (DRAWS // 2000, DRAWS - DRAWS // 2000))
    return draws.clamp(*ends)


def mixture_of_scales(draw):
    """Its mean squared scale is right."""
    return torch.where(torch.rand(DRAWS, COLUMNS) < 0.5, draw(0.7**0.5), draw(1.3**0.5))


# Each takes a sampler, which takes a factor for the scale and a shift for the loc, in scales.
BROKEN = {
    "a scale 3% too large": lambda draw: draw(1.03),
    "a scale 3% too small": lambda draw: draw(0.97),
    "a loc off by 3% of the scale": lambda draw: draw(shift=0.03),
    "tails clipped at 1 in 2000": clipped,
    "another law": mixture_of_scales,
}


@families(lambda family: family.noise is not None)
@pytest.mark.parametrize("fault", BROKEN)
def test_a_broken_sampler_does_not(native, family, fault):
    (row,) = (row for row in DRAWING if row.family is family and row.op == "rsample")
    loc, scale, *others = parameters = row.arguments("scale", [(COLUMNS,)], torch.float32)

    def draw(factor=1.0, shift=0.0):
        return row.ours("scale", (DRAWS,), loc + shift * scale, scale * factor, *others)[0]

    assert fit(family, BROKEN[fault](draw), parameters) < FALSE_ALARM


@every_dtype
def test_signed_uniform_noise_is_uniform(backend, dtype):
    like = torch.zeros((), dtype=dtype)
    (noise,) = drawn_noise([(DRAWS, COLUMNS)], dtype, [like], None, SIGNED_UNIFORM)
    noise = noise.double().cpu().numpy()
    assert p_value(stats.uniform(-1, 2).cdf(noise).clip(1e-9, 1 - 1e-9)) > FALSE_ALARM
    # Its smallest sizes make a family's tails.
    assert p_value(np.abs(noise).clip(max=1 - 1e-9)) > FALSE_ALARM
