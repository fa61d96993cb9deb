"""Reading an attribute changes no later value or gradient, in whatever mode it is read."""

import math
import pickle

import pytest
import torch
from torch import distributions as td
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import torchreparam as tr

pytestmark = [
    pytest.mark.usefixtures("backend"),
    pytest.mark.filterwarnings("ignore:A model attribute"),  # of export, for a tensor from outside
]
T = torch.tensor
FORMS = ["logits", "probs"]


def compiled(function):
    torch.compiler.reset()
    return torch.compile(function, fullgraph=True, backend="aot_eager")


def exported(function, x):
    class Program(torch.nn.Module):
        def forward(self, x):
            return function(x)

    return torch.export.export(Program(), (x,)).module()(x)


# Each calls a function of one number, and gives its result.
MODES = {
    "plainly": lambda f, x: f(x),
    "no_grad": lambda f, x: torch.no_grad()(f)(x),
    "inference_mode": lambda f, x: torch.inference_mode()(f)(x),
    "checkpoint": lambda f, x: checkpoint(f, x, use_reentrant=False),
    "reentrant checkpoint": lambda f, x: checkpoint(f, x, use_reentrant=True),
    "func.grad under no_grad": lambda f, x: torch.no_grad()(torch.func.grad_and_value(f))(x)[1],
    "vmap": lambda f, x: torch.vmap(f)(x.expand(2))[0],
    "export": exported,
    "compiled": lambda f, x: compiled(f)(x),
    "compiled inference_mode": lambda f, x: torch.inference_mode()(compiled(f))(x),
}


def test_a_read_between_a_checkpoint_and_its_backward():
    weights = T([10.0, 20.0, 70.0], requires_grad=True)
    dist = tr.Categorical(probs=weights)
    log_prob = checkpoint(dist.log_prob, T(0), use_reentrant=False)
    assert_close(dist.probs, T([0.1, 0.2, 0.7]))
    log_prob.backward()
    assert_close(weights.grad, T([0.09, -0.01, -0.01]))


@pytest.mark.parametrize("name", FORMS)
def test_a_checkpoint_that_reads_is_not_upset_by_a_read_outside_it(name):
    found = []
    for family in (tr.Categorical, td.Categorical):
        logits = T([1.0, 0.0, -2.0], requires_grad=True)
        dist = family(logits=logits)
        read = lambda x: (getattr(dist, name) * x).sin().sum()  # noqa: B023, E731
        x = T([1.0, 2.0, 3.0])
        loss = checkpoint(read, x, use_reentrant=False) if family is tr.Categorical else read(x)
        (loss + read(-x).square()).backward()
        found.append(logits.grad)
    assert_close(*found)


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("name", FORMS)
@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("family", ["Categorical", "Multinomial"])
def test_a_first_read_leaves_no_trace(family, form, name, mode):
    given = T([1.0, 2.0, 7.0], requires_grad=True)
    value = T(0) if family == "Categorical" else T([1.0, 0.0, 0.0])
    read, unread = (getattr(tr, family)(**{form: given}) for _ in range(2))
    MODES[mode](lambda x: getattr(read, name)[0] * x, T(2.0, requires_grad=True))

    def results(dist):
        outputs = [dist.log_prob(value), dist.entropy(), dist.logits[1], dist.probs[1]]
        found = [torch.autograd.grad(each, given, retain_graph=True)[0] for each in outputs]
        return [*outputs, *found]

    assert_close(results(read), results(unread), rtol=0, atol=0)
    assert_close(results(read), results(getattr(td, family)(**{form: given})))
    assert_close(pickle.loads(pickle.dumps(read)).entropy(), unread.entropy(), rtol=0, atol=0)


@pytest.mark.parametrize("run", [lambda f: f, compiled], ids=["eager", "compiled"])
@pytest.mark.parametrize("is_built_outside", [False, True])
def test_a_read_costs_half_precision_no_digits(run, is_built_outside):
    logits = torch.zeros(2000, dtype=torch.bfloat16)
    logits[5], logits[9] = 0.5, 0.5078125

    def read():
        dist = tr.Categorical(logits=logits)
        assert dist.logits.shape == dist.probs.shape
        return dist

    outside = read()
    assert run(lambda: (outside if is_built_outside else read()).mode)() == 9


def test_the_gradient_to_an_attribute_is_refused():
    dist = tr.Categorical(logits=torch.zeros(2, requires_grad=True))
    logits = dist.logits
    with pytest.raises(RuntimeError, match="used in the graph"):
        torch.autograd.grad(dist.log_prob(T(0)), logits)
    for name in ("retain_grad", "register_hook", "requires_grad_"):
        dist = tr.Categorical(logits=torch.zeros(2, requires_grad=name != "requires_grad_"))
        getattr(dist.logits, name)(*[print] * (name == "register_hook"))
        with pytest.raises(RuntimeError, match="the tensor which this distribution was built from"):
            dist.log_prob(T(0))


