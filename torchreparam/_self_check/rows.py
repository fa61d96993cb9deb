"""The self-check of the ops on rows of classes."""

import itertools
import math
from collections.abc import Sequence

import torch
from torch import Tensor

from torchreparam._ops.engine.fallback import FORMULAS
from torchreparam._ops.engine.noise import SIGNED_UNIFORM
from torchreparam._ops.rows import categorical as ops
from torchreparam._ops.rows import kept, softmax, words
from torchreparam._ops.rows.categorical_kl import categorical_kl
from torchreparam._ops.rows.counts import counts_log_prob
from torchreparam._ops.rows.row import Rows
from torchreparam._self_check import stream
from torchreparam._self_check.compare import Bench, require

# For a thread or part of a warp, for a few warps, and for several parts that are not aligned.
_SHAPES = [(270, 18), (3, 600), (2, 4501)]


def check(bench: Bench) -> None:
    dtypes = torch.float32, torch.float64, torch.bfloat16
    for dtype, shape, is_logits in itertools.product(dtypes, _SHAPES, (True, False)):
        rows = _make(bench, shape, is_logits, dtype)
        name = f"of {rows.name} {shape} in {dtype}"
        _check_validation(bench, name, rows)
        for draws in 2, 40:
            _check_draws(bench, name, rows, draws)
            _check_distinct(bench, name, rows, min(draws, shape[1]))
        _check_counts(bench, name, rows)
        if is_logits:
            _check_options(bench, name, rows)
            _check_softmax(bench, name, rows)
            if dtype == rows.working and shape[1] <= bench.kernels.most_components:
                _check_mixture(bench, name, rows)
        for other in True, False:
            _check_kl(bench, name, rows, _make(bench, shape[1:], other, dtype))
    for is_logits in True, False:
        # Only very short and long rows have kernels for each dtype, and only if they are dense.
        for shape in _SHAPES[0], _SHAPES[-1]:
            rows = _make(bench, shape, is_logits, torch.float16)
            if not is_logits:  # The draws must stay clear of the floor under float16's log-probs.
                rows.tensor[:, 9:-9] /= 2**18
            _check_draws(bench, f"of {rows.name} {shape} in torch.float16", rows, 2)
        columns = _make(bench, _SHAPES[-1][::-1], is_logits, torch.float32)
        _check_draws(bench, f"of transposed {columns.name}", Rows(columns.tensor.T, is_logits), 2)


def _make(bench: Bench, shape: Sequence[int], is_logits: bool, dtype: torch.dtype) -> Rows:
    return Rows(bench.uniform(shape, -2 if is_logits else 0.1, 2, dtype), is_logits)


def _check_validation(bench: Bench, name: str, rows: Rows) -> None:
    spoiled = rows.tensor.clone()
    spoiled[-1, -1] = math.nan
    found = [
        bench.kernels.rows_are_valid(each.to(bench.device), rows.is_logits)
        for each in (rows.tensor, spoiled)
    ]
    last = rows.tensor.shape[-1] - 1
    index = torch.arange(last + 1).to(bench.device)
    found += [bench.kernels.classes_are_valid(index, classes) for classes in (last + 1, last)]
    require(f"validation {name}", torch.tensor(found == [True, False] * 2))


def _check_draws(bench: Bench, name: str, rows: Rows, draws: int) -> None:
    form = ops.LOGITS if rows.is_logits else 0
    key, shape = bench.integers((4,), 2**32), (draws, len(rows.tensor))
    given = key.to(bench.device), rows.tensor.to(bench.device)
    index = bench.kernels.classes_of_key(*given, form, shape, None).cpu()
    # A uniform within rounding of a step of the running sum may go either way.
    uniforms = stream.uniforms(key, index.numel()).view(shape)
    wide = Rows(rows.tensor.double(), rows.is_logits)
    low, high = (ops.classes_at(wide, form, uniforms + slack) for slack in (-1e-6, 1e-6))
    require(f"a draw {name}", (low <= index) & (index <= high))

    request = form | ops.LOG_PROB | ops.ENTROPY
    bench.compare(
        f"the log-prob or entropy {name}",
        lambda x: bench.kernels.score_classes(x, request, index.to(bench.device), None),
        lambda x: ops.categorical(request, index, x),
        rows.tensor,
    )


