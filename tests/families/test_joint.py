"""A Joint equals its members taken one by one."""

import copy
import math

import pytest
import torch
from devices import seeded_generator
from torch import distributions as td

import torchreparam as tr

pytestmark = pytest.mark.usefixtures("backend")
T = torch.tensor
F64 = {"dtype": torch.float64}


class Shifted(tr.Normal):
    def log_prob(self, value):
        return super().log_prob(value) + 100


@pytest.fixture(params=["list", "dict"])
def model(request):
    """A Joint with shared, frozen and foreign members in two dtypes; its keys; its tensors."""
    shared = torch.nn.Parameter(torch.randn(3, **F64))
    members = [
        tr.nn.Normal(torch.randn(4, 3, **F64), torch.rand(3, **F64) + 0.5),
        tr.nn.Normal(shared, log_scale=shared),
        tr.nn.Normal(lambda: shared.square(), 0.5, fixed=["scale"]),
        tr.nn.Normal(torch.randn(2, **F64), 1.0).requires_grad_(False),
        tr.nn.Normal(torch.randn(5), 2.0),
        tr.nn.Normal(torch.randn(9000, **F64), 1.5),
        tr.nn.Normal(torch.zeros(0, **F64), 1.0),
        tr.Independent(tr.Normal(shared, 2.0), 1),
        td.Normal(T(1.0, **F64), 2.0),
        Shifted(shared, 1.0),
        tr.nn.Distribution(td.Laplace, loc=torch.randn(2, **F64), scale=1.0),
    ]
    keys = [f"layer.{i}" if request.param == "dict" else i for i in range(len(members))]
    joint = tr.nn.Joint(
        dict(zip(keys, members, strict=True)) if request.param == "dict" else members
    )
    return joint, keys, [each for each in joint.parameters() if each.requires_grad]


def one_by_one(joint, keys):
    return [joint[key]() if isinstance(joint[key], torch.nn.Module) else joint[key] for key in keys]


def total(terms, sample_dims=0):
    return sum(
        each.double().reshape(*each.shape[:sample_dims], -1 if each.numel() else 0).sum(-1)
        for each in terms
    )


def assert_same_to_second_order(ours, exact, parameters):
    def derivatives(y):
        options = {"retain_graph": True, "materialize_grads": True}
        first = torch.autograd.grad(y, parameters, weights, **options)
        again = torch.autograd.grad(y, parameters, weights, create_graph=True, **options)
        norm = sum(each.square().sum() for each in again) + 0 * parameters[0].sum()
        return [
            each.double() for each in (y, *first, *torch.autograd.grad(norm, parameters, **options))
        ]

    weights = torch.rand_like(exact) + 0.5
    assert ours.dtype == torch.float64
    torch.testing.assert_close(derivatives(ours), derivatives(exact), rtol=2e-5, atol=2e-5)


@pytest.mark.parametrize("shape", [(), (2, 3)])
def test_log_prob(model, shape):
    joint, keys, parameters = model
    values = joint.sample(shape)
    assert not any(values[key].requires_grad for key in keys)
    terms = [q.log_prob(values[key]) for key, q in zip(keys, one_by_one(joint, keys), strict=True)]
    assert_same_to_second_order(joint.log_prob(values), total(terms, len(shape)), parameters)


@pytest.mark.parametrize("method", ["rsample_and_log_prob", "sample_and_log_prob", "path_only"])
def test_draws_with_their_log_probs(model, method):
    joint, keys, parameters = model
    if method == "path_only":
        values, log_prob = joint.rsample_and_log_prob((2,), path_only=True)
    else:
        values, log_prob = getattr(joint, method)((2,))
    ours, rebuilt, terms = [values[key] for key in keys], [], []
    for value, q in zip(ours, one_by_one(joint, keys), strict=True):
        base = getattr(q, "base_dist", q)
        moving = base.loc + base.scale * ((value - base.loc) / base.scale).detach()
        rebuilt.append(value.detach() if method == "sample_and_log_prob" else moving)
        held = type(base)(base.loc.detach(), base.scale.detach()) if method == "path_only" else base
        terms.append(held.log_prob(rebuilt[-1]))
    assert_same_to_second_order(
        log_prob + total([each.sin() for each in ours], 1),
        total(terms, 1) + total([each.sin() for each in rebuilt], 1),
        parameters,
    )


