"""Every family under Independent, in a module, and in a Joint."""

import itertools

import pytest
import torch
from family_table import every_family, families
from form_table import FORMS, make_argument
from test_namesakes import assert_same_with_gradients
from torch import distributions as td
from torch.testing import assert_close

import torchreparam as tr

F64 = torch.float64
MEMBERS = 200


@every_family
@pytest.mark.parametrize("dims", [0, 1, 2, 3])
def test_independent_sums_as_torchs_does(backend, family, dims):
    form = FORMS[-dims]
    raws, others = family.raws(form, (2, 3, 4)), family.raws(form, (2, 3, 4))
    (p, their_p), (q, their_q) = (
        (tr.Independent(ours, dims), td.Independent(theirs, dims))
        for ours, theirs in (family.pair(form, raws), family.pair(form, others))
    )
    assert (p.batch_shape, p.event_shape) == (their_p.batch_shape, their_p.event_shape)
    drawn = [p.rsample_and_log_prob((5,)), p.sample_and_log_prob((5,))]
    drawn += [(value, p.log_prob(value)) for value in (p.rsample((5,)), p.sample(), q.sample())]
    for value, log_prob in drawn:
        assert_same_with_gradients(log_prob, their_p.log_prob(value), raws)
    if family.has_kl:
        exact = td.kl_divergence(their_p, their_q)
        assert_same_with_gradients(tr.kl_divergence(p, q), exact, raws + others)
    if family.has_entropy:
        assert_same_with_gradients(p.entropy(), their_p.entropy(), raws)


def module_of(family, form, raws):
    bounds = [*family.parameters][len(family.free) :]
    return tr.nn.Distribution(family.ours, **family.keywords(form, raws), fixed=bounds)


@every_family
@pytest.mark.parametrize("form", FORMS)
def test_a_module_follows_the_tensors_that_it_was_given(backend, family, form):
    raws = family.raws(form, (7,))
    module, value = module_of(family, form, raws), make_argument(family.value, form, (2, 7), F64)
    for _ in range(2):
        theirs = family.pair(form, raws)[1]
        assert type(module()) is family.ours
        assert_same_with_gradients(module.log_prob(value), theirs.log_prob(value), raws)
        draw, log_prob = module.rsample_and_log_prob((2,))
        assert_same_with_gradients(log_prob, theirs.log_prob(draw), raws)
        with torch.no_grad():
            for raw in raws:
                raw.add_(0.1)


@families(lambda family: family.has_kl)
@pytest.mark.not_emulated
@pytest.mark.parametrize("form", ["scale", "log_scale", "floored_softplus"])
def test_a_module_learns_a_law_from_its_draws(native, family, form):
    start = [each.detach() for each in family.raws(form, (3,))]
    module, target = module_of(family, form, start), family.pair(form, family.raws(form, (3,)))[1]
    names = [*family.parameters][: len(family.free)]
    assert_close(getattr(module, names[-1]), getattr(family.pair(form, start)[0], names[-1]))
    data = target.sample((1000,))
    optimizer = torch.optim.Rprop(module.parameters(), lr=0.1)
    for _ in range(40):
        optimizer.zero_grad()
        module.log_prob(data).mean().neg().backward()
        optimizer.step()
    # Twice the count times the KL of a maximum-likelihood fit is chi-square, of 2 degrees.
    learned = family.theirs(*family.completed([getattr(module, name) for name in names]))
    assert (2 * len(data) * td.kl_divergence(target, learned) < 20).all()


def nodes_of(*outputs):
    seen, waiting = set(), [each.grad_fn for each in outputs]
    while waiting:
        node = waiting.pop()
        if node is not None and node not in seen:
            seen.add(node)
            waiting += [each for each, _ in node.next_functions]
    return [node.name() for node in seen if "AccumulateGrad" not in node.name()]


def joint_of(family, forms, as_modules):
    """The Joint, torch's class for each member, and the leaves."""
    members, theirs, leaves = [], [], []
    for at, form in zip(range(MEMBERS), itertools.cycle(forms)):
        raws = family.raws(form, [(3,), (), (2, 5), (17,)][at % 4])
        ours, their_own = family.pair(form, raws)
        members.append(module_of(family, form, raws) if as_modules else ours)
        theirs.append(their_own)
        leaves += raws
    return tr.nn.Joint(members), theirs, leaves


@every_family
@pytest.mark.not_emulated
@pytest.mark.parametrize("as_modules", [False, True], ids=["distributions", "modules"])
def test_a_joint_of_many_members_is_one_node_with_the_right_total(native, family, as_modules):
    joint, theirs, leaves = joint_of(family, FORMS, as_modules)
    prior, their_priors, prior_leaves = joint_of(family, FORMS[1:], False)

    def total_log_prob(values):
        pairs = zip(theirs, values, strict=True)
        return sum(q.log_prob(value).reshape(2, -1).sum(1) for q, value in pairs)

    draws, log_prob = joint.rsample_and_log_prob((2,))
    values, pairs = [each.sample((2,)) for each in theirs], zip(theirs, their_priors, strict=True)
    results = {
        "rsample_and_log_prob": (log_prob, total_log_prob(draws)),
        "log_prob": (joint.log_prob(values), total_log_prob(values)),
    }
    if family.has_kl:
        exact = sum(td.kl_divergence(*each).sum() for each in pairs)
        results["kl"] = tr.kl_divergence(joint, prior), exact
    if family.has_entropy:
        results["entropy"] = joint.entropy(), sum(each.entropy().sum() for each in theirs)
    for ours, exact in results.values():
        assert_same_with_gradients(ours, exact, leaves + prior_leaves)
    counts = {name: len(nodes_of(ours)) for name, (ours, _) in results.items()}
    drawing = 1 if family.noise is not None else 2  # with one for all the latents
    assert len(nodes_of(log_prob, *draws)) == drawing
    assert counts == dict.fromkeys(results, 1) | {"rsample_and_log_prob": drawing}
