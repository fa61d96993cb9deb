"""The ops on rows, at sizes on each side of a chunk, a team, a block and a part.

The reference is the CPU's kernels, which the other tests hold to torch and mpmath. They
share no loop with these, and a draw has to be the very same for the same key.
"""

import itertools
import math

import pytest
import torch
from test_ops import DTYPES, LAYOUTS

import torchreparam as tr
from torchreparam._ops.engine.dispatch import kernels_for
from torchreparam._ops.engine.noise import NORMAL, SIGNED_UNIFORM
from torchreparam._ops.rows import categorical as ops
from torchreparam._ops.rows import softmax
from torchreparam._runtime import _backend
from torchreparam._runtime._backend import ROWS

CLASSES = [1, 2, 7, 8, 9, 16, 17, 255, 256, 257, 513, 2047, 2048, 2049, 4104]

pytestmark = pytest.mark.usefixtures("native")
every_form = pytest.mark.parametrize("is_logits", [True, False], ids=["logits", "probs"])
every_dtype = pytest.mark.parametrize("dtype", DTYPES, ids=str)


def make_rows(classes, is_logits, dtype, rows=None):
    """As many rows as leave the last block part empty, with every fifth class masked."""
    rows = rows or (67 if classes <= 17 else 5 if classes <= 513 else 2)
    weights = torch.rand(rows, classes, dtype=torch.float64) + 0.5
    weights[:, 3::5] = 0
    return (weights.log() if is_logits else weights).to(dtype)


def make_key():
    return torch.randint(2**32, (4,))


def on_both(call, *tensors):
    """What `call(kernels, *tensors)` returns here, and on the CPU."""
    there = [each.cpu() for each in tensors]
    return call(kernels_for(*tensors, part=ROWS), *tensors).cpu(), call(
        _backend.extension(), *there
    )


def assert_agree(call, parameters, *constants, slack=8):
    """The outputs of `call(kernels, *parameters, *constants)`, and the parameters' gradients."""
    ours = [each.detach().requires_grad_() for each in parameters]
    theirs = [each.detach().cpu().requires_grad_() for each in parameters]
    found = call(kernels_for(*ours, part=ROWS), *ours, *constants)
    right = call(_backend.extension(), *theirs, *(each.cpu() for each in constants))
    upstream = [torch.randn_like(each) for each in found]
    found += torch.autograd.grad(found, ours, upstream)
    right += torch.autograd.grad(right, theirs, [each.cpu() for each in upstream])
    working = torch.finfo(torch.promote_types(parameters[0].dtype, torch.float32))
    for mine, exact in zip(found, right, strict=True):
        size = 1 + exact.detach().nan_to_num(0, 0, 0).abs().max().item()
        rtol, atol = torch.finfo(mine.dtype).eps, slack * working.eps * size
        torch.testing.assert_close(mine.cpu(), exact, rtol=rtol, atol=atol)


def check_scores(rows, is_logits, draws):
    shape = (draws, len(rows))
    index, expected = on_both(
        lambda kernels, *given: kernels.classes_of_key(*given, int(is_logits), shape, None),
        make_key(),
        rows,
    )
    assert torch.equal(index, expected)
    request = is_logits | ops.LOG_PROB | ops.ENTROPY
    assert_agree(
        lambda kernels, x, i: kernels.score_classes(x, request, i, None),
        [rows],
        index.to(rows.device),
    )


@every_form
@every_dtype
def test_draws_log_probs_and_entropies(is_logits, dtype):
    for classes in CLASSES:
        for draws in 1, 9:
            check_scores(make_rows(classes, is_logits, dtype), is_logits, draws)


