"""The Dirichlet's own node, beside the formulas that it stands for and that autograd follows."""

import math

import pytest
import torch
from form_table import FORMS, form_of, make_argument
from torch.testing import assert_close

import torchreparam as tr
from torchreparam._ops.formulas import dirichlet as formulas
from torchreparam._ops.rows import dirichlet as ops

pytestmark = pytest.mark.usefixtures("native")
F64 = torch.float64
VALUE = torch.tensor([0.1, 0.2, 0.3, 0.15, 0.3], dtype=F64)  # off the simplex
METHODS = {
    "rsample": lambda q, other: [q.rsample((3,))],
    "rsample_and_log_prob": lambda q, other: q.rsample_and_log_prob((3,)),
    "the_draw_alone": lambda q, other: q.rsample_and_log_prob((3,))[:1],
    "the_log_prob_alone": lambda q, other: q.rsample_and_log_prob((3,))[1:],
    "sample_and_log_prob": lambda q, other: q.sample_and_log_prob((3,))[1:],
    "log_prob": lambda q, other: [q.log_prob(VALUE.to(other) * other.sigmoid())],
    "entropy": lambda q, other: [q.entropy()],
    "kl": lambda q, other: [tr.kl_divergence(q, tr.Dirichlet(tr.Exp(other)))],
}


def run(method, given, raw, create_graph=False):
    """The results, their gradients, and with `create_graph` the gradients of those."""
    other = torch.linspace(-1, 2, 15).to(raw).view(3, 1, 5).requires_grad_()
    torch.manual_seed(0)
    found = METHODS[method](tr.Dirichlet(given(raw), False), other)
    results = [*found]
    for is_last in (False, True) if create_graph else (True,):
        total = sum((each * torch.randn_like(each)).sum() for each in found)
        found = torch.autograd.grad(
            total, [raw, other], create_graph=not is_last, materialize_grads=True
        )
        results += found
    return results


def by_formula(monkeypatch, function, *arguments):
    with monkeypatch.context() as patch:
        patch.setattr(ops, "kernels_for", lambda *_, **__: None)
        return function(*arguments)


@pytest.mark.parametrize("create_graph", [False, True])
@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("method", METHODS)
def test_it_gives_what_the_formula_gives(method, form, create_graph, monkeypatch):
    raw = make_argument("s", form, (2, 5), F64).requires_grad_()
    given = method, form_of("s", form).given, raw, create_graph
    assert_close(run(*given), by_formula(monkeypatch, run, *given), rtol=1e-9, atol=1e-10)


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float32, F64], ids=str)
def test_a_seed_gives_the_formulas_draw_to_the_bit(dtype, form, monkeypatch):
    raw = make_argument("s", form, (37, 7), F64).to(dtype).T

    def draw():
        torch.manual_seed(0)
        return tr.Dirichlet(form_of("s", form).given(raw)).rsample((3,))

    assert torch.equal(draw(), by_formula(monkeypatch, draw))


@pytest.mark.parametrize("method", ["rsample_and_log_prob", "log_prob", "kl"])
def test_a_step_is_one_node(method):
    a = torch.ones(3, 1, 5, requires_grad=True)
    node = METHODS[method](tr.Dirichlet(a, False), torch.zeros(5))[-1].grad_fn
    assert [each.variable for each, _ in node.next_functions if each is not None] == [a]


@pytest.mark.parametrize("bad", [math.nan, math.inf, -math.inf])
@pytest.mark.parametrize("method", METHODS)
def test_a_row_that_is_left_out_gets_no_gradient_through_a_form(method, bad):
    raw = torch.ones(2, 5, dtype=F64)
    raw[1, 2] = bad
    other = torch.zeros(5, dtype=F64, requires_grad=True)
    found = METHODS[method](tr.Dirichlet(tr.Exp(raw.requires_grad_()), False), other)
    used = [each[..., 0, :] if each.shape[-1] == 5 else each[..., 0] for each in found]
    sum(each.square().sum() for each in used).backward()
    assert raw.grad[0].isfinite().all() and raw.grad[0].any() and not raw.grad[1].any()
    assert other.grad is None or other.grad.isfinite().all()


def test_results_may_be_edited_and_arguments_may_not():
    raw = torch.linspace(0.5, 3, 5, requires_grad=True)

    def gradient(edit):
        torch.manual_seed(0)
        value, log_prob = map(edit, tr.Dirichlet(raw).rsample_and_log_prob())
        return torch.autograd.grad(value[0] + log_prob, raw)

    assert_close(gradient(lambda x: x.mul_(2)), gradient(lambda x: x * 2), rtol=0, atol=0)
    value = tr.Dirichlet(a := raw * 2).rsample()
    a.add_(1)
    with pytest.raises(RuntimeError, match="inplace"):
        value[0].backward()


def test_the_hook_of_an_unused_result_gets_zeros():
    value, log_prob = tr.Dirichlet(torch.ones(3, requires_grad=True)).rsample_and_log_prob()
    value.register_hook((seen := []).append)
    log_prob.backward()
    assert_close(seen, [torch.zeros(3)])


@pytest.mark.cpu_only
@pytest.mark.parametrize("size", [0.3, 5.0, 100.0])
def test_a_moderate_draw_gets_its_log_prob_to_the_bit_and_its_gradient_by_its_value(size):
    a = (torch.linspace(0.5, 1.5, 5) * size).requires_grad_()
    q = tr.Dirichlet(a)
    torch.manual_seed(0)
    value, right = q.rsample_and_log_prob((20,))
    assert formulas.needs_no_logs(formulas.Positive(a), value)
    found = q.log_prob(value)
    assert torch.equal(found, right)
    gradients = [torch.autograd.grad(x.mean(), a, retain_graph=True) for x in (found, right)]
    assert_close(*gradients)
