"""What is left out of the loss has a gradient of 0, whatever it holds, in every mode.

A case has a batch of arguments, whose first few are ordinary and whose rest are hostile. The loss
takes the ordinary ones alone, so its derivatives must be those of a batch with no hostile one.
"""

import itertools
import math
from collections.abc import Callable
from typing import NamedTuple

import pytest
import torch
from family_table import FAMILIES
from form_table import SCALES, make_argument
from op_table import ROWS as OP_ROWS
from torch import distributions as td
from torch import func
from torch.testing import assert_close

import torchreparam as tr

pytestmark = pytest.mark.usefixtures("backend")
INF, NAN = math.inf, math.nan
KEPT, CLASSES = 2, 3
REALS = [NAN, INF, -INF, 0.0, -1.0, 1.0, 7.0, 1e20, -1e30, 3e38, 1e-40, 200.0, -200.0]
ROWS = {
    "logits": [[-INF] * 3, [NAN, 0, 0], [INF, 0, 0], [0, -INF, -INF], [3e38, -3e38, 0]],
    "probs": [[0, 0, 0], [NAN, 1, 1], [INF, 1, 1], [1, 0, 0], [3e38, 1e-40, 3e38]],
    "counts": [[NAN, 1, 1], [INF, 0, 0], [-1, 2, 3], [0, 0, 0]],
}


class Case(NamedTuple):
    #: (*arguments) -> outputs, each with the batch for its first dimension.
    call: Callable
    #: For each argument, a letter of `form_table.RANGES` or a key of ROWS.
    kinds: tuple[str, ...]
    form: str = "scale"


def normal(form, loc, spread):
    return tr.Normal(loc, **{form: spread})


def classes(form, rows):
    return tr.Categorical(**{form: rows})


def counts(form, rows):
    return tr.Multinomial(4, **{form: rows})


def picks(rows):
    """Ten for each row, which is enough for their gradients to be summed in float64."""
    return torch.arange(10).remainder(CLASSES).view(10, *[1] * (rows.dim() - 1))


def elementwise_cases(form):
    for row in OP_ROWS:
        if row.family.discrete_ops and (row.draws or form != "scale"):
            continue  # Its draw refuses a hostile parameter, and it takes no form.
        if not row.sums and row.op != "own_log_prob":  # Only eager mode knows a draw.
            yield row.name, Case(lambda *a, row=row: row.ours(form, (), *a), tuple(row.kinds), form)
    (kl,) = (row for row in OP_ROWS if row.name == "normal_kl")
    mixed = form, "scale" if form == "log_scale" else "log_scale"
    yield "mixed_kl", Case(lambda *a: kl.ours(mixed, (), *a), tuple(kl.kinds))

    def summed(loc, spread, value):
        q = normal(form, loc[..., None].expand(*loc.shape, 2), spread[..., None])
        return [tr.Independent(q, 1).log_prob(torch.stack([value, -value], -1))]

    yield "summed_log_prob", Case(summed, ("r", "s", "r"), form)


def row_cases(form):
    def both(rows):
        log_prob, entropy = classes(form, rows).log_prob_and_entropy(picks(rows))
        return log_prob.movedim(0, -1), entropy

    def kl(other):
        return lambda p, q: [tr.kl_divergence(classes(form, p), classes(other, q))]

    yield "class_log_prob", Case(lambda x: [classes(form, x).log_prob(torch.tensor(1))], (form,))
    yield "class_entropy", Case(lambda x: [classes(form, x).entropy()], (form,))
    yield "class_log_prob_and_entropy", Case(both, (form,))
    for other in ("logits", "probs"):
        yield f"class_kl_to_{other}", Case(kl(other), (form, other))

    def mixed(rows):
        q = tr.OneHotCategorical(**{form: rows}, unimix=0.1)
        return q.log_prob(torch.eye(CLASSES)[1]), q.entropy()

    yield "mixed_scores", Case(mixed, (form,))
    yield "counts_log_prob", Case(lambda x, n: [counts(form, x).log_prob(n)], (form, "counts"))
    yield "counts_entropy", Case(lambda x: [counts(form, x).entropy()], (form,))


CASES = {
    f"{name}-{form}": case
    for cases, forms in (
        (elementwise_cases, ("scale", "log_scale")),
        (row_cases, ("logits", "probs")),
    )
    for form in forms
    for name, case in cases(form)
}
every_case = pytest.mark.parametrize("name", CASES)


@pytest.fixture(autouse=True)
def no_validation(fresh_globals):
    td.Distribution.set_default_validate_args(False)


def ordinary(kind, form, size):
    if kind in ROWS:
        return torch.randint(1, 4, (size, CLASSES)) / (1 if kind == "counts" else 2)
    return make_argument(kind, form, (size,), torch.float32)


