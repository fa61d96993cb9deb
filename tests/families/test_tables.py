"""Nothing is left out of the tables of families and of ops."""

import pytest
import torch
from family_table import DISCRETE_FAMILIES, FAMILIES
from op_table import ROWS
from test_ops import gradients

import torchreparam as tr
from torchreparam._frame.elementwise import Elementwise
from torchreparam._ops.engine.elementwise import OPS
from torchreparam._runtime import _backend

pytestmark = pytest.mark.cpu_only


def test_every_public_elementwise_family_has_a_row():
    public = [getattr(module, name) for module in (tr, tr.distributions) for name in module.__all__]
    found = {each for each in public if isinstance(each, type) and issubclass(each, Elementwise)}
    assert found == {each.ours for each in FAMILIES} | {
        each.ours.func for each in DISCRETE_FAMILIES
    }


def test_the_kernels_and_the_formulas_are_of_the_same_ops(native):
    assert sorted(_backend.extension().elementwise_ops) == sorted(op.name for op in OPS)


def ops_run_by(rows, monkeypatch):
    """The names of those that ran as kernels, and of those that ran as formulas, forward."""
    ran = {"kernel": set(), "formula": set(), "rerun": set()}

    def spy(owner, attribute, name, kind):
        function = getattr(owner, attribute)

        def spied(*arguments, **options):
            ran["rerun" if is_backward else kind].add(name)
            return function(*arguments, **options)

        monkeypatch.setattr(owner, attribute, spied)

    for op in OPS:
        spy(op, "formula", op.name, "formula")
        if _backend.mode() == "native":
            spy(_backend.extension(), op.name, op.name, "kernel")
    for row in rows:
        for form in "scale", "softplus":
            is_backward = False
            arguments = [each.requires_grad_() for each in row.arguments(form, [(5,)], torch.float)]
            outputs = row.ours(form, (), *arguments)
            # C++ makes a sequel's node. It shows its name by asking for its formula's derivative.
            is_backward = True
            gradients(outputs, [*map(torch.rand_like, outputs)], arguments, create_graph=True)
    return ran["kernel"] | ran["rerun"], ran["formula"]


def test_the_rows_run_every_op(backend, monkeypatch):
    names = {op.name for op in OPS}
    later, at_once = ops_run_by([row for row in ROWS if not row.sums], monkeypatch)
    if backend == "native":
        assert (later, at_once) == (names, set())
    else:  # The formula of an op with a gradient by hand waits for `create_graph`.
        assert later | at_once == names and later <= {op.name for op in OPS if op.by_hand}


def test_the_rows_that_sum_run_every_op_that_can(backend, monkeypatch):
    ran = set.union(*ops_run_by([row for row in ROWS if row.sums], monkeypatch))
    assert ran >= {op.name for op in OPS if op.summed is not None}


def test_a_row_that_is_missing_shows(backend, monkeypatch):
    rows = [row for row in ROWS if not row.sums and row.name != "normal_path_only"]
    missed = {op.name for op in OPS} - set.union(*ops_run_by(rows, monkeypatch))
    assert missed == {"normal_path_only", "normal_through_draw"}
