"""A Categorical's options one at a time: known values, edges, errors and habits."""

import copy
import math
import pickle
from pathlib import Path

import pytest
import torch
from devices import seeded_generator
from exact_rows import exact_kl
from torch import tensor
from torch.autograd import gradcheck, gradgradcheck
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import torchreparam as tr

pytestmark = pytest.mark.usefixtures("backend")
short_and_long = pytest.mark.parametrize("classes", [5, 70])
INF, NAN = math.inf, math.nan


@pytest.mark.parametrize(
    ("given", "options", "kept"),
    [
        ({"logits": [3.0, 5, 5, 1]}, {"top_k": 1}, [1]),
        ({"logits": [0.0] * 4}, {"top_p": 0.5}, [0, 1]),
        ({"logits": [2.0, 1, 0, -1]}, {"temperature": 0.5, "top_p": 0.85}, [0]),
        ({"logits": [2.0, 1, 0, -1]}, {"top_p": 0.85}, [0, 1]),
        ({"logits": [0.0, -INF, -500]}, {"top_p": 1, "top_k": 10**30, "min_p": 0}, [0, 2]),
        ({"logits": [1.0, 2, 2]}, {"min_p": 1}, [1, 2]),
        ({"logits": [1.0, 2, 2]}, {"temperature": 0}, [1]),
        ({"probs": [0.25, 0.5, 0.25]}, {"top_p": 0.75}, [1, 0]),
        ({"probs": [0.25, 0.5, 0.125]}, {"min_p": 0.5}, [1, 0]),
        ({"probs": [1.0, 0, 3]}, {}, [2, 0]),
    ],
)
def test_known_kept_classes(given, options, kept):
    given = {name: tensor(each) for name, each in given.items()}
    assert tr.Categorical(**given, **options).kept_classes().tolist() == kept


def test_top_p_of_bfloat16_logits_is_not_rounded():
    logits = (-torch.arange(4096) / 512).bfloat16()
    assert tr.Categorical(logits=logits, top_p=0.9).kept_classes().tolist() == [*range(1178)]


def test_the_trainer_scores_under_the_filters():
    logits = tensor([2.0, 1, 0, -1], requires_grad=True)
    policy = tr.Categorical(logits=logits, temperature=0.6, top_k=3, top_p=0.9)
    log_prob = policy.log_prob(tensor([1, 2]))
    assert_close(log_prob, tensor([-1.839675, -INF]))
    assert_close(torch.autograd.grad(log_prob[0], logits)[0], tensor([-1.401885, 1.401885, 0, 0]))


@pytest.mark.parametrize("temperature", [1e-4, 1e-45, 1e-320, 0])
@pytest.mark.parametrize("wrap", [float, lambda x: tensor(x, dtype=torch.float64)])
def test_a_cold_draw_is_the_likeliest_class(temperature, wrap):
    logits = tensor([9, 12, 11], dtype=torch.float16, requires_grad=True)
    value, log_prob = tr.Categorical(
        logits=logits, temperature=wrap(temperature)
    ).sample_and_log_prob()
    assert (value, log_prob) == (1, 0)
    assert torch.autograd.grad(log_prob, logits)[0].tolist() == [0, 0, 0]


@pytest.mark.parametrize("classes", [2, 600, 2100])
def test_a_temperature_loses_nothing_to_an_offset_and_never_overflows(classes):
    def scores(first, rest, temperature):
        logits = torch.full((classes,), rest)
        logits[0] = first
        policy = tr.Categorical(logits=logits, temperature=temperature)
        return policy.log_prob(tensor(0)).item()

    right = -math.log(1 + (classes - 1) * math.exp(1 / 0.7))
    assert scores(1e7, 1e7 + 1, 0.7) == pytest.approx(right)
    least = torch.finfo(torch.float32).min
    assert scores(least, least, 0.5) == pytest.approx(-math.log(classes))
    assert scores(-least, 0.0, 0.5) == 0
    assert scores(5.0, -3.0, INF) == pytest.approx(-math.log(classes))


