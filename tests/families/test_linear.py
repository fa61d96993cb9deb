"""`linear_log_prob_and_entropy` against the whole logits, in float64."""

import itertools
import math
import pickle

import pytest
import torch
from torch.nn import functional
from torch.testing import assert_close
from torch.utils._python_dispatch import TorchDispatchMode

import torchreparam as tr
from torchreparam._ops.rows import linear

scores = tr.linear_log_prob_and_entropy
pytestmark = pytest.mark.usefixtures("backend")


@pytest.fixture(autouse=True)
def small_chunks(monkeypatch):
    """Of 256 classes."""
    monkeypatch.setattr(linear, "_LEAST", 1)


def textbook(hidden, weight, value, bias=None, *, temperature=1.0, softcap=None, ignore_index=None):
    is_ignored = value == (math.inf if ignore_index is None else ignore_index)
    hidden = hidden.double().masked_fill(is_ignored.unsqueeze(-1), 0)
    logits = functional.linear(hidden, weight.double(), bias if bias is None else bias.double())
    logits = logits if softcap is None else softcap * (logits / softcap).tanh()
    temperature = torch.as_tensor(temperature, dtype=torch.float64, device=logits.device)
    logs = (logits / temperature.unsqueeze(-1)).log_softmax(-1)
    log_prob = logs.gather(-1, value.masked_fill(is_ignored, 0).unsqueeze(-1)).squeeze(-1)
    entropy = -(logs.exp() * logs.clamp(min=-1e4)).sum(-1)
    return log_prob.masked_fill(is_ignored, 0), entropy.masked_fill(is_ignored, 0)


def layer(batch=(2, 3), classes=700, features=5, dtype=torch.float64):
    shapes = (*batch, features), (classes, features), (classes,)
    hidden, weight, bias = (torch.randn(each, dtype=dtype, requires_grad=True) for each in shapes)
    value = torch.randint(classes, batch)
    value.view(-1)[:1], value.view(-1)[1:2] = 0, classes - 1
    return hidden, weight, value, bias


def step(function, *given, used=(0, 1), **options):
    found = function(*given, **options)
    learned = [x for x in (*given, *options.values()) if torch.is_tensor(x) and x.requires_grad]
    upstream = torch.arange(found[0].numel()).view(found[0].shape).cos()
    loss = sum((found[at] * (upstream + at)).sum() for at in used)
    return *found, *torch.autograd.grad(loss, learned)


# The last chunk has 1, 44, 188 or all of the classes. Up to 64 go by plain torch.
@pytest.mark.parametrize("classes", [1, 7, 257, 300, 700])
@pytest.mark.parametrize("softcap", [None, 2.5])
def test_every_option_in_combination(classes, softcap):
    hidden, weight, value, bias = layer(classes=classes)
    per_row = torch.rand(3, dtype=torch.float64) + 0.5
    temperatures = 1.0, 0.7, per_row, per_row.clone().requires_grad_(), per_row[0].requires_grad_()
    for temperature, has_bias, ignores in itertools.product(temperatures, [0, 1], [0, 1]):
        own = value.index_fill(1, torch.tensor(2), -100) if ignores else value
        given = hidden, weight, own, bias if has_bias else None
        options = {"temperature": temperature, "softcap": softcap}
        options["ignore_index"] = -100 if ignores else None
        assert_close(step(scores, *given, **options), step(textbook, *given, **options))


@pytest.mark.parametrize("learned", ["hidden", "weight", "bias", "temperature"])
@pytest.mark.parametrize("used", [(0,), (1,)])
def test_one_result_reaches_one_argument(learned, used):
    given = dict(zip(["hidden", "weight", "value", "bias"], layer(), strict=True))
    given["temperature"] = torch.tensor(0.6, dtype=torch.float64)
    given = {name: x.detach().requires_grad_(name == learned) for name, x in given.items()}
    assert_close(step(scores, used=used, **given), step(textbook, used=used, **given))


