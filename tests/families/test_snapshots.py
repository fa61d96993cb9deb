"""Where torch keeps a copy, a later write to the caller's tensor changes nothing here either."""

import numpy as np
import pytest
import torch
from torch import distributions as td
from torch.testing import assert_close

import torchreparam as tr

pytestmark = pytest.mark.usefixtures("backend")
T = torch.tensor
gradients_off = pytest.mark.parametrize("off", [torch.no_grad, torch.inference_mode])


@gradients_off
@pytest.mark.parametrize("expands", [False, True])
def test_an_old_policy_keeps_its_log_scale(off, expands):
    s, actions = torch.zeros(2, requires_grad=True), torch.full((3, 2), 3.0)
    new = tr.Normal(torch.zeros(2), log_scale=s)
    with off():
        old = new.expand((2,)) if expands else tr.Normal(torch.zeros(2), log_scale=s)
    ratio = (new.log_prob(actions) - old.log_prob(actions)).exp()
    assert_close(torch.autograd.grad(ratio.sum(), s)[0], T([24.0, 24.0]))
    s.data -= 1
    assert_close(tr.kl_divergence(old, new), T([2.1945, 2.1945]), rtol=1e-4, atol=0)


def test_a_broadcast_parameter_of_an_old_policy_gets_no_gradient():
    for family in (tr.Normal, td.Normal):
        s = T(1.0, requires_grad=True)
        with torch.no_grad():
            old = family(torch.zeros(2), s)
        kl = td.kl_divergence(family(torch.ones(2), 2 * s), old).sum()
        assert torch.autograd.grad(kl, s)[0].item() == pytest.approx(6)


def test_a_parameter_of_the_batchs_shape_stays_live_as_in_torch():
    found = []
    for family in (tr.Normal, td.Normal):
        loc = torch.zeros(2, requires_grad=True)
        with torch.no_grad():
            dist = family(loc, 1.0)
            loc += 1
        found.append(torch.autograd.grad(dist.log_prob(T(3.0)).sum(), loc))
    assert_close(*found)


@gradients_off
def test_an_old_tanh_normal_keeps_its_log_scale_and_bounds(off):
    s, high = torch.zeros(2, requires_grad=True), torch.ones(2, requires_grad=True)
    with off():
        old = tr.TanhNormal(torch.zeros(2), log_scale=s, high=high)
    s.data -= 1
    high.data += 1
    right = td.TransformedDistribution(td.Normal(torch.zeros(2), 1.0), td.TanhTransform())
    assert not old.log_prob(T(0.5)).requires_grad
    assert_close(old.log_prob(T(0.5)), right.log_prob(T(0.5)))


@gradients_off
@pytest.mark.parametrize("classes", [3, 70_000])
@pytest.mark.parametrize("form", ["logits", "probs"])
def test_an_old_categorical_outlives_a_step(off, form, classes):
    given = torch.nn.Parameter(torch.rand(2, classes) + 0.5)
    with off():
        ours, theirs = (each.Categorical(**{form: given[1]}) for each in (tr, td))
        counts = tr.Multinomial(1, **{form: given})
    before = td.Categorical(**{form: given.detach().clone()})
    given.data[:, 0] += 5
    with torch.no_grad():
        given[:, 1] += 5
    assert_close(ours.log_prob(T(0)), theirs.log_prob(T(0)))
    assert_close(counts.mean, before.probs)


@pytest.mark.cpu_only
def test_a_large_output_is_not_copied_with_gradients_off():
    logits = torch.zeros(2, 70_000)
    with torch.no_grad():
        dist = tr.Categorical(logits=logits[1])
    logits[1, 0] = 1
    with pytest.raises(RuntimeError, match="give it a clone"):
        dist.entropy()


def normal_kl(d, m, x):
    return td.kl_divergence(d.Normal(m, 1.0), d.Normal(x, 2.0))