def test_weights_are_raised_to_the_inverse_of_the_temperature():
    weights = tensor([1.0, 0, 3, 2], requires_grad=True)
    policy = tr.Categorical(weights, temperature=0.5, top_k=2)
    assert_close(policy.probs, tensor([0, 0, 9 / 13, 4 / 13]))
    log_prob = policy.log_prob(tensor(2))
    assert log_prob.dtype == torch.float32
    assert_close(torch.autograd.grad(log_prob, weights)[0], tensor([0, 0, 2 / 3 - 6 / 13, -4 / 13]))


@pytest.mark.parametrize("given", ["logits", "probs"])
@pytest.mark.parametrize(
    ("own", "asked"),
    [(torch.bfloat16, torch.float32), (torch.float32, torch.float64), (torch.float64, torch.half)],
)
def test_dtype_is_that_of_the_results_which_have_all_its_digits(given, own, asked):
    entries = (torch.rand(3, 70) + 0.1).to(own)
    ours = tr.Categorical(**{given: entries}, dtype=asked)
    right = torch.distributions.Categorical(**{given: entries.double()})
    value, log_prob = ours.sample_and_log_prob()
    others = entries.flip(0)
    found = [log_prob, ours.entropy(), ours.logits, ours.expand((2, 3)).log_prob(value)[1]]
    found.append(tr.kl_divergence(ours, tr.Categorical(logits=others, dtype=asked)))
    kl = exact_kl(entries, others, given)
    expected = [right.log_prob(value), right.entropy(), right.logits, right.log_prob(value), kl]
    limit = 4 * torch.finfo(asked).eps
    assert_close(found, [each.to(asked) for each in expected], rtol=limit, atol=limit)


@short_and_long
@pytest.mark.parametrize("learns", [False, True])
def test_an_ignored_row_gives_zeros_whatever_it_holds(classes, learns):
    logits = torch.randn(5, classes)
    logits[1], logits[2, 0], logits[3] = NAN, INF, -INF
    leaves = [logits.requires_grad_(), tensor(0.7, requires_grad=learns)][: 1 + learns]
    temperature, value = leaves[-1] if learns else 0.7, tensor([2, -100, -100, -100, 0])
    policy = tr.Categorical(logits=logits, temperature=temperature, validate_args=False)
    found = policy.log_prob_and_entropy(value, ignore_index=-100)
    plain = torch.distributions.Categorical(logits=logits[::4] / temperature)
    right = plain.log_prob(value[::4]), plain.entropy()
    for mine, exact in zip(found, right, strict=True):
        assert mine[1:4].tolist() == [0, 0, 0]
        assert_close(mine[::4], exact)
    assert_close(*(torch.autograd.grad(sum(each).sum(), leaves) for each in (found, right)))


def test_ignored_values_pass_validation_and_a_row_counts_while_any_value_does():
    policy = tr.Categorical(logits=torch.zeros(2, 4))
    log_prob, entropy = policy.log_prob_and_entropy(tensor([[-1, -1], [3, -1]]), ignore_index=-1)
    assert_close(log_prob, tensor([[0, 0], [-math.log(4), 0]]))
    assert_close(entropy, tensor([math.log(4), 0]))
    assert policy.log_prob(tensor(2), ignore_index=2).tolist() == [0, 0]
    assert policy.log_prob(tensor([3, 0], dtype=torch.uint8), ignore_index=-253)[0] < 0
    with pytest.raises(ValueError, match="support"):
        policy.log_prob(tensor([-2, 0]), ignore_index=-1)
    with pytest.raises(TypeError, match="ignore_index"):
        policy.log_prob(tensor(0), ignore_index=0.5)


@short_and_long
def test_a_mask_hides_whatever_lies_under_it(classes):
    logits, mask = torch.randn(classes), torch.arange(classes) >= 2
    logits[:2] = tensor([NAN, INF])
    policy = tr.Categorical(
        logits=logits.requires_grad_(), mask=mask, top_k=99, validate_args=False
    )
    right = torch.distributions.Categorical(logits=logits[2:]).entropy()
    assert_close(policy.entropy(), right)
    assert_close(*(torch.autograd.grad(each, logits) for each in (policy.entropy(), right)))
    assert torch.autograd.grad(policy.log_prob(tensor(0)), logits)[0][:2].tolist() == [0, 0]