@pytest.mark.parametrize(("batch", "features"), [((), 5), ((0,), 5), ((2, 0), 5), ((3,), 0)])
def test_degenerate_shapes(batch, features):
    given = layer(batch, features=features)
    assert_close(step(scores, *given), step(textbook, *given))


def test_strided_arguments():
    hidden, weight, value, bias = layer((4, 3))
    hidden, weight = hidden.transpose(0, 1), weight.T.contiguous().T
    given = hidden, weight, value.T, bias[:1].expand(700)
    assert_close(step(scores, *given), step(textbook, *given))
    assert_close(scores(hidden, weight, value[:, 0].int()), scores(hidden, weight, value.T[:1]))


def is_as_near(found, unchunked, right):
    """Half-precision products set the error, so torch's own way with them is the yardstick."""
    for ours, theirs, exact in zip(found, unchunked, right, strict=True):
        assert ours.dtype == theirs.dtype
        allowed = 2 * (theirs - exact.double()).norm() + 1e-6 * exact.double().norm()
        assert (ours - exact.double()).norm() <= allowed


def with_whole_logits(hidden, weight, value, bias, softcap):
    logits = functional.linear(hidden, weight, bias).float()
    logits = logits if softcap is None else softcap * (logits / softcap).tanh()
    choice = torch.distributions.Categorical(logits=logits)
    return choice.log_prob(value), choice.entropy()


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
@pytest.mark.parametrize("softcap", [None, 5.0])
def test_narrow_dtypes_give_float32(dtype, softcap):
    given = layer((40,), 4500, 16, dtype)
    is_as_near(*(step(f, *given, softcap=softcap) for f in (scores, with_whole_logits, textbook)))


@pytest.mark.parametrize("hidden_dtype", [torch.float32, torch.bfloat16])
def test_autocast(hidden_dtype):
    hidden, *rest = layer((40,), 1500, 16, torch.float32)
    given = hidden.to(hidden_dtype), *rest

    def narrowed(hidden, weight, value, bias):
        return with_whole_logits(hidden.bfloat16(), weight.bfloat16(), value, bias.bfloat16(), None)

    found = step(torch.autocast(hidden.device.type, torch.bfloat16)(scores), *given)
    theirs = step(narrowed, *given)
    assert_close(found[:2], theirs[:2], rtol=1e-4, atol=1e-4)  # so the products were narrow
    is_as_near(found, theirs, step(textbook, *given))


def test_backward_keeps_the_dtype_that_forward_had():
    hidden, *rest = layer(dtype=torch.float32)
    loss = sum(scores(hidden, *rest)).sum()
    (expected,) = torch.autograd.grad(loss, hidden, retain_graph=True)
    with torch.autocast(hidden.device.type, torch.bfloat16):
        assert torch.equal(torch.autograd.grad(loss, hidden)[0], expected)


@pytest.mark.parametrize("ignored", [slice(1, 2), slice(None)])
def test_an_ignored_row_is_not_read(ignored):
    hidden, weight, value, bias = layer((4,))
    hidden.data[ignored], value[ignored] = math.nan, 5
    found = step(scores, hidden, weight, value, bias, ignore_index=5)
    assert_close(found, step(textbook, hidden, weight, value, bias, ignore_index=5))
    assert all((each[ignored] == 0).all() for each in found[:3])


def test_a_bias_masks_whole_chunks_and_shifts_others_far():
    hidden, weight, value, bias = layer(classes=1100)
    bias.data[:600] = -math.inf
    bias.data[600:800] -= 3000
    bias.data += 1e6
    given = hidden, weight, value.clamp(min=600), bias
    assert_close(step(scores, *given), step(textbook, *given))


