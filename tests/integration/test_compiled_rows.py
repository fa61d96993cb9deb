"""The row kernels as registered ops: what a compiler makes of them, and `opcheck`."""

import pytest
import torch
from torch.testing import assert_close

import torchreparam as tr
from torchreparam._ops.rows.request import ENTROPY, LOG_PROB, LOGITS, UNROUNDED

ops = torch.ops.torchreparam


@pytest.fixture(autouse=True)
def fresh_compiler(native):
    torch.compiler.reset()


def scores(logits, value, mask, temperature):
    options = {"temperature": temperature, "mask": mask, "dtype": torch.float32}
    policy = tr.Categorical(logits=logits, top_p=0.9, validate_args=False, **options)
    prior = tr.Categorical(logits=logits.detach()[0], validate_args=False)
    return *policy.log_prob_and_entropy(value, ignore_index=-1), tr.kl_divergence(policy, prior)


def inputs(rows, classes):
    logits, mask = torch.randn(rows, classes).bfloat16(), torch.rand(rows, classes) < 0.9
    value = logits.masked_fill(~mask, -9).argmax(-1).index_fill(0, torch.tensor(1), -1)
    return logits.requires_grad_(), value, mask


def step(function, logits, *rest):
    found = function(logits, *rest)
    return *found, *torch.autograd.grad(sum(found[:2]).sum(), logits)


@pytest.mark.parametrize("compiler", ["aot_eager", "inductor"])
def test_one_program_has_eagers_bits_for_any_shape_and_temperature(compiler):
    """Up to 32 classes the kept set is one word a row, and torch specialises on a size of 1."""
    compiled = torch.compile(scores, fullgraph=True, dynamic=True, backend=compiler)
    for at, (shape, temperature) in enumerate([((3, 700), 0.7), ((5, 33), 1.3), ((4, 2100), 0.2)]):
        given = *inputs(*shape), torch.tensor(temperature)
        with torch.compiler.set_stance("fail_on_recompile" if at else "default"):
            assert_close(step(compiled, *given), step(scores, *given), rtol=0, atol=0)


def test_nothing_of_the_logits_size_is_made_but_their_gradients():
    from torch._dynamo.backends.common import aot_autograd

    large = []

    def note(graph, _):
        for node in graph.graph.nodes:
            made = node.meta.get("val")
            if node.op == "call_function" and torch.is_tensor(made) and made.numel() >= 3 * 700:
                large.extend([] if getattr(node.target, "is_view", False) else [node.target])
        return graph

    def both(*given):
        return scores(*given)[:2]

    compiled = torch.compile(both, fullgraph=True, backend=aot_autograd(fw_compiler=note))
    step(compiled, *inputs(3, 700), 0.7)
    assert large == [ops.scores_backward.default]


def test_a_learned_temperature_and_the_kept_classes():
    def program(logits, temperature):
        policy = tr.Categorical(logits=logits, temperature=temperature, top_p=0.8)
        again = tr.Categorical(logits=logits, among=policy.kept_classes())
        return policy.entropy() + again.entropy()

    given = [torch.randn(3, 40, requires_grad=True), torch.tensor(0.7, requires_grad=True)]
    found, right = (
        torch.compile(program, fullgraph=True, backend="aot_eager")(*given),
        program(*given),
    )
    assert_close(found, right)
    assert_close(*(torch.autograd.grad(each.sum(), given) for each in (found, right)))


def test_a_distribution_that_was_built_outside():
    logits = torch.randn(3, 40, requires_grad=True)
    policy = tr.Categorical(logits=logits, temperature=0.7, top_k=5)
    compiled = torch.compile(lambda: policy.entropy(), fullgraph=True, backend="aot_eager")
    assert_close(*(torch.autograd.grad(f().sum(), logits) for f in (compiled, policy.entropy)))


@pytest.mark.parametrize("compiler", ["aot_eager", "inductor"])
def test_one_program_scores_any_last_layer(compiler):
    def program(hidden, weight, value, temperature):
        with torch.autocast("cpu", torch.bfloat16):
            options = {"temperature": temperature, "softcap": 30.0, "ignore_index": 0}
            return tuple(tr.linear_log_prob_and_entropy(hidden, weight, value, **options))

    compiled = torch.compile(program, fullgraph=True, dynamic=True, backend=compiler)
    for at, (tokens, classes) in enumerate([(3, 700), (5, 18)]):
        hidden, weight = torch.randn(2, tokens, 4, requires_grad=True), torch.randn(classes, 4)
        given = hidden, weight, torch.randint(3, (2, tokens)), torch.rand(()) + 0.5
        with torch.compiler.set_stance("fail_on_recompile" if at else "default"):
            assert_close(step(compiled, *given), step(program, *given), rtol=0, atol=0)


def layer_calls(classes):
    scale = torch.rand(3, 1, dtype=torch.float64)
    learned = torch.randn(3, 4), torch.randn(classes, 4), torch.randn(classes), scale
    rest = torch.tensor([0, 1, 2]), torch.tensor([True, False, True]), 2.0, torch.float32
    *results, _, masses = ops.linear_scores(*learned, *rest, False)
    return [
        (ops.linear_scores, *(each.clone().requires_grad_() for each in learned), *rest, True),
        (ops.linear_scores_backward, *learned, *rest, masses, *results, [True, False, True, True]),
    ]


def op_calls(classes):
    rows = torch.randn(3, classes + 1).half()[:, 1:].requires_grad_()
    other, value = torch.rand(classes, requires_grad=True), torch.randint(1, classes, (2, 3))
    mask, scale = torch.arange(classes) > 0, torch.rand(3, 1, dtype=torch.float64) + 0.5
    options, limit = (scale, ops.pack_mask(mask)), scale.new_ones(1)
    scored = *options, LOGITS | LOG_PROB | ENTROPY | UNROUNDED, value
    pair = rows.detach(), *options, True, other.detach(), None, None, False
    with torch.no_grad():
        *results, masses = ops.scores(rows, *scored)
        kl, saved = ops.kl(*pair)
    return [
        (ops.pack_mask, mask.expand(2, -1)),
        (ops.pack_classes, value, classes),
        (ops.filter_classes, rows.detach(), *options, limit * 4, limit * 0.9, limit * 0),
        (ops.kept_class, torch.arange(4), rows.detach(), *options, LOGITS, [2, 3]),
        (ops.scores, rows, *scored),
        (ops.scores, other, None, None, ENTROPY | UNROUNDED, None),
        (ops.scores_backward, rows.detach(), *scored, masses, *results),
        (ops.kl, rows, *options, True, other, None, None, False),
        (ops.kl_backward, *pair, saved, kl, [True, False]),
    ]


@pytest.mark.parametrize("classes", [5, pytest.param(70, marks=pytest.mark.slow)])
def test_opcheck(classes):
    for op, *arguments in op_calls(classes) + layer_calls(classes):
        assert set(torch.library.opcheck(op.default, tuple(arguments)).values()) == {"SUCCESS"}