def test_entropy_and_kl(model):
    joint, keys, parameters = model
    members = one_by_one(joint, keys)
    assert_same_to_second_order(joint.entropy(), total(q.entropy() for q in members), parameters)
    prior = tr.nn.Normal(T(0.3, **F64), 2.0)
    bases = [getattr(q, "base_dist", q) for q in members]
    exact = total(td.kl_divergence(q, td.Normal(prior.loc, prior.scale)) for q in bases)
    assert_same_to_second_order(
        tr.kl_divergence(joint, prior), exact, [*parameters, *prior.parameters()]
    )
    priors = [td.Normal(torch.randn_like(q.loc), 1.5) for q in bases]
    matching = tr.nn.Joint(priors if keys[0] == 0 else dict(zip(keys, priors, strict=True)))
    exact = total(map(td.kl_divergence, bases, priors))
    assert_same_to_second_order(tr.kl_divergence(joint, matching), exact, parameters)


def test_a_multivariate_member_takes_a_scalar_prior():
    joint = tr.nn.Joint([td.MultivariateNormal(T([1.0, 2.0]), torch.eye(2))])
    assert tr.kl_divergence(joint, tr.Normal(0.0, 1.0)).item() == pytest.approx(2.5)
    assert tr.kl_divergence(tr.nn.Joint([tr.Normal(A, 1.0)]), joint[0]).item() == pytest.approx(2.5)


def test_members_draw_independently_and_reproducibly():
    joint = tr.nn.Joint([tr.nn.Normal(torch.zeros(50), 1.0) for _ in range(20)])
    draws = torch.stack(joint.rsample((400,), generator=seeded_generator(1))).flatten(1)
    correlations = draws.corrcoef() - torch.eye(20)
    assert correlations.abs().max() < 5 / math.sqrt(draws.shape[1])
    again = joint.sample((400,), generator=seeded_generator(1))
    assert torch.equal(draws, torch.stack(again).flatten(1))


def test_normal_members_share_one_node_and_their_bits_ignore_threads():
    joint = tr.nn.Joint([tr.nn.Normal(torch.randn(size), 1.0) for size in (3, 20_000, 57, 9000)])
    results = []
    for threads in (1, 2, 7):
        torch.set_num_threads(threads)
        torch.manual_seed(1)
        with tr.use_backend("native"):
            values, log_prob = joint.rsample_and_log_prob((3,))
            totals = [
                joint.log_prob(values),
                joint.entropy(),
                tr.kl_divergence(joint, tr.Normal(0, 1)),
            ]
        assert len({each.grad_fn for each in (*values, log_prob)}) == 1
        assert all("torchreparam" in each.grad_fn.name() for each in totals)
        loss = log_prob.sum() + sum(each.sum() for each in totals)
        results.append([*values, loss, *torch.autograd.grad(loss, list(joint.parameters()))])
    assert all(all(map(torch.equal, results[0], other)) for other in results[1:])


def test_the_draws_and_gradients_of_many_small_members_are_each_their_own():
    """They are cut from shared blocks, which nothing but their lifetime may show."""
    joint = tr.nn.Joint([tr.nn.Normal(torch.randn(1 + n * n % 300), 1.0) for n in range(60)])
    draws, log_prob = joint.rsample_and_log_prob()
    (log_prob + sum(each.square().sum() for each in draws)).backward()
    for member, draw in zip(joint, draws, strict=True):
        torch.testing.assert_close(member.raw.loc.grad, 2 * draw.detach())
    tensors = [each.detach() for each in draws] + [each.grad for each in joint.parameters()]
    assert all(each.untyped_storage().nbytes() == each.nbytes for each in tensors)
    for number, each in enumerate(tensors):
        each.fill_(number)
    tensors[0].resize_(5000).fill_(0)
    kept = tensors[::7]
    del draws, tensors, log_prob
    joint.zero_grad()
    joint.rsample()
    assert all((each == 7 * number).all() for number, each in enumerate(kept))