def scales_of(case):
    return [at for at, kind in enumerate(case.kinds) if kind in SCALES]


def batches(case, name):
    """A batch with hostile values in each argument in turn and in all at once, and one without."""
    specials = [ROWS.get(kind, REALS) for kind in case.kinds]
    if "sample_and_log_prob-scale" in name and "rsample" not in name:
        for at in scales_of(case):
            specials[at] = [each for each in REALS if each >= 0]  # a draw refuses the others
    changes = [{at: each} for at, values in enumerate(specials) for each in values]
    changes += [dict(enumerate(each)) for each in zip(*specials, strict=False)]
    clean = [ordinary(kind, case.form, KEPT + len(changes)) for kind in case.kinds]
    hostile = [each.clone() for each in clean]
    for position, change in enumerate(changes, KEPT):
        for at, value in change.items():
            hostile[at][position] = torch.tensor(value)
    return hostile, clean


def loss_of(call):
    def loss(*arguments):
        return sum(each[:KEPT].sin().sum() for each in call(*arguments))

    return loss


def leaves(arguments):
    return [each.clone().requires_grad_() for each in arguments]


def gradients(loss, arguments, **options):
    return torch.autograd.grad(loss, arguments, materialize_grads=True, **options)


def eager(loss, arguments):
    arguments = leaves(arguments)
    return gradients(loss(*arguments), arguments)


def twice(loss, arguments):
    arguments = leaves(arguments)
    first = gradients(loss(*arguments), arguments, create_graph=True)
    return *first, *gradients(sum((each + 1).square().sum() for each in first), arguments)


def hessian_product(loss, arguments):
    """This one differentiates to an upstream gradient of zeros."""
    ones = tuple(torch.ones_like(each) for each in arguments)
    return torch.autograd.functional.hvp(loss, tuple(arguments), ones)[1]


def func_grad(loss, arguments):
    return func.grad(loss, tuple(range(len(arguments))))(*arguments)


def slope(function, arguments):
    return func.jvp(
        function,
        tuple(arguments),
        tuple(each.nan_to_num(1, 1, 1).clamp(-1, 1) for each in arguments),
    )[1]


def forward_over_reverse(loss, arguments):
    return slope(lambda *moved: func_grad(loss, moved), arguments)


def reverse_over_forward(loss, arguments):
    return func_grad(lambda *moved: slope(loss, moved), arguments)


def compiled(loss, arguments, compiler="aot_eager"):
    torch.compiler.reset()
    options = {"options": {"fallback_random": True}} if compiler == "inductor" else {}
    return eager(torch.compile(loss, fullgraph=True, backend=compiler, **options), arguments)


def inductor(loss, arguments):
    return compiled(loss, arguments, "inductor")


def compiled_func_grad(loss, arguments):
    torch.compiler.reset()
    return torch.compile(func_grad, fullgraph=True, backend="aot_eager")(loss, arguments)


def seeded(function, *arguments):
    torch.manual_seed(1)
    return function(*arguments)


def check(name, mode, reference):
    case = CASES[name]
    hostile, clean = batches(case, name)
    found = seeded(mode, loss_of(case.call), hostile)
    assert all(each[KEPT:].eq(0).all() for each in found)
    assert_close(found, seeded(reference, loss_of(case.call), clean), rtol=1e-4, atol=1e-5)


@every_case
@pytest.mark.parametrize(
    "mode", [eager, twice, hessian_product, func_grad, forward_over_reverse, reverse_over_forward]
)
def test_what_is_left_out_has_no_gradient_and_the_rest_has_its_own(name, mode):
    check(name, mode, mode)


COMPILED = [
    "normal_log_prob-scale",
    "tanh_normal_rsample_and_log_prob-log_scale",
    "class_kl_to_probs-logits",
]


@pytest.mark.parametrize(
    ("name", "mode"),
    [
        pytest.param(name, mode, marks=[] if name in COMPILED and quick else pytest.mark.slow)
        for name in CASES
        for mode, quick in (
            (compiled, True),
            (compiled_func_grad, name == COMPILED[0]),
            (inductor, False),
        )
        if mode is compiled or name in COMPILED
    ],
)
def test_nor_has_it_in_compiled_code(name, mode):
    check(name, mode, eager)


@pytest.mark.parametrize("name", [name for name, case in CASES.items() if len(case.kinds) > 1])
@pytest.mark.parametrize("by", ["broadcast", "vmap"])
def test_it_adds_nothing_to_a_parameter_that_the_batch_shares(name, by):
    case = CASES[name]
    hostile, clean = batches(case, name)
    for at in range(len(clean)):
        dims = tuple(None if each == at else 0 for each in range(len(clean)))
        call = func.vmap(case.call, dims, randomness="different") if by == "vmap" else case.call
        found, expected = (
            seeded(eager, loss_of(call), [*each[:at], clean[at][0], *each[at + 1 :]])
            for each in (hostile, clean)
        )
        assert_close(found, expected, rtol=1e-4, atol=1e-5)