@short_and_long
@pytest.mark.parametrize("spoiler", [NAN, INF])
def test_a_filter_does_not_hide_a_faulty_row(classes, spoiler):
    logits = torch.randn(2, classes)
    logits[1, 3] = spoiler
    policy = tr.Categorical(logits=logits, top_k=2, top_p=0.9, min_p=0.1, validate_args=False)
    assert policy.entropy().isnan().tolist() == [False, True]


@pytest.mark.device_assert
@short_and_long
@pytest.mark.parametrize("filters", [{}, {"top_p": 0.5}])
def test_a_row_with_nothing_left_is_an_error_unless_it_is_ignored(classes, filters):
    logits = torch.randn(2, classes, requires_grad=True)
    policy = tr.Categorical(logits=logits, among=tensor([[1, -1], [-1, -1]]), **filters)
    assert policy.kept_classes().tolist() == [[1], [-1]]
    found = policy.log_prob_and_entropy(tensor([1, -100]), ignore_index=-100)
    assert not torch.stack(found).any()
    assert not torch.autograd.grad(sum(found).sum(), logits)[0].any()
    for call in policy.entropy, lambda: policy.log_prob(tensor(1)), lambda: policy.mode:
        with pytest.raises(ValueError, match="mask or among"):
            call()
    with pytest.raises(RuntimeError, match="no mass"):
        policy.sample()


@pytest.mark.parametrize(
    ("name", "wrong", "error"),
    [
        *[("temperature", each, ValueError) for each in (-1, NAN, [1, -1.0], [NAN], [1.0] * 3)],
        *[("temperature", each, TypeError) for each in (None, "1", True, [1j])],
        *[("top_k", each, ValueError) for each in (0, -1, [3, 0], [[1], [1]])],
        *[("top_k", each, TypeError) for each in (2.0, True, [2.0])],
        *[("top_p", each, ValueError) for each in (0, 1.1, NAN, [0.5, 0])],
        *[("min_p", each, ValueError) for each in (-0.1, 1.1, NAN, [2.0])],
        *[("mask", each, TypeError) for each in ([1, 0, 1], [0, -INF, 0], True)],
        *[("mask", each, ValueError) for each in ([True] * 2, [[[True]]])],
        *[("among", each, TypeError) for each in ([0.0], [True] * 3, 1)],
        *[("among", each, ValueError) for each in ([3], [0, -2], [[0]] * 3)],
        *[("dtype", each, TypeError) for each in (torch.int64, "float32")],
    ],
    ids=str,
)
def test_a_bad_option_is_named(name, wrong, error):
    wrong = tensor(wrong) if isinstance(wrong, list) else wrong
    for validates in (True, False) if torch.zeros(()).is_cpu else (True,):
        with pytest.raises(error, match=name):
            tr.Categorical(logits=torch.zeros(2, 3), validate_args=validates, **{name: wrong})


@short_and_long
def test_options_that_are_off_draw_the_same_stream(classes):
    logits = torch.randn(40, classes)
    off = {"temperature": torch.ones(40), "top_k": classes, "top_p": tensor(1.0), "min_p": 0}
    first, second = (
        tr.Categorical(logits=logits, **each).sample((3,), generator=seeded_generator(0))
        for each in ({}, {**off, "mask": tensor(True)})
    )
    assert torch.equal(first, second)


@short_and_long
def test_first_and_second_derivatives(classes):
    mask, value = torch.arange(classes) != 1, tensor([[0, 2], [2, 2]])

    def results(logits, temperature, other):
        p = tr.Categorical(logits=logits, temperature=temperature, mask=mask)
        q = tr.Categorical(logits=other, temperature=temperature[0] * 2)
        fixed = tr.Categorical(logits=logits, temperature=0.5, mask=mask)
        kls = tr.kl_divergence(p, q), tr.kl_divergence(fixed, tr.Categorical(logits=other))
        return *p.log_prob_and_entropy(value), *fixed.log_prob_and_entropy(value), *kls

    inputs = torch.randn(2, classes), tensor([0.7, 1.3]), torch.randn(classes)
    inputs = [each.double().requires_grad_() for each in inputs]
    assert gradcheck(
        results, inputs, check_forward_ad=True, check_batched_grad=True, fast_mode=True
    )
    assert gradgradcheck(results, inputs, fast_mode=True)