@every_dtype
def test_masks_lists_and_filters(dtype):
    """An odd number of classes starts the rows of a mask at each alignment."""
    for classes in *CLASSES, 31, 32, 33, 67, 68, 69:
        rows = make_rows(classes, True, dtype, rows=5)
        mask, among = torch.rand(5, classes) < 0.8, torch.randint(-1, classes, (5, 2 * classes))
        mask[:, 0], among[:, 0], found = True, 0, []

        def scores(_, logits, mask, among, classes=classes, found=found):
            options = {"mask": mask, "among": among, "top_k": classes // 2 + 1, "top_p": 0.9}
            choice = tr.Categorical(logits=logits, temperature=0.7, min_p=0.3, **options)
            kept = choice.kept_classes()
            found.append(kept.cpu())
            return [*choice.log_prob_and_entropy(kept[:, 0])]

        assert_agree(scores, [rows], mask, among)
        assert torch.equal(*found)


@pytest.mark.parametrize("draws", [2, 8, 32, 33, 1024, 1100])
@pytest.mark.parametrize("classes", [3, 100, 4104])
def test_any_number_of_draws(classes, draws):
    check_scores(make_rows(classes, True, torch.float64, rows=3), True, draws)


def test_more_parts_than_a_block_has_threads():
    check_scores(make_rows(257 * 2048 + 3, True, torch.float32, rows=1), True, 3)


@pytest.mark.parametrize("layout", list(LAYOUTS)[1:-1])
@pytest.mark.parametrize("dtype", DTYPES[:3], ids=str)
def test_any_layout(layout, dtype):
    for classes in 16, 2056:
        check_scores(LAYOUTS[layout](make_rows(classes, True, dtype)), True, 2)


@every_form
@pytest.mark.parametrize("dtype", DTYPES[:3], ids=str)
@pytest.mark.parametrize(
    ("classes", "draws"), [(2, 2), (9, 7), (257, 32), (257, 33), (700, 560), (2049, 3), (10_300, 5)]
)
def test_draws_without_replacement(classes, draws, is_logits, dtype):
    rows = make_rows(classes, is_logits, dtype)
    request, shape = is_logits | ops.LOG_PROB | ops.DRAWS_LAST | ops.DISTINCT, (len(rows), draws)
    torch.manual_seed(1)
    index, expected = on_both(
        lambda kernels, *given: kernels.classes_of_key(*given, request, shape, None),
        make_key(),
        rows,
    )
    assert torch.equal(index, expected)

    def log_prob(kernels, x):
        if x.is_cpu:
            return ops.categorical(request, index, x)
        torch.manual_seed(1)
        return kernels.draw_classes(x, request, shape, None, None)[1:]

    assert_agree(log_prob, [rows], slack=64)


@every_form
@pytest.mark.parametrize(
    ("rows", "classes"), [(5, 1), (5, 8), (5, 9), (3, 33), (2, 2049), (2100, 9)]
)
def test_counts(rows, classes, is_logits):
    parameter = make_rows(classes, is_logits, torch.float64, rows)
    totals = torch.tensor([[7], [100_000]]).expand(2, rows)
    counts, expected = on_both(
        lambda kernels, key, x, n: kernels.counts_of_key(key, x, is_logits, n),
        make_key(),
        parameter,
        totals,
    )
    assert torch.equal(counts, expected)
    for value in counts.to(parameter.device), counts[0].to(parameter.device, torch.float32):
        assert_agree(
            lambda kernels, x, v: [kernels.counts_log_prob(x, is_logits, v)],
            [parameter],
            value,
            slack=4096,
        )


@every_form
@pytest.mark.parametrize("q_is_logits", [True, False], ids=["logits", "probs"])
@pytest.mark.parametrize("dtype", DTYPES[:3], ids=str)
def test_kl(is_logits, q_is_logits, dtype):
    for classes in 1, 9, 16, 257, 2049:
        p, q = make_rows(classes, is_logits, dtype), make_rows(classes, q_is_logits, dtype)
        for pair in (p, q), (p[:2, None], q[:3]):
            assert_agree(
                lambda kernels, a, b: [
                    kernels.categorical_kl(a, (is_logits, None), b, (q_is_logits, None), False)
                ],
                pair,
            )


@every_form
@pytest.mark.parametrize("classes", [1, 9, 257, 2049])
def test_validation_sees_the_last_class_of_the_last_row(classes, is_logits):
    rows = make_rows(classes, is_logits, torch.float32)
    assert kernels_for(rows, part=ROWS).rows_are_valid(rows, is_logits)
    for bad in [math.nan, math.inf] + [-0.01] * (not is_logits):
        rows[-1, -1] = bad
        assert not kernels_for(rows, part=ROWS).rows_are_valid(rows, is_logits)


@pytest.mark.parametrize("count", [1, 2049, 257 * 2048])
def test_validation_sees_a_value_out_of_range_anywhere(count):
    distribution = tr.Categorical(logits=torch.zeros(5), validate_args=True)
    value = torch.randint(5, (count,))
    distribution._validate_sample(value)
    for position, bad in (0, -1), (count // 2, 2**32), (-1, 5):
        spoiled = value.clone()
        spoiled[position] = bad
        with pytest.raises(ValueError, match="support"):
            distribution.log_prob(spoiled)


@pytest.mark.parametrize("length", [0, 1, 15, 64, 65, 1500])
def test_runs_of_noise_are_those_of_the_whole_stream(length):
    starts = torch.tensor([0, 1, 31, 63, 64, 777, 0, 2000])

    def both(kernels, key, starts, *how):
        whole = kernels.noise(key, [3500], *how)
        places = starts[:, None] + torch.arange(length, device=key.device)
        return torch.stack([kernels.noise_runs(key, starts, length, *how), whole[places]])

    for how in itertools.product([False, True], [NORMAL, SIGNED_UNIFORM]):
        for runs, whole in on_both(lambda *given, how=how: both(*given, *how), make_key(), starts):
            assert torch.equal(runs, whole)


@pytest.mark.parametrize("count", [1, 63, 64, 1024, 5001])
def test_the_same_key_gives_the_cpus_bits_and_noise(count):
    words = -(-count // 64) * 64
    assert torch.equal(*on_both(lambda kernels, key: kernels.philox_words(key, words), make_key()))
    for how in itertools.product([False, True], [NORMAL, SIGNED_UNIFORM]):
        ours, theirs = on_both(
            lambda kernels, key, how=how: kernels.noise(key, [count], *how), make_key()
        )
        # A CPU without FMA rounds twice where a GPU rounds once.
        exact = _backend.extension().instruction_set != "generic"
        torch.testing.assert_close(ours, theirs, **({"rtol": 0, "atol": 0} if exact else {}))


@every_form
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("classes", [3, 18, 32, 33])
def test_panels_whole_and_in_part(classes, is_logits, dtype):
    rows = make_rows(classes, is_logits, dtype, rows=4 * 256 + 5)
    check_scores(rows, is_logits, 2)
    check_scores(LAYOUTS["half of a chunk"](rows), is_logits, 1)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("classes", [2049, 2048 + 11, 4097])
def test_hits_at_the_edges_of_each_part_and_for_each_alignment(classes, dtype):
    rows = torch.randn(8, classes).to(dtype)  # The length is odd, so each starts otherwise.
    edges = [0, 1, 6, 7, 8, 2039, 2040, 2041, 2046, 2047, 2048, *range(classes - 8, classes)]
    request = ops.LOGITS | ops.LOG_PROB | ops.ENTROPY
    for index, given in itertools.product(
        torch.tensor(edges).split(7), [rows, LAYOUTS["misaligned"](rows)]
    ):
        twice = torch.cat([index, index[:1]])[:, None].expand(-1, 8)
        assert_agree(
            lambda kernels, x, i: kernels.score_classes(x, request, i, None), [given], twice
        )


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
@pytest.mark.parametrize("classes", [18, 20_001])
def test_the_hardwares_exp2_leaves_a_rows_total_within_its_bound(classes, dtype):
    spreads = torch.tensor([[0.1], [1.0], [3.0], [10.0], [100.0]])
    rows = (torch.randn(5, classes) * spreads).to(dtype).requires_grad_()
    saved = []
    with torch.autograd.graph.saved_tensors_hooks(saved.append, lambda _: None):
        kernels_for(rows, part=ROWS).score_classes(rows, ops.LOGITS | ops.ENTROPY, None, None)
    reference, total, _ = saved[-1].cpu().T
    exact = (rows.detach().cpu().double() - reference[:, None]).exp().sum(-1)
    torch.testing.assert_close(total, exact, rtol=1e-6, atol=0)


@every_dtype
@pytest.mark.parametrize("classes", CLASSES)
def test_softmax(classes, dtype):
    """In the working dtype, since two results that round apart would give gradients far apart."""
    rows = make_rows(classes, True, dtype)
    scale = torch.rand(len(rows), 1, dtype=torch.float64) / 2 + 0.5
    working = torch.promote_types(dtype, torch.float32)
    for kind, unimix in (softmax.SOFT, 0), (softmax.HARD, 0), (softmax.LOG, 0), (softmax.SOFT, 0.1):

        def call(kernels, rows, scale, key, kind=kind, unimix=unimix):
            given = None if unimix else key, kind, unimix, working
            return [kernels.softmax(rows, scale.double(), *given)]

        assert_agree(call, [rows, scale.to(working)], make_key(), slack=64)
