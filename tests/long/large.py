"""`make large`: tensors with more elements than an int32 can count. It needs 10 GB of memory."""

import math

import numpy as np
import pytest
import torch
from test_stream import documented_noise, documented_uniforms, next_key
from torch import distributions as td

import torchreparam as tr

pytestmark = pytest.mark.usefixtures("native")
COUNT = 2**31 + 2**12
TAIL = 2**13  # on both sides of element 2^31


def assert_rounds_to(found, exact):
    torch.testing.assert_close(found.double(), exact.double(), rtol=2**-8, atol=1e-5)


def test_a_normal_draw_and_its_gradient():
    loc, scale = (torch.tensor(x, dtype=torch.bfloat16, requires_grad=True) for x in (0.0, 1.0))
    noise = torch.from_numpy(documented_noise(next_key(), TAIL, False, first=COUNT - TAIL))
    value = tr.Normal(loc, scale).rsample((COUNT,))
    assert_rounds_to(value[-TAIL:], noise)
    upstream = torch.zeros_like(value)
    upstream[-TAIL:] = 1
    value.backward(upstream)
    assert_rounds_to(loc.grad, torch.tensor(TAIL))
    assert_rounds_to(scale.grad, noise.sum())


@pytest.mark.parametrize("transposed", [False, True])
def test_a_summed_log_prob_and_its_gradient(transposed):
    memory = torch.zeros(COUNT, dtype=torch.bfloat16)
    memory[-TAIL:] = torch.randn(TAIL) * 1000
    value = memory.view(-1, 2**12).T if transposed else memory.view(-1, 2**12)
    normal = tr.Normal(torch.zeros((), dtype=torch.bfloat16), 1.0).expand(value.shape)
    log_prob = tr.Independent(normal, 2).log_prob(value.requires_grad_())
    exact = -COUNT * math.log(2 * math.pi) / 2 - memory[-TAIL:].detach().double().square().sum() / 2
    assert_rounds_to(log_prob, exact)
    (gradient,) = torch.autograd.grad(log_prob, value)
    gradient = (gradient.T if transposed else gradient).view(-1)
    assert torch.equal(gradient[-TAIL:], -memory[-TAIL:])
    assert gradient.count_nonzero() == TAIL


def test_validation_reaches_the_last_element():
    scale = torch.ones(COUNT, dtype=torch.bfloat16)
    tr.Normal(0.0, scale)
    scale[-1] = -1
    with pytest.raises(ValueError, match="scale"):
        tr.Normal(0.0, scale)


@pytest.mark.parametrize("classes", [32, 2**12])
def test_rows_of_classes_and_their_gradient(classes):
    logits = torch.zeros(COUNT // classes, classes, dtype=torch.bfloat16)
    rows = TAIL // classes
    logits[-rows:] = torch.randn(rows, classes)
    last = logits[-rows:].double().requires_grad_()
    uniforms = documented_uniforms(next_key(), (rows, 1), first=len(logits) - rows)
    index, log_prob = tr.Categorical(logits=logits.requires_grad_()).sample_and_log_prob()
    sums = last.detach().softmax(-1).cumsum(-1).numpy()
    np.testing.assert_equal(index[-rows:].numpy(), (sums <= uniforms).sum(-1))
    exact = td.Categorical(logits=last).log_prob(index[-rows:])
    assert_rounds_to(log_prob[-rows:], exact)
    (gradient,) = torch.autograd.grad(log_prob.sum(), logits)
    assert_rounds_to(gradient[-rows:], *torch.autograd.grad(exact.sum(), last))
