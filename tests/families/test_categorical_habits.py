"""What programs written for torch's Categorical rely on."""

import copy
import math
import pickle
from pathlib import Path

import pytest
import torch
from torch import distributions
from torch.distributions.utils import lazy_property

import torchreparam as tr

pytestmark = pytest.mark.usefixtures("backend")

FIXTURES = Path(__file__).parents[1] / "fixtures"
FORMS = ["logits", "probs"]


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64, torch.int64])
@pytest.mark.parametrize("expanded", [False, True])
def test_attributes_are_torchs(form, dtype, expanded):
    tensor = torch.tensor([[[1, 2, 4]], [[5, 1, 2]]], dtype=dtype)
    ours, theirs = tr.Categorical(**{form: tensor}), distributions.Categorical(**{form: tensor})
    if expanded:
        ours, theirs = ours.expand((3, 2, 4)), theirs.expand((3, 2, 4))
    assert isinstance(ours, distributions.Categorical)
    assert repr(ours) == repr(theirs)
    assert ours.sample((5,)).shape == theirs.sample((5,)).shape
    for name in ("batch_shape", "event_shape", "param_shape", "_num_events"):
        assert getattr(ours, name) == getattr(theirs, name)
    for _ in range(2):  # before and after the attributes are read
        for method in ("entropy", "perplexity"):
            torch.testing.assert_close(getattr(ours, method)(), getattr(theirs, method)())
        support = theirs.enumerate_support()
        torch.testing.assert_close(ours.log_prob(support), theirs.log_prob(support))
        for name in ("mode", "logits", "probs", "_param", "mean", "variance"):
            torch.testing.assert_close(getattr(ours, name), getattr(theirs, name), equal_nan=True)
    assert torch.equal(ours.enumerate_support(), support)


def test_it_works_inside_torchs_distributions():
    logits, value = torch.randn(4, 3), torch.randn(4)
    parts = distributions.Normal(torch.randn(4, 3), 1.0)
    results = []
    for family in (tr.Categorical, distributions.Categorical):
        dist = family(logits=logits)
        results.append(
            [
                distributions.MixtureSameFamily(dist, parts).log_prob(value),
                distributions.Independent(dist, 1).log_prob(torch.tensor([0, 1, 2, 0])),
                distributions.kl_divergence(dist, family(logits=logits.flip(-1))),
            ]
        )
    torch.testing.assert_close(*results)


def test_a_float_or_bool_index_works():
    dist = tr.Categorical(torch.tensor([0.25, 0.75]), validate_args=False)
    for value in (torch.tensor(1.9), torch.tensor(True), torch.tensor(1, dtype=torch.uint8)):
        assert dist.log_prob(value).item() == pytest.approx(math.log(0.75))


@pytest.mark.parametrize("draws", [(), (20,)])
def test_results_can_be_edited_in_place(draws):
    logits = torch.randn(4, 3, requires_grad=True)
    dist = tr.Categorical(logits=logits)
    index, log_prob = dist.sample_and_log_prob(draws)
    other, entropy = dist.log_prob_and_entropy(index.clone())
    theirs = distributions.Categorical(logits=logits)
    expected = torch.autograd.grad(
        3 * theirs.log_prob(index).sum() + theirs.entropy().sum(), logits
    )
    index.zero_()
    log_prob *= 2
    other -= 1
    entropy += 1
    found = torch.autograd.grad(log_prob.sum() + other.sum() + entropy.sum(), logits)
    torch.testing.assert_close(found, expected)


def test_a_value_from_inference_mode_can_be_trained_on():
    logits = torch.zeros(2, requires_grad=True)
    with torch.inference_mode():
        value = tr.Categorical(logits=torch.tensor([0, -math.inf])).sample()
    tr.Categorical(logits=logits).log_prob(value).backward()
    assert logits.grad.tolist() == [0.5, -0.5]


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_the_grad_mode_that_counts_is_the_one_it_was_built_in(mode):
    logits = torch.randn(3, requires_grad=True)
    dist = tr.Categorical(logits=logits)
    with mode():
        dist.sample(), dist.entropy(), dist.logits, dist.probs
        built_without = tr.Categorical(logits=logits)
    assert dist.entropy().requires_grad and dist.logits.requires_grad and dist.probs.requires_grad
    assert not built_without.entropy().requires_grad and not built_without.probs.requires_grad


def test_nothing_cached_survives_a_second_init():
    dist = tr.Categorical(logits=torch.zeros(3))
    assert dist.probs.shape == dist.logits.shape == (3,)
    dist.__init__(logits=torch.tensor([[0, -math.inf]]))
    assert dist.probs.tolist() == [[1, 0]] and dist.entropy().tolist() == [0]
    assert dist.sample((50,)).unique().tolist() == [0]