def test_a_temperature_of_0_is_greedy_and_the_lower_index_wins_a_tie():
    hidden, weight = torch.ones(3, 1, requires_grad=True), torch.zeros(700, 1)
    weight[300] = weight[301] = weight[600] = 2
    value = torch.tensor([300, 600, 301])
    found = scores(hidden, weight, value, temperature=0, softcap=1e-3)
    assert (found.log_prob.tolist(), found.entropy.tolist()) == ([0, -math.inf, -math.inf], [0] * 3)
    mixed = step(scores, hidden, weight, value, temperature=torch.tensor([0, 1, 2]))
    warm = step(textbook, hidden, weight, value, temperature=torch.tensor([1, 1, 2]))
    assert_close([each[1:] for each in mixed], [each[1:] for each in warm], check_dtype=False)
    assert [each[0].item() for each in mixed] == [0, 0, 0]
    assert scores(hidden * math.nan, weight, value, temperature=0).log_prob.isnan().all()


def test_higher_derivatives_and_transforms():
    hidden, weight, value, bias = layer((3,), 6, 2)
    value[2], temperature = -1, torch.tensor(0.8, dtype=torch.float64, requires_grad=True)

    def of(hidden, weight, bias, temperature, function=scores):
        options = {"temperature": temperature, "softcap": 2, "ignore_index": -1}
        return tuple(function(hidden, weight, value, bias, **options))

    given = hidden, weight, bias, temperature
    assert torch.autograd.gradcheck(of, given, check_forward_ad=True, check_batched_grad=True)
    assert torch.autograd.gradgradcheck(of, given)
    jacobian = torch.func.jacrev(of, argnums=1)
    assert_close(jacobian(*given), jacobian(*given, textbook))


def test_the_caller_may_edit_the_value_and_the_results_and_store_them():
    hidden, weight, value, bias = layer()
    (expected,) = torch.autograd.grad(textbook(hidden, weight, value, bias)[0].sum() * 2, weight)
    found = scores(hidden, weight, value, bias)
    assert_close(pickle.loads(pickle.dumps(found)).entropy, found.entropy)
    value.zero_()
    assert_close(torch.autograd.grad(found.log_prob.mul_(2).sum(), weight)[0], expected)


def test_no_product_is_larger_than_a_chunk(monkeypatch):
    class Sizes(TorchDispatchMode):
        largest = 0

        def __torch_dispatch__(self, op, types, args=(), kwargs=None):
            result = op(*args, **kwargs or {})
            if torch.is_tensor(result):
                self.largest = max(self.largest, result.numel())
            return result

    hidden, weight, value, bias = (each.detach() for each in layer((64,), 8192, 2))
    given = hidden, weight, bias, None, value, None, 3.0, torch.float64
    with Sizes() as sizes:
        *results, _, masses = linear._forward(*given, False)
        linear._backward(*given, masses, *results, [True, True, True, False])
    assert sizes.largest == 64 * 8192 // 16


@pytest.mark.parametrize(
    ("name", "bad", "error"),
    [
        ("hidden", [[1.0] * 5], TypeError),
        ("hidden", lambda: torch.tensor(1.0), ValueError),
        ("weight", lambda: torch.ones(9, 5, dtype=torch.int64), TypeError),
        ("weight", lambda: torch.ones(5, 9), ValueError),
        ("weight", lambda: torch.ones(0, 5), ValueError),
        ("bias", lambda: torch.ones(5), ValueError),
        ("value", [1, 2, 3], ValueError),
        ("value", lambda: torch.zeros(3, 1, dtype=torch.int64), ValueError),
        ("value", lambda: torch.tensor([0, 9, 0]), RuntimeError),
        ("value", lambda: torch.tensor([0, -100, 0]), RuntimeError),
        ("temperature", -1.0, ValueError),
        ("temperature", math.nan, ValueError),
        ("temperature", lambda: torch.ones(2), ValueError),
        ("softcap", 0, ValueError),
        ("softcap", math.nan, ValueError),
        ("softcap", "30", TypeError),
        ("ignore_index", 0.5, TypeError),
    ],
)
@pytest.mark.cpu_only
def test_bad_input_is_named(name, bad, error):
    given = dict(zip(["hidden", "weight", "value", "bias"], layer((3,), 9), strict=True))
    with pytest.raises(error, match=name):
        scores(**given | {name: bad() if callable(bad) else bad})
