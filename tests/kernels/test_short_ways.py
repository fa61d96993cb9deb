"""Each way that exists for speed alone gives the right values, on both sides of where it starts."""

import pytest
import torch
from torch import distributions as td

import torchreparam as tr


def with_gradients(output, inputs):
    upstream = torch.linspace(-1, 2, output.numel()).view(output.shape).to(output.dtype)
    return [output, *torch.autograd.grad(output, inputs, upstream)]


def assert_like_float64(ours, exact, tolerance):
    for found, right in zip(ours, exact, strict=True):
        torch.testing.assert_close(found.double(), right, rtol=tolerance, atol=tolerance)


def widened(tensors):
    return [each.detach().double().requires_grad_() for each in tensors]


@pytest.mark.parametrize("form", ["logits", "input"])
@pytest.mark.parametrize(
    ("rows", "classes", "draws"),
    [
        (301, 2, 2),
        (301, 3, 2),
        (70, 9, 9),
        (9, 100, 7),
        (3, 256, 256),
        (3, 257, 257),
        (2, 1500, 900),
    ],
)
def test_draws_without_replacement_from_any_number_of_rows(backend, form, rows, classes, draws):
    given = (torch.rand(rows, classes) + 0.1).requires_grad_()
    index, log_prob = tr.multinomial(num_samples=draws, **{form: given})
    assert (index.sort().values.diff() > 0).all()
    (wide,) = widened([given])
    weights = wide.exp() if form == "logits" else wide
    drawn = weights.gather(-1, index)
    left = weights.sum(-1, keepdim=True) - drawn.cumsum(-1) + drawn
    exact = with_gradients((drawn / left).log(), [wide])
    assert_like_float64(with_gradients(log_prob, [given]), exact, 1e-4)


def test_scores_that_tie_are_still_drawn_in_a_fair_order(backend):
    # The noise is rounded out of the scores of the last three.
    logits = torch.tensor([0.0, -1e30, -1e30, -1e30]).expand(6000, 4)
    index = tr.multinomial(logits=logits, num_samples=4).indices
    assert (index.sort().values == torch.arange(4)).all()
    shares = index[:, 1].bincount()[1:] / len(index)
    assert ((shares - 1 / 3).abs() < 0.03).all()  # 5 standard deviations


@pytest.mark.parametrize("classes", [1, 2, 5, 7, 8, 300, 700])
def test_counts_of_many_rows_get_their_own_gradients(backend, classes):
    logits = torch.randn(3000 // classes, classes, requires_grad=True)
    ours = tr.Multinomial(9, logits=logits)
    value = ours.sample()
    (wide,) = widened([logits])
    exact = with_gradients(td.Multinomial(9, logits=wide).log_prob(value.double()), [wide])
    assert_like_float64(with_gradients(ours.log_prob(value), [logits]), exact, 1e-5)


@pytest.mark.cpu_only
@pytest.mark.parametrize(
    "shapes",
    [
        [(20_001, 5), (5,)],
        [(100,), (1501, 100)],
        [(101, 1, 18), (90, 18)],
        [(70, 1, 600), (66, 600)],
    ],
)
def test_a_broadcast_kl_has_the_same_gradient_on_any_number_of_threads(native, shapes):
    logits = [torch.randn(shape, dtype=torch.float64, requires_grad=True) for shape in shapes]
    found = []
    for threads in (1, 2, 7):
        torch.set_num_threads(threads)
        kl = tr.kl_divergence(*(tr.Categorical(logits=each) for each in logits))
        found.append(with_gradients(kl, logits))
    assert all(all(map(torch.equal, found[0], other)) for other in found[1:])
    p, q = (each.log_softmax(-1) for each in logits)
    assert_like_float64(found[0], with_gradients((p.exp() * (p - q)).sum(-1), logits), 1e-10)


def normal_members(count):
    """With one scale for each element, and with one for them all."""
    return [
        tr.nn.Normal(torch.randn(1 + i % 5), torch.rand(1 + i % 5) + 0.5 if i % 3 else 2.0)
        for i in range(count)
    ]


@pytest.mark.parametrize("count", [1, 32, 33, 100])
def test_a_joint_of_learned_normals_scores_as_torch_does(backend, count):
    joint = tr.nn.Joint(normal_members(count))
    values = [torch.randn(2, 3, 1 + i % 5) for i in range(count)]
    held = list(joint.parameters())
    wide = widened(held)
    terms = [
        td.Normal(loc, log_scale.exp()).log_prob(value).sum(-1)
        for loc, log_scale, value in zip(wide[::2], wide[1::2], values, strict=True)
    ]
    exact = with_gradients(sum(terms), wide)
    assert_like_float64(with_gradients(joint.log_prob(values), held), exact, 1e-5)


@pytest.mark.parametrize("method", ["rsample_and_log_prob", "sample_and_log_prob"])
def test_a_joint_of_learned_normals_draws_as_its_distributions_do(backend, method):
    joint = tr.nn.Joint(normal_members(70))
    found = []
    for each in joint, joint():
        torch.manual_seed(0)
        values, log_prob = getattr(each, method)((4,))
        total = log_prob + torch.cat(values, -1).square().sum(-1)
        found.append([*values, *with_gradients(total, list(joint.parameters()))])
    assert all(map(torch.equal, *found))


def test_a_hook_on_a_joints_member_counts(backend):
    member = tr.nn.Normal(0.0, 1.0)
    member.register_forward_hook(lambda *_: tr.Normal(100.0, 1.0))
    assert tr.nn.Joint([member]).rsample()[0] > 90


@pytest.mark.parametrize("scale", [1e-30, 2.0**-21, 2.0**-19, 1.0, 2.0**19, 2.0**21, 1e30])
@pytest.mark.parametrize("z", [0.5, 2.0**19, 2.0**21])
def test_log_prob_and_kl_on_both_sides_of_moderate_values(backend, scale, z):
    if z * z / scale > 1e38:
        z = 3.0  # the gradient would be out of range
    held = [torch.tensor(each, requires_grad=True) for each in (z * scale, 1.5 * scale, 0.0, scale)]

    def both(family, p_loc, p_scale, loc, scale):
        normal = family(loc, scale)
        kl = td.kl_divergence(family(p_loc, p_scale), normal)
        return [
            *with_gradients(normal.log_prob(p_loc), [p_loc, loc, scale]),
            *with_gradients(kl, [p_loc, p_scale, loc, scale]),
        ]

    for found, right in zip(both(tr.Normal, *held), both(td.Normal, *widened(held)), strict=True):
        torch.testing.assert_close(found.double(), right, rtol=2e-6, atol=0)