# No argument is in the derivatives of these.
LINEAR = [
    f"{family.name}_entropy-log_scale"
    for family in FAMILIES
    if family.noise is not None and not family.bounds
] + [
    f"{family.name}_{op}"
    for family in FAMILIES
    if family.is_location_scale
    for op in ("rsample-scale", "rsample_and_log_prob-log_scale")
]


@pytest.mark.parametrize("name", [name for name in CASES if name not in LINEAR])
@pytest.mark.parametrize("mode", [eager, twice, func_grad])
def test_a_nan_that_is_used_shows_in_the_gradient(name, mode):
    case = CASES[name]
    _, arguments = batches(case, name)
    for each in arguments:
        each[0] = NAN
    if "sample_and_log_prob-scale" in name and "rsample" not in name:
        for at in scales_of(case):
            arguments[at][0] = 0.0  # a draw refuses a scale of NaN
    found = mode(lambda *given: case.call(*given)[-1].sum(), arguments)[-len(arguments) :]
    assert not all(each[0].isfinite().all() for each in found)
    assert all(each[1:].isfinite().all() for each in found)


@pytest.mark.parametrize("mode", [eager, func_grad, compiled])
def test_missing_data_is_left_out_by_where(mode):
    data = torch.tensor([1.0, NAN])

    def loss(loc, scale):
        return torch.where(data.isnan(), 0, tr.Normal(loc, scale).log_prob(data)).sum()

    found = mode(loss, [torch.tensor(0.0), torch.tensor(2.0)])
    assert_close(torch.stack(found), torch.tensor([1 / 4, (1 / 4 - 1) / 2]))


@pytest.mark.parametrize("mode", [eager, func_grad, compiled])
def test_a_draw_may_be_used_while_its_log_prob_is_left_out(mode):
    def loss(loc, scale):
        value, log_prob = tr.Normal(loc, scale).rsample_and_log_prob()
        return value.sum() + log_prob[0]

    loc, scale = torch.zeros(2), torch.tensor([2.0, 0.0])
    noise = seeded(tr.Normal(loc, 1.0).sample)
    assert_close(seeded(mode, loss, [loc, scale]), (torch.ones(2), noise - torch.tensor([0.5, 0])))


@pytest.mark.parametrize("mode", [eager, twice, func_grad])
@pytest.mark.parametrize("draw", ["class", "counts", "with replacement", "without replacement"])
def test_a_row_that_is_drawn_from_may_be_left_out_however_extreme(draw, mode):
    def call(weights):
        if draw in ("class", "counts"):
            return (classes if draw == "class" else counts)("probs", weights).sample_and_log_prob()[
                1:
            ]
        return tr.multinomial(weights, 2, draw == "with replacement")[1:]

    extreme = [[3e38, 1e-40, 3e38], [1e-44, 1e-44, 0], [1, 1e-44, 0]]
    clean = ordinary("probs", None, KEPT + len(extreme))
    hostile = torch.cat([clean[:KEPT], torch.tensor(extreme)])
    found = seeded(mode, loss_of(call), [hostile])
    assert all(each[KEPT:].eq(0).all() and each.isfinite().all() for each in found)
    assert found[0][:KEPT].ne(0).any()


def test_an_upstream_gradient_that_happens_to_be_0_keeps_its_derivatives():
    """The loss is at its minimum, beside an element that is left out."""
    data = torch.tensor([1.0, NAN], dtype=torch.float64)

    def loss(family, loc):
        log_prob = family(loc, 1.0).log_prob(data if family is tr.Normal else data[:1])[0]
        return (log_prob - log_prob.detach()).square() + (log_prob - log_prob.detach()) ** 3

    for outer, inner in itertools.product((func.jacrev, func.jacfwd), repeat=2):
        ours, theirs = (
            [
                order(func.grad(lambda loc, family=family: loss(family, loc)))(data.new_tensor(3))
                for order in (inner, lambda f, outer=outer, inner=inner: outer(inner(f)))
            ]
            for family in (tr.Normal, td.Normal)
        )
        assert_close(ours, theirs)
        assert ours[0] == 8


def test_a_constant_draw_stays_constant_and_functionalize_still_works():
    loc = torch.tensor([0.0, INF], requires_grad=True)
    value, log_prob = func.vmap(
        lambda x: tr.Normal(x, 1.0).sample_and_log_prob(), randomness="same"
    )(loc)
    assert (value.requires_grad, log_prob.requires_grad) == (False, True)
    score = func.functionalize(func.grad(lambda x: tr.Normal(x, 1.0).log_prob(torch.ones(2))[0]))
    assert score(loc).tolist() == [1, 0]
