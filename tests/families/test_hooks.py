"""Hooks on draws and parameters see whole gradients, and never None."""

import math

import pytest
import torch
from torch import distributions as td
from torch._dynamo import compiled_autograd
from torch.testing import assert_close

import torchreparam as tr

pytestmark = pytest.mark.usefixtures("backend")
T = torch.tensor


def test_the_doubly_reparameterized_gradient():
    m = T(1.0, requires_grad=True)
    z, log_q = tr.Normal(m, 1.0).rsample_and_log_prob((8, 20_000), path_only=True)
    log_w = tr.Normal(0.0, 1.0).log_prob(z) - log_q
    w = log_w.detach().softmax(0)
    z.register_hook(lambda g: g * w)
    (found,) = torch.autograd.grad((w * log_w).sum(0).mean(), m)
    # The derivative of log_w in the draw is -1 here, whatever the draw is.
    assert_close(found, -w.square().sum(0).mean())
    assert found.item() == pytest.approx(-0.23, abs=0.01)


def squashed(loc, scale, cache_size=0):
    maps = [td.TanhTransform(cache_size), td.AffineTransform(0.5, 1.5, cache_size=cache_size)]
    return td.TransformedDistribution(td.Normal(loc, scale), maps)


def as_joint(loc, raw):
    joint = tr.nn.Joint([tr.Normal(0.0, 1.0), tr.Normal(loc, log_scale=raw)])
    (other, value), log_prob = joint.rsample_and_log_prob((4,), path_only=True)
    return value, log_prob - td.Normal(0.0, 1.0).log_prob(other)


def path_only(dist):
    return dist.rsample_and_log_prob((4,), path_only=True)


# Ours from a loc and the log of a scale, and torch's from the loc and the scale.
FAMILIES = {
    "scale": (lambda loc, raw: path_only(tr.Normal(loc, raw.exp())), td.Normal),
    "log_scale": (lambda loc, raw: path_only(tr.Normal(loc, log_scale=raw)), td.Normal),
    "tanh": (lambda loc, raw: path_only(tr.TanhNormal(loc, log_scale=raw, high=2.0)), squashed),
    "summed": (
        lambda loc, raw: path_only(tr.Independent(tr.Normal(loc, log_scale=raw), 1)),
        td.Normal,
    ),
    "module": (lambda loc, raw: path_only(tr.nn.Normal(loc, log_scale=raw)), td.Normal),
    "cached": (
        lambda loc, raw: path_only(tr.Independent(squashed(loc, raw.exp(), 1), 1)),
        squashed,
    ),
    "joint": (as_joint, td.Normal),
    "torch's": (
        lambda loc, raw: path_only(tr.Independent(td.Laplace(loc, raw.exp()), 0)),
        td.Laplace,
    ),
}


@pytest.mark.parametrize("create_graph", [False, True])
@pytest.mark.parametrize("family", FAMILIES)
def test_a_path_only_gradient_is_all_seen_at_the_draw(family, create_graph):
    ours, theirs = FAMILIES[family]
    loc, raw = (T(each, dtype=torch.float64).requires_grad_() for each in ([0.3, -1], [-1, -0.5]))
    value, log_prob = ours(loc, raw)
    free = value.detach().requires_grad_()
    (right,) = torch.autograd.grad(theirs(loc, raw.exp()).log_prob(free).sum(), free)
    seen = []
    value.register_hook(lambda g: seen.append(g) or g * 0)
    found = torch.autograd.grad(log_prob.sum() + value.sum(), [loc, raw], create_graph=create_graph)
    assert_close(seen, [right + 1])
    assert not any(each.any() for each in found)


@pytest.mark.parametrize(
    ("dtype", "raw"), [(torch.float32, -110), (torch.float32, 100), (torch.float16, -15)]
)
def test_a_path_only_gradient_stays_finite_where_the_draw_cannot_carry_it(dtype, raw):
    raw = torch.full((50,), raw, dtype=dtype, requires_grad=True)
    torch.manual_seed(1)
    noise = tr.Normal(torch.zeros(50), 1.0).rsample()
    torch.manual_seed(1)
    _, log_prob = tr.Normal(0.0, log_scale=raw).rsample_and_log_prob(path_only=True)
    assert_close(torch.autograd.grad(log_prob.sum(), raw)[0], -noise.square().to(dtype))


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16], ids=str)
def test_so_does_that_of_a_saturated_draw(dtype):
    loc = T([3.0, 8.0, 12.0, 30.0, 200.0], dtype=dtype, requires_grad=True)
    torch.manual_seed(1)
    noise = tr.Normal(torch.zeros(5), 1.0).rsample()
    torch.manual_seed(1)
    _, log_prob = tr.TanhNormal(loc, 1.0).rsample_and_log_prob(path_only=True)
    right = (2 * (loc + noise).tanh() - noise).to(dtype)
    assert_close(torch.autograd.grad(log_prob.sum(), loc)[0], right)