def _check_options(bench: Bench, name: str, rows: Rows) -> None:
    kernels, (count, classes) = bench.kernels, rows.tensor.shape
    mask = bench.integers((count, classes), 8) > 0
    among = bench.integers((count, 2 * classes), classes + 1) - 1
    scale = bench.uniform((count, 1), 0.5, 2, torch.float64)
    allowed = mask & kept.mask_of(among, classes)
    limits = classes * 2 // 3, 0.9, 0.01
    right = kept.by_sorting(Rows(rows.tensor, True, scale, allowed), kept.Limits(*limits))

    logits, mask, among, own_scale = (x.to(bench.device) for x in (rows.tensor, mask, among, scale))
    packed = kernels.pack_mask(mask) & kernels.pack_classes(among, classes)
    packed = kernels.filter_classes(logits, (own_scale, packed), *map(float, limits))
    require(f"the filters {name}", words.as_bools(packed.cpu(), classes) == right)

    key, request = bench.integers((4,), 2**32), ops.LOGITS | ops.LOG_PROB | ops.ENTROPY
    options = own_scale, packed
    index = kernels.classes_of_key(key.to(bench.device), logits, ops.LOGITS, (count,), options)
    require(f"a filtered draw {name}", right.gather(-1, index.cpu()[:, None]))
    bench.compare(
        f"the filtered log-prob or entropy {name}",
        lambda x: kernels.score_classes(x, request, index, options),
        lambda x: FORMULAS["categorical"](request, index.cpu(), (scale, right), x),
        rows.tensor,
    )


def _check_softmax(bench: Bench, name: str, rows: Rows) -> None:
    """The results are in the working dtype, since backward has no more digits than they have."""
    key, shape, dtype = bench.integers((4,), 2**32), rows.tensor.shape, rows.working
    noise = stream.KINDS[SIGNED_UNIFORM](key, shape.numel(), dtype == torch.float64).view(shape)
    scale, key = bench.uniform((shape[0], 1), 0.5, 1, dtype), key.to(bench.device)

    for kind, unimix in (
        (softmax.SOFT, 0.0),
        (softmax.HARD, 0.0),
        (softmax.LOG, 0.0),
        (softmax.SOFT, 0.25),
    ):
        own_key, own_noise = (None, None) if unimix else (key, noise)
        bench.compare(
            f"the softmax {name}",
            lambda x, s, given=(own_key, kind, unimix): [
                bench.kernels.softmax(x, s.double(), *given, dtype)
            ],
            lambda x, s, given=(own_noise, kind, unimix): [
                softmax.by_formula(Rows(x, True, s), *given)
            ],
            rows.tensor,
            scale,
        )


def _check_mixture(bench: Bench, name: str, rows: Rows) -> None:
    bench.compare(
        f"a mixture's log-prob {name}",
        lambda *given: [bench.kernels.mixture_log_prob(*given)],
        lambda log_probs, x: [(log_probs + x.log_softmax(-1)).logsumexp(-1)],
        bench.uniform(rows.tensor.shape, -9, 1, rows.working),
        rows.tensor,
    )


def _check_distinct(bench: Bench, name: str, rows: Rows, draws: int) -> None:
    request = (ops.LOGITS if rows.is_logits else 0) | ops.LOG_PROB | ops.DRAWS_LAST | ops.DISTINCT
    key = bench.seeded_key()
    wide = rows.tensor.double()
    gumbel = -(-stream.uniforms(key, wide.numel()).log()).log().view(wide.shape)
    index = ((wide if rows.is_logits else wide.log()) + gumbel).topk(draws).indices

    def ours(x: Tensor) -> Sequence[Tensor]:
        drawn, log_prob = bench.kernels.draw_classes(x, request, index.shape, bench.seeded(), None)
        require(f"a draw without replacement {name}", drawn.cpu() == index)
        return [log_prob]

    bench.compare(
        f"the conditional log-prob {name}",
        ours,
        lambda x: ops.categorical(request, index, x),
        rows.tensor,
    )


def _check_counts(bench: Bench, name: str, rows: Rows) -> None:
    """Of 10^12 trials, each class has to get its share to within a few parts in 10^4."""
    key = bench.integers((4,), 2**32).to(bench.device)
    totals = torch.tensor([[30], [10**12]]).expand(2, len(rows.tensor))
    given = rows.tensor.to(bench.device), rows.is_logits, totals.to(bench.device)
    counts = bench.kernels.counts_of_key(key, *given).cpu()
    wide = rows.tensor.double()
    expected = totals[..., None] * (wide if rows.is_logits else wide.log()).softmax(-1)
    is_near = (counts - expected).abs() <= 7 * (expected.sqrt() + 1)
    is_whole = (counts >= 0) & (counts == counts.round()) & (counts.sum(-1) == totals)[..., None]
    require(f"a draw of counts {name}", is_near & is_whole)

    value = bench.integers((2, *rows.tensor.shape), 3).double()
    bench.compare(
        f"the log-prob of counts {name}",
        lambda x: [bench.kernels.counts_log_prob(x, rows.is_logits, value.to(bench.device))],
        lambda x: counts_log_prob(rows.is_logits, value, x),
        rows.tensor,
    )


def _check_kl(bench: Bench, name: str, p: Rows, q: Rows) -> None:
    bench.compare(
        f"the KL {name}",
        lambda a, b: [
            bench.kernels.categorical_kl(a, (p.is_logits, None), b, (q.is_logits, None), False)
        ],
        lambda a, b: categorical_kl((p.is_logits, None), (q.is_logits, None), False, a, b),
        p.tensor,
        q.tensor,
    )
