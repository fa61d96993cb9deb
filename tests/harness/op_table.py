"""The table of elementwise ops that test_ops.py runs, made from the table of families."""

import dataclasses
import itertools
from collections.abc import Callable
from dataclasses import dataclass

import torch
from family_table import DISCRETE_FAMILIES, FAMILIES, Family
from form_table import form_of, make_argument
from torch import distributions as td

import torchreparam as tr


@dataclass(frozen=True)
class Row:
    family: Family
    op: str
    #: One letter of `form_table.RANGES` for each argument.
    kinds: str
    #: (sample_shape, *distributions, *values) -> outputs.
    call: Callable
    #: (noise, *arguments) -> outputs, from torch's own classes, with scales as scales.
    reference: Callable
    #: How many of the arguments each distribution takes. Any that are left are values.
    counts: tuple
    draws: bool = False
    #: The op stops a gradient on purpose, so finite differences don't apply.
    detaches: bool = False
    #: The last output is summed over the last dimension, if the arguments have one.
    sums: bool = False
    #: The log-prob's gradient goes by way of the draw, and so is rounded to the draw's dtype.
    through_draw: bool = False
    #: As `reference`, for a term that one autograd node adds and another takes away.
    cancelled: Callable | None = None

    @property
    def name(self):
        return f"{'summed_' * self.sums}{self.family.name}_{self.op}"

    def forms(self, form):
        """That of each argument. `form` is one of `form_table.FORMS`, or a pair for p and q."""
        first, last = (form, form) if isinstance(form, str) else form
        return [first] * self.counts[0] + [last] * (len(self.kinds) - self.counts[0])

    def arguments(self, form, shapes, dtype):
        """It goes round the shapes again if they are too few."""
        described = zip(self.kinds, self.forms(form), itertools.cycle(shapes))
        return [make_argument(*each, dtype) for each in described]

    def by_hand(self, form, arguments):
        described = zip(self.kinds, self.forms(form), arguments, strict=True)
        return [form_of(kind, own).by_hand(raw) for kind, own, raw in described]

    @property
    def has_latents(self):
        return self.draws and self.family.noise is None

    def ours(self, form, sample_shape, *arguments):
        return self.call(sample_shape, *self.built(form, arguments))

    def built(self, form, arguments):
        """The distributions, and then the values."""
        made, start, family = [], 0, self.family
        for count in self.counts:
            raws, kinds = (each[start : start + count] for each in (arguments, self.kinds))
            made.append(family.ours(**family.keywords(self.forms(form)[start], raws, kinds)))
            start += count
        if self.sums:
            shape = torch.broadcast_shapes(*(each.shape for each in arguments))
            made = [each if each.batch_shape == shape else each.expand(shape) for each in made]
            made = [tr.Independent(each, min(len(shape), 1)) for each in made]
        return *made, *arguments[start:]


def _drawn_then_scored(shape, q):
    value = q.sample(shape)
    return value, q.log_prob(value.clone())


def rows_of(family):
    def row(op, call, reference, is_free=False, sides=1, value="", **options):
        kinds = family.wider.get(op, family.free if is_free else family.kinds)
        counts = (len(kinds),) * sides
        return Row(family, op, kinds * sides + value, call, reference, counts, **options)

    def drawn(through_value, through_parameters, outputs=slice(None)):
        def reference(noise, *parameters):
            live = [
                each if torch.is_tensor(each) else noise.new_tensor(each)
                for each in family.completed(parameters)
            ]
            still = [each.detach() for each in live]
            drawn_at, scored_at = (
                live if each else still for each in (through_value, through_parameters)
            )
            value = family.draw(noise, *drawn_at)
            if family.score:
                return (value, family.score(noise, drawn_at, scored_at))[outputs]
            return (value, family.exact(*scored_at).log_prob(value))[outputs]

        return reference

    def kl(noise, *both):
        halves = both[: len(both) // 2], both[len(both) // 2 :]
        return (td.kl_divergence(*(family.exact(*family.completed(each)) for each in halves)),)

    yield row(
        "rsample",
        lambda shape, q: (q.rsample(shape),),
        lambda *arguments: (family.draw(*arguments),),
        draws=True,
    )
    yield row(
        "rsample_and_log_prob",
        lambda shape, q: q.rsample_and_log_prob(shape),
        drawn(True, True),
        draws=True,
    )
    yield row(
        "sample_and_log_prob",
        lambda shape, q: q.sample_and_log_prob(shape),
        drawn(False, True),
        draws=True,
        detaches=True,
    )
    if family.discrete_ops:
        yield row("sample", _drawn_then_scored, drawn(False, True), draws=True, detaches=True)
    yield row(
        "path_only",
        lambda shape, q: q.rsample_and_log_prob(shape, path_only=True),
        drawn(True, False),
        draws=True,
        detaches=True,
        through_draw=True,
    )
    yield row(
        "log_prob",
        lambda shape, q, value: (q.log_prob(value),),
        lambda noise, *arguments: (family.exact(*arguments[:-1]).log_prob(arguments[-1]),),
        value=family.value,
    )
    if hasattr(family.ours, "log_rsample"):
        yield row(
            "log_rsample",
            lambda shape, q: (q.log_rsample(shape),),
            lambda *arguments: (family.draw(*arguments).log(),),
            draws=True,
        )
    for op, (kind, reference) in family.tails.items():
        yield row(
            op,
            lambda shape, q, value, op=op: (getattr(q, op)(value),),
            lambda noise, *arguments, reference=reference: (reference(*arguments),),
            value=kind,
        )
    if family.has_kl:
        yield row("kl", lambda shape, p, q: (tr.kl_divergence(p, q),), kl, is_free=True, sides=2)
    if family.has_entropy:
        yield row(
            "entropy",
            lambda shape, q: (q.entropy(),),
            lambda noise, *parameters: (family.exact(*parameters).entropy(),),
        )
    if family.knows_its_draws:
        yield row(
            "own_log_prob",
            lambda shape, q: (q.log_prob(q.rsample(shape)),),
            drawn(True, True, slice(1, None)),
            is_free=True,  # With a bound that is learned, another op stands in.
            draws=True,
            cancelled=drawn(False, True, slice(1, None)),
        )


ROWS = [row for family in FAMILIES for row in rows_of(family)]
ROWS += [
    dataclasses.replace(row, sums=True) for row in ROWS if not row.op.endswith(("rsample", "cdf"))
]
# A parameter's form changes nothing in a sum, so the first of these families has those rows.
ROWS += [
    dataclasses.replace(row, sums=sums)
    for family in DISCRETE_FAMILIES
    for row in rows_of(family)
    for sums in ((False, True) if family is DISCRETE_FAMILIES[0] else (False,))
    if row.op in family.discrete_ops
]