def test_a_temperatures_gradient_over_many_pieces():
    logits = torch.randn(2, 4, 100_000 if torch.zeros(()).is_cpu else 100)[:, :-1]
    temperature, value = torch.rand(3).add(0.5).requires_grad_(), torch.randint(100, (2, 2, 3))
    found = tr.Categorical(logits=logits, temperature=temperature).log_prob_and_entropy(value)
    plain = torch.distributions.Categorical(logits=logits.double() / temperature[:, None])
    right = plain.log_prob(value), plain.entropy()
    assert_close(*(torch.autograd.grad(sum(each).sum(), temperature) for each in (found, right)))


def test_a_row_serves_values_along_inner_dimensions():
    logits, mask = torch.randn(3, 1, 40), torch.rand(3, 1, 40) < 0.8
    temperature, value = torch.rand(3, 1) + 0.5, torch.randint(40, (3, 6))
    policy = tr.Categorical(logits=logits, mask=mask, temperature=temperature)
    plain = (logits / temperature[..., None]).masked_fill(~mask, -INF)
    right = torch.distributions.Categorical(logits=plain)
    assert_close(policy.log_prob(value), right.log_prob(value))
    wide = policy.expand((2, 3, 6))
    assert_close(wide.entropy(), right.entropy().expand(2, 3, 6))
    assert wide.log_prob(wide.sample()).isfinite().all()
    assert torch.equal(wide.kept_classes(), policy.kept_classes().expand(2, 3, 6, -1))


def test_options_are_read_once():
    options = {"mask": tensor([True, True, False]), "temperature": tensor(2.0), "top_k": tensor(2)}
    logits = tensor([0.0, 2, 9], requires_grad=True)
    policy = tr.Categorical(logits=logits, among=(among := tensor([0, 1, 2])), **options)
    before = policy.log_prob(tensor(0))
    for each in *options.values(), among:
        each.fill_(1)
    assert before == policy.log_prob(tensor(0))
    slope = 0.5 / (1 + math.exp(-1))
    assert_close(torch.autograd.grad(before, logits)[0], tensor([slope, -slope, 0]))


@pytest.mark.parametrize(
    ("given", "stepped", "options"),
    [
        ("logits", "logits", {"top_k": 2}),
        ("logits", "logits", {"dtype": torch.float64}),
        ("probs", "probs", {"dtype": torch.float64}),
        ("probs", "probs", {"top_k": 2}),
        ("logits", "temperature", {}),
    ],
)
def test_a_step_of_what_an_option_copied_is_refused(given, stepped, options):
    learned = {given: tensor([1.0, 2, 3]), "temperature": tensor(2.0)}
    learned = {name: learned[name].requires_grad_() for name in (given, stepped)}
    policy = tr.Categorical(**learned, **options)
    wider = policy.expand((2,))
    policy.log_prob(tensor(1)).backward()
    torch.optim.SGD([learned[stepped]], 0.1).step()
    for call in lambda: policy.log_prob(tensor(1)), policy.sample, wider.entropy:
        with pytest.raises(RuntimeError, match=f"the {stepped} that .* build it again"):
            call()


def test_a_module_takes_ignore_index():
    policy = tr.nn.Categorical(logits=torch.zeros(2, 4))
    assert_close(policy.log_prob(tensor([1, -100]), ignore_index=-100), tensor([-math.log(4), 0]))


