"""Every binding of the extension, called directly with one wrong argument, raises."""

import math
from typing import NamedTuple

import pytest
import torch
from test_ops import DTYPES

from torchreparam._ops.engine.elementwise import OPS
from torchreparam._ops.engine.forms import EXP, LOG
from torchreparam._ops.rows import categorical as ops
from torchreparam._runtime import _backend

REFUSALS = (TypeError, ValueError, RuntimeError)


class Argument(NamedTuple):
    right: object
    wrong: list


def freed(tensor, kept=0):
    tensor = tensor.clone()
    tensor.untyped_storage().resize_(kept)
    return tensor


def tensor(right, *wrong):
    """With all that no kernel can take for a tensor of any kind."""
    unusual = [
        right.to("meta"),
        right.to_sparse(),
        freed(right),
        freed(right, 1),
        right[(None,) * 30],
    ]
    nested = torch.nested.as_nested_tensor([right], layout=torch.jagged)
    return Argument(right, [None, 1.5, "a", right.numpy(), *unusual, nested, *wrong])


def floats(right, *wrong):
    return tensor(right, right.long(), right.bool(), right.cfloat(), *wrong)


def integer(right, *wrong):
    return Argument(right, [None, "a", 1.5, 2**64, *wrong])


def shape(right, *wrong):
    impossible = [(-1, *right), (2**40, 2**40, *right), (2**63, *right)]
    return Argument(right, [None, 3, ("a",), (1.5,), *impossible, *wrong])


def one_of(arguments, *wrong):
    """A list, of which each item is wrong in turn."""
    right = [each.right for each in arguments]
    spoiled = [
        [*right[:i], x, *right[i + 1 :]] for i, each in enumerate(arguments) for x in each.wrong
    ]
    return Argument(right, [None, [], right[1:], [*right, right[0]], *spoiled, *wrong])


ONES = torch.ones(2, 3)
KEY = tensor(
    torch.arange(4), torch.arange(3), torch.arange(5), torch.arange(4).int(), torch.ones(4)
)
ROWS = floats(ONES, torch.ones(()), torch.ones(2, 0))
FLAG = Argument(False, ["a", [True]])
DTYPE = Argument(torch.float32, [None, "float32", torch.int64, torch.complex64, torch.float8_e5m2])
GENERATOR = Argument(None, [0, "cpu", ONES])
BATCH = shape((4, 2), (), (3,), (2, 4), (1,) * 30 + (2,))
TOTALS = tensor(
    torch.tensor([5, 7]), torch.tensor([5]), torch.tensor([5, -1]), torch.tensor([5, 2**54])
)
DISTINCT = ops.LOG_PROB | ops.DRAWS_LAST | ops.DISTINCT
# It asks for draws of shape (*batch, draws), or for what can't be done.
DRAW = integer(ops.LOGITS, 0, ops.DRAWS_LAST, ops.DISTINCT, DISTINCT ^ ops.LOG_PROB)
SCORE = integer(
    ops.LOGITS | ops.LOG_PROB,
    ops.LOG_PROB,
    ops.LOGITS,
    ops.LOGITS | DISTINCT,
    ops.LOGITS | ops.LOG_PROB | ops.DRAWS_LAST,
)
VALUE = tensor(torch.tensor([0, 2]), torch.tensor([0]), torch.tensor([0, 3]), torch.tensor([-1, 0]))
ALL = torch.full((2, 1), 7, dtype=torch.int32)


def without(argument, *allowed):
    return Argument(argument.right, [x for x in argument.wrong if not any(x is y for y in allowed)])


def numbers():
    column = torch.ones(2, 1, dtype=torch.float64)
    wrong = column.float(), column[:, 0], column.expand(2, 2), column.new_ones(3, 1), column.sum()
    found = tensor(column, *wrong)
    return Argument(column, [x for x in found.wrong if not isinstance(x, float)])


