"""Every op of every family under `torch.compile(fullgraph=True)`."""

import itertools

import pytest
import torch
from family_table import DISCRETE_FAMILIES, FAMILIES
from form_table import FORMS
from op_table import ROWS
from programs import seeded, total
from torch.testing import assert_close


@pytest.mark.parametrize("family", FAMILIES + DISCRETE_FAMILIES, ids=lambda family: family.name)
@pytest.mark.parametrize("compiler", ["eager", pytest.param("aot_eager", marks=pytest.mark.slow)])
def test_one_graph_gives_eagers_results_and_gradients(native, family, compiler):
    rows = [row for row in ROWS if row.family is family]
    rows = [row for row in rows if row.sums == (row.op == "log_prob") or family.discrete_ops]
    forms = [form for form, _ in zip(itertools.cycle(FORMS[::-1]), rows)]
    cases = [
        (
            row,
            form,
            [each.requires_grad_() for each in row.arguments(form, [(3, 5), (5,)], torch.float64)],
        )
        for row, form in zip(rows, forms, strict=True)
    ]

    def program():
        return [each for row, form, given in cases for each in row.ours(form, (2,), *given)]

    def results(call):
        outputs, leaves = seeded(call), [each for _, _, given in cases for each in given]
        return outputs, torch.autograd.grad(total(outputs), leaves, materialize_grads=True)

    torch.compiler.reset()
    compiled = torch.compile(program, fullgraph=True, backend=compiler)
    assert_close(results(compiled), results(program))