def test_a_half_precision_total_is_rounded_once():
    joint = tr.nn.Joint([tr.nn.Normal(torch.zeros(7), 1.3) for _ in range(300)]).bfloat16()
    assert joint.entropy() == copy.deepcopy(joint).double().entropy().bfloat16()


def test_discrete_members_and_awkward_keys():
    joint = tr.nn.Joint({"train": tr.nn.Categorical(torch.ones(4, 3)), "": tr.nn.Normal(0.0, 1.0)})
    values, log_prob = joint.sample_and_log_prob((5,))
    assert (values["train"].shape, list(joint), len(joint.state_dict())) == (
        (5, 4),
        ["train", ""],
        5,
    )
    torch.testing.assert_close(log_prob, joint().log_prob(values))
    with pytest.raises(NotImplementedError, match="member 'train'"):
        joint.rsample()


def test_a_frozen_members_draw_needs_no_gradient():
    joint = tr.nn.Joint([tr.nn.Normal(0.0, 1.0), tr.nn.Normal(0.0, 1.0, fixed=["loc", "scale"])])
    for values in (joint.rsample(), joint.rsample_and_log_prob()[0]):
        assert [each.requires_grad for each in values] == [True, False]


LIST = tr.nn.Joint([tr.Normal(torch.zeros(2), 1.0, True), tr.nn.Normal(torch.zeros(3), 1.0)])
DICT = tr.nn.Joint({"a": LIST[0], "b": LIST[1]})
A, B = torch.zeros(2), torch.zeros(3)


@pytest.mark.parametrize(
    ("call", "error", "words"),
    [
        (lambda: tr.nn.Joint([]), ValueError, "members"),
        (lambda: tr.nn.Joint(LIST[0]), TypeError, "members"),
        (lambda: tr.nn.Joint({"x": 1.0}), TypeError, "member 'x'"),
        (lambda: LIST.log_prob([A]), ValueError, r"missing \[1\]"),
        (lambda: LIST.log_prob({"a": A}), TypeError, "must be a list"),
        (
            lambda: DICT.log_prob({"a": A, "c": B}),
            ValueError,
            r"missing \['b'\], unexpected \['c'\]",
        ),
        (lambda: DICT.log_prob({"a": A, "b": A}), ValueError, "member 'b'"),
        (lambda: DICT.log_prob({"a": A, "b": B[None]}), ValueError, "member 'b'"),
        (lambda: DICT.log_prob({"a": A, "b": 0.0}), TypeError, "member 'b'"),
        (lambda: DICT.log_prob({"a": A * math.nan, "b": B}), ValueError, "member 'a'"),
        (lambda: tr.kl_divergence(DICT, tr.Normal(A, 1.0)), ValueError, "member 'b'"),
        (lambda: tr.kl_divergence(DICT, LIST), TypeError, "q must be a dict"),
        (lambda: tr.kl_divergence(LIST[0], LIST), TypeError, "p must be"),
    ],
)
def test_bad_input_is_named(call, error, words):
    with pytest.raises(error, match=words):
        call()


def test_a_module_whose_class_only_constructs_is_read_without_its_distribution(monkeypatch):
    class Standard(tr.nn.Distribution):
        def __init__(self):
            super().__init__(tr.Laplace, loc=torch.zeros(3), scale=1.0, validate_args=False)

    class Shifted(Standard):
        def forward(self):
            return tr.Normal(self.raw.loc + 100, 1.0)

    joint = tr.nn.Joint([Standard(), Shifted()])
    monkeypatch.setattr(tr.Laplace, "_build", None)
    standard, shifted = joint.rsample()
    assert (standard.abs() < 50).all()
    assert (shifted > 50).all()