KEPT = without(tensor(ALL, ALL.long(), ALL.bool(), ALL.expand(2, 2), ALL.new_ones(3, 1)), None)
OPTIONS = without(one_of([numbers(), KEPT]), None)
SIDE = one_of([Argument(True, [False, "a"]), OPTIONS])
OTHER_ROWS = floats(ONES, ONES[:, :1], ONES[:, :2], torch.ones(3, 3))
UPSTREAM = tensor(torch.ones(2), torch.ones(3), ONES)


def arguments_of_op(count):
    return one_of([floats(ONES, torch.ones(2, 4))] * count)


def forms_of(op):
    """A form where none goes, too many, and one that is invalid in each place."""
    plain = [None] * len(op.domains)
    invalid = [(0, *LOG[1:]), (4, *LOG[1:]), (EXP, math.nan, 0, 1), (EXP, 1, 1, 0), LOG[:3], 1]
    takes_none = op in {each.unformed for each in OPS}
    wrong = [
        [*plain[:at], form]
        for at, domain in enumerate(op.domains.values())
        for form in (invalid if domain.is_positive and not takes_none else [LOG])
    ]
    return Argument(plain, [None, 0, [*plain, None], *wrong])


def elementwise(op):
    space = shape((2, 3), (2, 4), (1,) * 30)
    given = [[each] for each in KEY.wrong if each is not KEY.wrong[-1] or op.noise is not None]
    randomness = Argument(
        None, [*GENERATOR.wrong[:2], [], [ONES, ONES], [ONES.clone().requires_grad_()], *given]
    )
    return [
        arguments_of_op(len(op.domains)),
        forms_of(op),
        space,
        DTYPE,
        integer(1, -1, 3),
        randomness,
    ]


