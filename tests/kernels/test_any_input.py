"""The kernels on shapes, strides, dtypes and special values that Hypothesis draws.

No tensor has slack after its last element, so under `make sanitize` a step past one is an error.
"""

import math
import os

import pytest
import torch
from form_table import FORMS, make_argument
from hypothesis import HealthCheck, assume, given, settings
from hypothesis import strategies as st
from op_table import ROWS
from test_ops import DTYPES, check, run
from torch import distributions as td

import torchreparam as tr

pytestmark = pytest.mark.usefixtures("native")
SANITIZED = "libasan" in os.environ.get("LD_PRELOAD", "")
thoroughly = settings(
    max_examples=1000 if SANITIZED else 100,
    derandomize=True,
    deadline=None,
    suppress_health_check=list(HealthCheck),
)

# Around the lengths at which a loop changes: a vector, a block of noise, a tile and a box.
LENGTHS = st.sampled_from([1, 2, 3, 7, 8, 9, 16, 17, 33, 64, 65, 511, 512, 513, 1025, 4097, 8193])
dtypes = st.sampled_from(DTYPES)


@st.composite
def shapes(draw, most=40_000):
    shape = []
    for size in draw(st.lists(LENGTHS | st.integers(0, 5), max_size=4)):
        if math.prod(max(each, 1) for each in shape) * size <= most:
            shape.append(size)
    return tuple(shape)


def part_of(draw, shape):
    """A shape that broadcasts to this one."""
    kept = shape[draw(st.sampled_from([0, 0, *range(len(shape) + 1)])) :]
    return tuple(draw(st.sampled_from([size, size, 1])) for size in kept)


def scattered(draw, tensor):
    """The same values, with the dimensions in any order, any gaps and any offset."""
    strides, stride = [0] * tensor.dim(), 1
    for dim in draw(st.permutations(range(tensor.dim())[::-1])):
        strides[dim] = stride * draw(st.sampled_from([1, 1, 1, 2])) + draw(
            st.sampled_from([0, 0, 1])
        )
        stride = strides[dim] * max(tensor.size(dim), 1)
    offset = draw(st.integers(0, 3))
    last = sum(max(size - 1, 0) * step for size, step in zip(tensor.shape, strides, strict=True))
    memory = tensor.new_full((offset + last + 1,), math.nan if tensor.is_floating_point() else -1)
    return memory.as_strided(tensor.shape, strides, offset).copy_(tensor)


def spoiled(draw, tensor):
    """A copy with special values in some places, and the mask of those."""
    info = torch.finfo(tensor.dtype)
    specials = [0.0, -0.0, -1.0, math.inf, -math.inf, math.nan, info.max, info.min, info.tiny / 4]
    chosen = draw(st.lists(st.sampled_from(specials), min_size=1, max_size=3))
    values = torch.tensor(chosen, dtype=tensor.dtype)[torch.randint(len(chosen), tensor.shape)]
    mask = torch.rand(tensor.shape) < draw(st.sampled_from([0, 0.002, 0.1, 1]))
    return values.where(mask, tensor), mask


def assert_same(found, expected):
    torch.testing.assert_close(found, expected, rtol=0, atol=0, equal_nan=True)


@pytest.fixture(autouse=True)
def unvalidated():
    td.Distribution.set_default_validate_args(False)


def elementwise_case(draw):
    torch.manual_seed(draw(st.integers(0, 99)))
    row, form = draw(st.sampled_from(ROWS)), draw(st.sampled_from(FORMS))
    shape, dtype = draw(shapes()), draw(dtypes)
    return row, form, [make_argument(kind, form, part_of(draw, shape), dtype) for kind in row.kinds]


@thoroughly
@given(st.data())
def test_an_elementwise_op_matches_torch(data):
    row, form, arguments = elementwise_case(data.draw)
    check(row, form, (), [scattered(data.draw, each) for each in arguments])


@thoroughly
@given(st.data())
def test_a_special_value_changes_no_element_but_its_own(data):
    row, form, arguments = elementwise_case(data.draw)
    if row.op.startswith("sample"):  # It refuses a scale or a probability that is out of range.
        assume(form != "scale" and not row.family.discrete_ops)
    arguments = [each.to(data.draw(dtypes)) for each in arguments]
    special, masks = zip(*(spoiled(data.draw, each) for each in arguments), strict=True)
    touched = torch.stack(torch.broadcast_tensors(*masks)).any(0)
    outputs, upstream, gradients = run(row, form, (), [scattered(data.draw, x) for x in arguments])
    laid_out = [scattered(data.draw, each) for each in special]
    found, _, found_gradients = run(row, form, (), laid_out, upstream)
    assert_same(laid_out, list(special))
    for one, other in zip([*found, *found_gradients], [*outputs, *gradients], strict=True):
        if one.shape == touched.shape:
            assert_same(one[~touched], other[~touched])