def test_and_that_of_one_which_a_transform_has_cached():
    loc = T([0.5, 4.0, 12.0, 30.0], requires_grad=True)
    torch.manual_seed(1)
    noise = torch.randn(4)
    torch.manual_seed(1)
    _, log_prob = tr.Independent(squashed(loc, 1.0, 1), 0).rsample_and_log_prob(path_only=True)
    (found,) = torch.autograd.grad(log_prob.sum(), loc)
    assert_close(found, 2 * (loc + noise).tanh() - noise, rtol=1e-3, atol=1e-3)


def doubling(tensors):
    for each in tensors:
        each.register_hook(lambda g: g * 2)  # which raises for None


@pytest.mark.parametrize("options", [{}, {"path_only": True}], ids=str)
def test_a_hook_on_an_unused_output(options):
    raw = torch.zeros(3, requires_grad=True)
    value, log_prob = tr.Normal(0.0, log_scale=raw).rsample_and_log_prob(**options)
    doubling([value, log_prob])
    assert_close(torch.autograd.grad(value.sum(), raw, retain_graph=True)[0], 2 * value.detach())
    right = -4 * value.detach().square() if options else torch.full((3,), -2.0)
    assert_close(torch.autograd.grad(log_prob.sum(), raw)[0], right)

    log_prob, entropy = tr.Categorical(logits=raw).log_prob_and_entropy(T(0))
    doubling([log_prob, entropy])
    assert_close(torch.autograd.grad(log_prob, raw)[0], T([4.0, -2.0, -2.0]) / 3)


@pytest.mark.parametrize("hooked", ["parameters", "draws", "nothing"])
def test_a_hook_on_an_unused_member(hooked):
    root = torch.nn.Parameter(torch.ones(2))
    members = [tr.nn.Normal(torch.zeros(2), 1.0) for _ in range(2)]
    joint = tr.nn.Joint([*members, tr.nn.Normal(lambda: root.square() + 1, 1.0)])
    values = joint.rsample()
    doubling({"parameters": [root, *joint.parameters()], "draws": values}.get(hooked, []))
    values[0].sum().backward()
    assert members[0].raw.loc.grad.tolist() == [1 if hooked == "nothing" else 2] * 2
    for unused in (root, members[1].raw.loc):
        # With no hook there is no gradient at all, so an optimizer passes the member by.
        assert unused.grad is None or (hooked != "nothing" and not unused.grad.any())


def scored(size):
    loc = torch.zeros(size, requires_grad=True)
    value, log_prob = tr.Normal(loc, 1.0).sample_and_log_prob()
    return log_prob.sum(), loc, value


def through_draw(size):
    loc = torch.zeros(size, requires_grad=True)
    value, log_prob = tr.Normal(loc, 1.0).rsample_and_log_prob(path_only=True)
    return log_prob.sum(), loc, -value.detach()


def frozen_and_unused(size):
    members = [tr.nn.Normal(torch.zeros(size), 1.0) for _ in range(3)]
    members[0].requires_grad_(False)
    _, used, _ = tr.nn.Joint(members).rsample()
    return used.square().sum(), members[1].raw.loc, 2 * used.detach()


def classes(size):
    logits = torch.zeros(size, requires_grad=True)
    index, log_prob = tr.Categorical(logits=logits).sample_and_log_prob()
    return log_prob, logits, torch.eye(size)[index] - 1 / size


@pytest.mark.not_emulated
@pytest.mark.parametrize("step", [scored, through_draw, frozen_and_unused, classes])
def test_compiled_autograd_captures_no_graph_for_each_shape(step):
    graphs = []

    def compiler(graph):
        graphs.append(graph)
        return torch.compile(graph, backend="eager", dynamic=True)

    torch.compiler.reset()
    compiled_autograd.reset()
    for size in (3, 4, 5, 6, 7):
        loss, leaf, right = step(size)
        with compiled_autograd._enable(compiler):
            loss.backward()
        assert_close(leaf.grad, right)
    assert 1 <= len(graphs) <= 2


def test_a_constant_output_has_no_node():
    value, log_prob = tr.Normal(T(0.0, requires_grad=True), math.e).sample_and_log_prob()
    assert (value.grad_fn, value.requires_grad, log_prob.requires_grad) == (None, False, True)