@pytest.mark.parametrize("built_from", FORMS)
@pytest.mark.parametrize("edited", FORMS)
@pytest.mark.parametrize("how", ["in place", "assigned"])
def test_an_edit_of_logits_or_probs_is_honoured(built_from, edited, how):
    given = torch.ones(3)
    dist = tr.Categorical(**{built_from: given})
    assert dist.probs.shape == dist.logits.shape == (3,)
    target = getattr(dist, edited) if how == "in place" else getattr(dist, edited).clone()
    target[0] = -math.inf if edited == "logits" else 0
    if how == "assigned":
        setattr(dist, edited, target)
    for each in (dist, dist.expand(()), copy.deepcopy(dist)):
        assert each.sample((100,)).unique().tolist() == [1, 2]
        assert each.entropy().item() == pytest.approx(math.log(2))
        assert each.probs[0] == 0 and each.logits[0] < -40
    assert given.tolist() == [1, 1, 1]


def test_a_row_of_the_lowest_logit_is_uniform():
    dist = tr.Categorical(logits=torch.full((4,), torch.finfo(torch.float32).min))
    assert dist.entropy().item() == pytest.approx(math.log(4))


def test_reading_probs_does_not_floor_the_logits():
    dist = tr.Categorical(logits=torch.tensor([0.0, -200.0]))
    assert dist.probs.tolist() == [1, 0]
    assert dist.log_prob(torch.tensor(1)).item() == -200


def test_editing_the_given_tensor_is_an_error():
    logits = torch.zeros(3)
    dist = tr.Categorical(logits=logits)
    logits[0] = 1
    for call in (dist.sample, dist.entropy, lambda: dist.probs, lambda: dist.expand((2,))):
        with pytest.raises(RuntimeError, match=r"logits .* modified by an inplace operation"):
            call()


def test_fused_methods_honour_overrides():
    class Shifted(tr.Categorical):
        def sample(self, sample_shape=()):
            return torch.tensor(1)

        def log_prob(self, value):
            return super().log_prob(value) + 1

    dist = Shifted(torch.tensor([1.0, 1e-9]))
    assert dist.sample_and_log_prob()[1].item() == pytest.approx(1 + math.log(1e-9))
    assert dist.log_prob_and_entropy(torch.tensor(0))[0].item() == pytest.approx(1)


def test_a_subclass_may_have_its_own_parameter():
    class Tempered(tr.Categorical):
        @property
        def logits(self):
            return super().logits / 2

        @logits.setter
        def logits(self, logits):
            tr.Categorical.logits.fset(self, logits)

    class Lazy(tr.Categorical):
        @lazy_property
        def probs(self):
            return torch.tensor([0.0, 1.0])

    logits = torch.tensor([0.0, 2.0])
    expected = distributions.Categorical(logits=logits / 2).entropy()
    torch.testing.assert_close(Tempered(logits=logits).entropy(), expected)
    assert Lazy(logits=logits).expand((20,)).sample().tolist() == [1] * 20


def test_a_pickle_holds_the_arguments_and_what_was_added():
    dist = tr.Categorical(torch.tensor([1.0, 3.0]), validate_args=False).expand((2,))
    dist.note = "kept"
    data = pickle.dumps(dist)
    assert b"torchreparam._" not in data
    loaded = pickle.loads(data)
    assert (loaded.note, loaded.batch_shape, loaded._validate_args) == ("kept", (2,), False)
    assert loaded.probs.tolist() == [[0.25, 0.75]] * 2


def test_a_saved_pickle_loads_and_a_later_format_is_refused():
    dist = pickle.loads((FIXTURES / "categorical_format_1.pickle").read_bytes())
    assert dist.probs.tolist() == [[0.25, 0.75]] * 2
    with pytest.raises(ValueError, match="format 3"):
        dist.__setstate__({**dist.__getstate__(), "format": 3})


def test_torch_func_gets_the_same_gradients():
    logits, value = torch.randn(5, 4), torch.randint(4, (5,))

    def loss(family):
        def of_row(row, index):
            dist = family(logits=row, validate_args=False)
            return dist.log_prob(index) + dist.entropy()

        return torch.vmap(torch.func.grad(of_row))(logits, value)

    torch.testing.assert_close(loss(tr.Categorical), loss(distributions.Categorical))
    draws = torch.vmap(lambda row: tr.Categorical(row).sample(), randomness="different")
    assert draws(torch.eye(4)).tolist() == [0, 1, 2, 3]


@pytest.mark.not_emulated
def test_it_compiles_to_one_graph():
    def step(logits):
        dist = tr.Categorical(logits=logits, validate_args=False)
        index = dist.sample()
        return index, *dist.log_prob_and_entropy(index), dist.probs, tr.multinomial(logits=logits)

    logits = torch.randn(6, 5, requires_grad=True)
    index, *found, _ = torch.compile(step, fullgraph=True, backend="aot_eager")(logits)
    theirs = distributions.Categorical(logits=logits)
    torch.testing.assert_close(found, [theirs.log_prob(index), theirs.entropy(), theirs.probs])


def test_it_has_shapes_on_the_meta_device():
    dist = tr.Categorical(logits=torch.empty(4, 3, device="meta"))
    index, log_prob = dist.sample_and_log_prob((2,))
    assert (index.shape, log_prob.shape, dist.entropy().shape) == ((2, 4), (2, 4), (4,))