def squashed(d, m, x):
    if d is tr:
        return tr.TanhNormal(m, 1.0, low=0.0, high=5.0).log_prob(x)
    maps = [td.TanhTransform(), td.AffineTransform(2.5, 2.5)]
    return td.TransformedDistribution(td.Normal(m, 1.0), maps).log_prob(x)


# From the classes' module, a parameter, and a buffer of small positive whole numbers.
USES = {
    "value": lambda d, m, x: d.Normal(m, 1.0).log_prob(x),
    "loc": lambda d, m, x: d.Normal(x, 1.0).log_prob(m),
    "scale": lambda d, m, x: d.Normal(m, x if d is tr else x.clone()).log_prob(T(3.0)),
    "expanded": lambda d, m, x: d.Normal(m, 1.0).log_prob(x.expand(50, 3)),
    "cdf": lambda d, m, x: d.Normal(m, x if d is tr else x.clone()).cdf(x),
    "kl": normal_kl,
    "tanh": squashed,
    "index": lambda d, m, x: d.Categorical(logits=m * torch.arange(5)).log_prob(x),
    "prior": lambda d, m, x: td.kl_divergence(d.Categorical(logits=m), d.Categorical(x)),
    "counts": lambda d, m, x: d.Multinomial(12, logits=m * x.new_ones(3).cumsum(0)).log_prob(x),
}


def numpy_buffer(dtype):
    array = torch.empty(3, dtype=dtype).numpy().copy()
    for step in range(4):
        array[:] = np.array([1 + step, 2, 4 - step])
        yield torch.from_numpy(array)


def shared_with_numpy(dtype):
    tensor = torch.empty(3, dtype=dtype)
    array = tensor.numpy()
    for step in range(4):
        array[:] = np.array([1 + step, 2, 4 - step])
        yield tensor


def rollout(dtype):
    steps = torch.empty(4, 3, dtype=dtype)
    for step in range(4):
        steps[step] = T([1 + step, 2, 4 - step])
        yield steps[step] if step % 2 else steps[step].detach()


@pytest.mark.cpu_only
@pytest.mark.parametrize("buffers", [numpy_buffer, shared_with_numpy, rollout])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)
@pytest.mark.parametrize("use", USES)
def test_a_buffer_may_be_refilled_before_backward(use, dtype, buffers):
    m = T([0.1] if use == "index" else [0.1, 0.2, 0.3], dtype=dtype, requires_grad=True)
    held = torch.int64 if use == "index" else dtype
    ours = sum(USES[use](tr, m, x).sum() for x in buffers(held))
    theirs = sum(USES[use](td, m, x.clone()).sum() for x in buffers(held))
    assert_close(torch.autograd.grad(ours, m), torch.autograd.grad(theirs, m))


@pytest.mark.cpu_only
def test_the_gradient_over_one_numpy_buffer():
    def loss(m):
        buffer, total = np.zeros(1, np.float32), 0
        for step in range(4):
            buffer[:] = step
            total = total + tr.Normal(m, 1.0).log_prob(torch.from_numpy(buffer)).sum()
        return total

    m = T(0.0, requires_grad=True)
    assert torch.autograd.grad(loss(m), m)[0] == torch.func.grad(loss)(m) == 6


@pytest.mark.cpu_only
@pytest.mark.parametrize("buffers", [numpy_buffer, rollout])
def test_categoricals_may_be_built_from_one_buffer(buffers):
    ours = [tr.Categorical(x) for x in buffers(torch.float32)]
    theirs = [td.Categorical(x) for x in buffers(torch.float32)]
    assert_close([each.entropy() for each in ours], [each.entropy() for each in theirs])


def test_a_copy_for_backward_is_not_expanded(native):
    sizes, value = [], torch.zeros(2, 3)[0].expand(1000, 3)

    def pack(tensor):
        sizes.append(tensor.untyped_storage().nbytes())
        return tensor

    with torch.autograd.graph.saved_tensors_hooks(pack, lambda tensor: tensor):
        tr.Normal(T(0.0, requires_grad=True), 1.0).log_prob(value)
    assert max(sizes) == 12