SOFTMAX = [
    *(ROWS, numbers(), without(KEY, None), integer(0, -1, 3)),
    Argument(0.0, [None, "a", -0.5, 1.5, math.nan]),
    Argument(torch.float32, [*DTYPE.wrong, torch.float64]),
]
TOTAL = floats(ONES[:, :1], ONES, ONES[:1, :1], ONES[:, 0], ONES[:, :1].double())
CLASSES = floats(ONES, ONES[:, :1], torch.ones(3, 3), ONES.double(), ONES.sum())
CONCENTRATIONS = one_of([CLASSES, Argument(None, [1, LOG[:3], (4, *LOG[1:])]), TOTAL])
MEMBER = one_of([Argument([], [None, [LOG]]), shape((2, 3), (2, 4)), integer(2, -1, 1, 3)])
BINDINGS = {op.name: elementwise(op) for op in OPS} | {
    "run_members": [
        Argument("normal_rsample_and_log_prob", [None, "", "noise", "normal_log_prob"]),
        arguments_of_op(4),
        one_of([MEMBER, MEMBER]),
        DTYPE,
        Argument(None, [0, "cpu", [KEY.right], [ONES, torch.ones(4)]]),
    ],
    "all_inside": [one_of([floats(ONES)]), one_of([integer(0, -1, 6)])],
    "draw_key": [Argument([ONES], [None, ONES.sum(), [1.5], [ONES.to("meta")]]), GENERATOR],
    "noise": [KEY, shape((2, 3)), FLAG, integer(0, -1, 2)],
    "noise_runs": [
        KEY,
        tensor(torch.tensor([0, 7]), torch.tensor([-1]), torch.tensor([2**62]), torch.ones(2)),
        integer(3, -1, 2**62),
        FLAG,
        integer(0, -1, 2),
    ],
    "relative_logs": [KEY, tensor(ONES, ONES.half(), ONES.long())],
    "gamma_slopes": [
        tensor(ONES, ONES.half(), ONES.long()),
        *[tensor(ONES, ONES.long(), torch.ones(7))] * 2,
    ],
    "dirichlet_draw": [CONCENTRATIONS, CLASSES, CLASSES, DTYPE, FLAG, Argument(True, ["a"])],
    "dirichlet_log_prob": [CONCENTRATIONS, CLASSES, Argument(0.0, [None, "a"])],
    "dirichlet_kl": [CONCENTRATIONS] * 2,
    "philox_words": [KEY, integer(64, -64, 63, 2**62)],
    "rows_are_valid": [ROWS, FLAG],
    "classes_are_valid": [tensor(torch.tensor([0, 2]), ONES), integer(3, 0, -1)],
    "score_classes": [ROWS, SCORE, VALUE, OPTIONS],
    "scores_forward": [ROWS, SCORE, VALUE, OPTIONS],
    "scores_backward": [
        *(ROWS, SCORE, VALUE, OPTIONS, tensor(ONES.double())),
        *[without(UPSTREAM, None)] * 2,
    ],
    "draw_classes": [ROWS, DRAW, BATCH, GENERATOR, OPTIONS],
    "classes_of_key": [KEY, ROWS, DRAW, BATCH, OPTIONS],
    "classes_at": [
        ROWS,
        without(DRAW, 0),
        tensor(torch.full((4, 2), 0.5), torch.ones(3), torch.ones(())),
    ],
    "categorical_kl": [ROWS, SIDE, OTHER_ROWS, SIDE, FLAG],
    "kl_forward": [ROWS, SIDE, OTHER_ROWS, SIDE],
    "kl_backward": [
        *(ROWS, SIDE, OTHER_ROWS, SIDE, tensor(torch.ones(16).double()), UPSTREAM),
        one_of([FLAG, FLAG]),
    ],
    "pack_mask": [tensor(ONES.bool(), ONES, ONES.byte(), torch.tensor(True), ONES.bool()[:, :0])],
    "pack_classes": [tensor(ONES.long(), ONES, torch.tensor(0)), integer(3, 0, -1, 2**63 - 1)],
    "filter_classes": [ROWS, OPTIONS, numbers(), numbers(), numbers()],
    "mixture_log_prob": [floats(ONES, ONES[:1], ONES.half(), ONES.double(), ONES.sum())] * 2,
    "softmax": SOFTMAX,
    "softmax_forward": SOFTMAX,
    "softmax_backward": [
        *(ROWS, numbers(), floats(ONES, ONES[:1], ONES[0], ONES.double())),
        *(*SOFTMAX[3:], FLAG),
    ],
    "draw_counts": [ROWS, FLAG, TOTALS, GENERATOR],
    "counts_of_key": [KEY, ROWS, FLAG, TOTALS],
    "counts_log_prob": [ROWS, FLAG, floats(ONES, ONES[:1], ONES[:, :2], ONES[0])],
}


@pytest.fixture
def kernels(native):
    return _backend.extension()


def test_the_table_has_every_binding(kernels):
    functions = {name for name, each in vars(kernels).items() if callable(each)}
    assert functions == {*BINDINGS, "serves", "set_fallback"}


@pytest.mark.parametrize("name", BINDINGS)
def test_a_wrong_argument_raises(kernels, name):
    binding, arguments = getattr(kernels, name), one_of(BINDINGS[name])
    binding(*arguments.right)
    accepted = []
    for wrong in arguments.wrong[1:]:
        try:
            binding(*wrong)
        except REFUSALS:
            continue
        changed = (x for x, right in zip(wrong, arguments.right, strict=True) if x is not right)
        accepted.append(next(changed))
    assert not accepted


def test_only_an_ordinary_tensor_is_served(kernels):
    assert all(kernels.serves(ONES.to(dtype)) for dtype in DTYPES)
    for wrong in (None, 1.5, ONES.numpy(), ONES.to("meta"), ONES.to_sparse(), ONES[(None,) * 30]):
        assert not kernels.serves(ONES, wrong)


def test_the_fallback_must_be_callable(kernels):
    with pytest.raises(TypeError):
        kernels.set_fallback(None)