def rows_case(draw, shape=None):
    """The name of a parameter of rows of classes, and its value."""
    torch.manual_seed(draw(st.integers(0, 99)))
    if shape is None:
        classes = draw(LENGTHS)
        shape = (*draw(shapes(most=40_000 // classes)), classes)
    weights, form = torch.rand(shape) + 0.1, draw(st.sampled_from(["probs", "logits"]))
    return form, (weights if form == "probs" else weights.log()).to(draw(dtypes))


def exact_logs(form, parameter):
    logs = (parameter.double().log() if form == "probs" else parameter.double()).log_softmax(-1)
    if form == "probs" and parameter.dtype == torch.float16:
        assume((logs > math.log(2**-10)).all())  # Below this they are floored, as in torch.
    return logs


def distinct_log_probs(logs, index):
    drawn = logs.gather(-1, index)
    never = logs.exp().scatter(-1, index, 0).sum(-1, keepdim=True)
    return drawn - (never + drawn.exp().flip(-1).cumsum(-1).flip(-1)).log()


# Each draws `count` times, and gives the draws, their scores, and those from normalised logs.
def categorical(form, parameter, count):
    distribution = tr.Categorical(**{form: parameter})
    index, log_prob = distribution.sample_and_log_prob((count,))

    def exact(logs):
        picked = logs.gather(-1, index.movedim(0, -1)).movedim(-1, 0)
        return picked, picked, -(logs.exp() * logs).sum(-1)

    assert ((index >= 0) & (index < parameter.size(-1))).all()
    return index, (log_prob, *distribution.log_prob_and_entropy(index)), exact


def without_replacement(form, parameter, count):
    name, count = "input" if form == "probs" else form, min(count, parameter.size(-1))
    index, log_prob = tr.multinomial(**{name: parameter}, num_samples=count)
    assert (index.sort().values.diff() > 0).all()
    return index, (log_prob,), lambda logs: (distinct_log_probs(logs, index),)


def counts(form, parameter, count):
    value, log_prob = tr.Multinomial(count, **{form: parameter}).sample_and_log_prob((2,))
    wide = value.double()
    assert (wide.sum(-1) == count).all()
    orders = (wide.sum(-1) + 1).lgamma() - (wide + 1).lgamma().sum(-1)
    return value, (log_prob,), lambda logs: (orders + (wide * logs).sum(-1),)


samplers = st.sampled_from([categorical, without_replacement, counts])
sample_counts = st.sampled_from([1, 2, 8, 9, 40])


def assert_scores_match(scores, exact_scores, parameters):
    """Values and gradients, to a few roundings of the largest term in the narrowest dtype."""
    eps = max(torch.finfo(each.dtype).eps for each in parameters)
    for found, exact in zip(scores, exact_scores, strict=True):
        upstream = torch.randn(found.shape).to(found.dtype)
        ours = torch.autograd.grad(found, parameters, upstream, retain_graph=True)
        right = torch.autograd.grad(exact, parameters, upstream.double(), retain_graph=True)
        for one, other in zip([found, *ours], [exact, *right], strict=True):
            size = 1 + max(other.abs().flatten().tolist(), default=0)
            allowed = max(2 * eps, 200 * torch.finfo(torch.float64).eps) * size
            torch.testing.assert_close(one.double(), other.double(), rtol=0, atol=allowed)


@thoroughly
@given(st.data(), samplers, sample_counts)
def test_draws_from_rows_are_scored_as_torch_scores_them(data, sampler, count):
    form, parameter = rows_case(data.draw)
    parameter = scattered(data.draw, parameter).requires_grad_()
    _, scores, exact = sampler(form, parameter, count)
    assert_scores_match(scores, exact(exact_logs(form, parameter)), [parameter])


def pair_case(draw):
    p_form, p = rows_case(draw)
    q_form, q = rows_case(draw, (*part_of(draw, p.shape[:-1]), p.size(-1)))
    return zip(*draw(st.permutations([(p_form, p), (q_form, q)])), strict=True)


def kl_of(forms, parameters):
    pairs = zip(forms, parameters, strict=True)
    return tr.kl_divergence(*(tr.Categorical(**{form: each}) for form, each in pairs))


@thoroughly
@given(st.data())
def test_the_kl_of_rows_matches_torch(data):
    forms, parameters = pair_case(data.draw)
    parameters = [scattered(data.draw, each).requires_grad_() for each in parameters]
    p, q = map(exact_logs, forms, parameters)
    assert_scores_match([kl_of(forms, parameters)], [(p.exp() * (p - q)).sum(-1)], parameters)


def outcome(function, parameters):
    """The results and gradients, or the words with which a row was refused."""
    torch.manual_seed(0)
    parameters = [each.requires_grad_() for each in parameters]
    try:
        results = function(*parameters)
    except RuntimeError as error:
        assert any(words in str(error) for words in ("no mass", "negative", "not masked")), error
        return str(error)
    total = sum(each.sum() for each in results if each.requires_grad)
    return [*results, *torch.autograd.grad(total, parameters)]


def assert_strides_do_not_matter(draw, function, parameters):
    special = [spoiled(draw, each)[0] for each in parameters]
    found = outcome(function, [scattered(draw, each) for each in special])
    expected = outcome(function, special)
    if isinstance(expected, str):
        assert found == expected
    else:
        assert_same(found, expected)


@thoroughly
@given(st.data(), samplers, sample_counts)
def test_rows_with_special_values_are_drawn_from_or_refused(data, sampler, count):
    form, parameter = rows_case(data.draw)

    def function(parameter):
        value, scores, _ = sampler(form, parameter, count)
        return value, *scores

    assert_strides_do_not_matter(data.draw, function, [parameter])


@thoroughly
@given(st.data())
def test_the_kl_of_rows_with_special_values(data):
    forms, parameters = pair_case(data.draw)
    assert_strides_do_not_matter(data.draw, lambda *each: [kl_of(forms, each)], parameters)