@pytest.mark.parametrize(
    ("options", "ranked", "kept"),
    [
        ({"top_k": [2, 10**6, 3]}, 3, [2, 70, 3]),
        ({"top_k": [2, 4, 3], "top_p": [0.5, 0.5, 1]}, 4, [1, 2, 3]),
        ({"temperature": [0.0, 1, 2]}, 1, [1, 70, 70]),
        ({"temperature": [0.0, 1, 2], "top_k": 5}, 5, [1, 5, 5]),
    ],
)
def test_plain_torch_ranks_no_more_than_a_row_needs(options, ranked, kept):
    options = {name: tensor(x) if isinstance(x, list) else x for name, x in options.items()}
    asked = []

    class Ranking(torch.overrides.TorchFunctionMode):
        def __torch_function__(self, function, types, arguments=(), keywords=None):
            if function is torch.Tensor.topk:
                asked.append(arguments[1])
            return function(*arguments, **(keywords or {}))

    with tr.use_backend("torch"), Ranking():
        policy = tr.Categorical(logits=torch.zeros(3, 70), **options)
    assert (policy.kept_classes() >= 0).sum(-1).tolist() == kept
    assert asked == [ranked if "temperature" in options or torch.zeros(()).is_cpu else 70]


def test_an_assigned_or_edited_attribute_is_not_tempered_again():
    for change in (
        lambda policy: setattr(policy, "logits", policy.logits + 1),
        lambda policy: policy.logits.add_(1),
    ):
        logits = tensor([0, 1, 5], dtype=torch.bfloat16)
        policy = tr.Categorical(logits=logits, temperature=2, top_k=2, dtype=torch.float32)
        change(policy)
        assert_close(policy.log_prob(tensor([0, 2])), tensor([-INF, -math.log(1 + math.exp(-2))]))


@pytest.mark.parametrize("reentrant", [False, True])
def test_under_a_checkpoint(reentrant):
    def loss(logits):
        return tr.Categorical(logits=logits, temperature=0.7, top_p=0.8).entropy().sum()

    logits = torch.randn(3, 70, requires_grad=True)
    checkpoint(loss, logits, use_reentrant=reentrant).backward()
    assert_close(logits.grad, torch.autograd.grad(loss(logits), logits)[0])


def test_under_vmap_each_example_has_its_own_options():
    def entropy(logits, temperature, mask):
        return tr.Categorical(logits=logits, temperature=temperature, mask=mask, top_k=3).entropy()

    given = torch.randn(4, 9), torch.rand(4) + 0.5, torch.rand(4, 9) < 0.9
    leaves = [each.clone().requires_grad_() for each in given[:2]]
    right = torch.autograd.grad(entropy(*leaves, given[2]).sum(), leaves)
    assert_close(torch.func.vmap(torch.func.grad(entropy, (0, 1)))(*given), right)


def test_one_built_for_the_kernels_serves_plain_torch_and_the_other_way(backend):
    policy = tr.Categorical(logits=torch.randn(3, 70), top_p=0.6, temperature=0.8)
    expected = policy.entropy(), policy.kept_classes(), policy.mode
    with tr.use_backend("torch" if backend == "native" else "native"):
        assert_close((policy.entropy(), policy.kept_classes(), policy.mode), expected)


def test_empty_batches():
    policy = tr.Categorical(logits=torch.zeros(0, 9), top_p=0.5, temperature=torch.ones(0))
    assert policy.kept_classes().shape == (0, 0)
    assert policy.sample_and_log_prob()[1].shape == policy.mode.shape == (0,)


def stored_policy():
    logits = tensor([[0, 1, 5], [4, 2, 0]], dtype=torch.bfloat16)
    return tr.Categorical(logits=logits, temperature=tensor([2.0, 1]), top_k=2, dtype=torch.float32)


@pytest.mark.cpu_only
@pytest.mark.parametrize(
    "load",
    [
        lambda: copy.deepcopy(stored_policy()),
        lambda: pickle.loads(pickle.dumps(stored_policy())),
        lambda: torch.load(
            Path(__file__).parents[1] / "fixtures/categorical_format_2.pt", weights_only=False
        ),
    ],
)
def test_a_pickle_holds_the_options(load):
    right = tensor([[-INF, 0, 2], [2, 0, -INF]]).log_softmax(-1)
    assert_close(load().log_prob(torch.arange(3)[:, None]), right.T)


def test_only_options_need_the_newer_format():
    assert stored_policy().__getstate__()["format"] == 2
    assert tr.Categorical(logits=torch.zeros(2), temperature=1).__getstate__()["format"] == 1