@pytest.mark.parametrize("name", FORMS)
@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("method", ["log_prob", "entropy", None])
def test_so_is_one_that_would_lack_the_part_of_a_method(form, name, method):
    def gradient(family):
        dist = family(**{form: T([1.0, 2.0, 4.0], requires_grad=True)})
        term = getattr(dist, method)(*[T(0)] * (method == "log_prob")) if method else 0
        attribute = getattr(dist, name)
        return torch.autograd.grad(term + (attribute * T([1.0, 2.0, 3.0])).sum(), attribute)

    if method is None or (form, name, method) == ("logits", "probs", "log_prob"):
        assert_close(gradient(tr.Categorical), gradient(td.Categorical))
    else:
        with pytest.raises(RuntimeError, match="its gradient would miss theirs"):
            gradient(tr.Categorical)


@pytest.mark.parametrize("edited", FORMS)
@pytest.mark.parametrize("form", FORMS)
def test_an_edit_that_no_version_shows_counts_too(form, edited):
    dist = tr.Categorical(**{form: torch.ones(3, requires_grad=True)})
    getattr(dist, edited).data[0] = -math.inf if edited == "logits" else 0
    assert dist.sample((100,)).unique().tolist() == [1, 2]
    dist = tr.Categorical(**{form: torch.ones(3, requires_grad=True)})
    getattr(dist, edited).detach_()
    assert not dist.entropy().requires_grad


def test_a_padding_row_of_an_attribute_may_be_left_out():
    logits = T([[0.0, 0.0], [-math.inf, -math.inf]], requires_grad=True)
    dist = tr.Categorical(logits=logits, validate_args=False)
    counts = tr.Multinomial(2, logits=logits, validate_args=False)
    loss = dist.probs[0, 0] + dist.logits[0, 0] + counts.mean[0, 0]
    assert torch.autograd.grad(loss, logits)[0].tolist() == [[1.25, -1.25], [0, 0]]
    shift = T(0.0, requires_grad=True)
    median = tr.TanhNormal(shift + T([0.0, math.nan]), 1.0, False).median
    assert torch.autograd.grad(median[0], shift)[0] == 1


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("edited", FORMS)
@pytest.mark.parametrize("form", FORMS)
def test_an_edit_counts_in_any_mode(form, edited, mode):
    def entropy(x):
        dist = tr.Categorical(**{form: x.exp() * torch.ones(3)})
        getattr(dist, edited).masked_fill_(
            (torch.arange(3) < 1) & (dist.probs > 0), -math.inf if edited == "logits" else 0
        )
        return dist.entropy()

    assert MODES[mode](entropy, T(0.5, requires_grad=True)).item() == pytest.approx(math.log(2))


@pytest.mark.parametrize("edited", FORMS)
@pytest.mark.parametrize("form", FORMS)
def test_compiled_code_sees_an_edit_that_was_made_outside(form, edited):
    dist = tr.Categorical(**{form: T([[1.0, 1.0, 1.0], [1.0, 2.0, 3.0]])})
    expected = dist.entropy()
    expected[0] = math.log(2)
    getattr(dist, edited)[0, 0] = -math.inf if edited == "logits" else 0
    assert_close(compiled(dist.entropy)(), expected)


@pytest.mark.parametrize("run", [lambda f: f, compiled], ids=["eager", "compiled"])
def test_an_edit_that_adds_zero_has_its_gradient(run):
    def log_prob(bias):
        dist = tr.Categorical(logits=torch.zeros(2))
        dist.logits[0] += bias
        return dist.log_prob(T(0))

    bias = T(0.0, requires_grad=True)
    assert torch.autograd.grad(run(log_prob)(bias), bias)[0] == 0.5


def test_a_read_outlives_a_step_as_torchs_does():
    logits = T([0.0, 1.0], requires_grad=True)
    ours, theirs = tr.Categorical(logits=logits), td.Categorical(logits=logits)
    assert_close(ours.logits, theirs.logits)
    earlier = checkpoint(ours.entropy, use_reentrant=False)
    with torch.no_grad():
        logits[0] = 5
    assert_close(ours.entropy(), theirs.entropy())
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        earlier.backward()


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_a_broadcast_attribute_has_its_gradient_in_any_mode(mode):
    loc = T(1.0, requires_grad=True)
    for dist in (tr.Normal(loc, torch.ones(3)), tr.TanhNormal(loc, 1.0, high=torch.ones(3))):
        with mode():
            read = dist.loc
        assert torch.autograd.grad(read.sum(), loc)[0] == 3
