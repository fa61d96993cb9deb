"""The scores of a linear layer's logits, which are made a chunk of classes at a time.

A chunk is a part of the rows, as a rank's shard is. Forward joins the chunks' masses, and backward
makes each chunk again. Chunks of classes write each row of the weight's gradient once, where chunks
of tokens would add to all of it every time.
"""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from torchreparam._ops.engine.devices import widest_dtype
from torchreparam._ops.engine.fallback import are_untransformed, gradients_by, needs_formula
from torchreparam._ops.engine.library import can_call_ops, library
from torchreparam._ops.rows import categorical, passes
from torchreparam._ops.rows.kept import likeliest
from torchreparam._ops.rows.part import Mass, Part
from torchreparam._ops.rows.request import ENTROPY, LOG_PROB
from torchreparam._ops.rows.row import Rows

# A chunk has this share of the logits' bytes, within bounds on its elements: a smaller product is
# slow, and a larger one is no faster.
_SHARE, _LEAST, _MOST = 1 / 16, 2**20, 2**27
_ALIGNMENT = 256


class Layer(NamedTuple):
    """What is to be scored. The ops take these fields, in this order, with a flat batch."""

    hidden: Tensor
    weight: Tensor
    bias: Tensor | None
    #: Of the logits, or with a `softcap` of their tanh. Its shape is (*batch, 1), or (1,).
    scale: Tensor | None
    value: Tensor
    #: Bools. A row that does not count is not read, and its results mean nothing.
    counts: Tensor | None
    softcap: float | None
    #: That of the matrix products.
    dtype: torch.dtype

    @property
    def working(self) -> torch.dtype:
        return torch.promote_types(self.dtype, torch.float32)

    def capped(self, logits: Tensor) -> Tensor:
        """In place, if they are in the working dtype."""
        if self.softcap is None:
            return logits
        return logits.to(self.working).div_(self.softcap).tanh_()


def scores(layer: Layer, finds_likeliest: bool) -> list[Tensor]:
    """The log-probs, the entropies, and if asked each row's first class in rank order."""
    tensors = [each for each in layer if isinstance(each, Tensor)]
    if not (are_untransformed(tensors) and all(can_call_ops(each) for each in tensors)):
        return _whole(layer, finds_likeliest)
    batch, scale, counts = layer.value.shape, layer.scale, layer.counts
    count = layer.value.numel()
    if scale is not None and scale.dim() > 1:
        scale = scale.expand(*batch, 1).reshape(count, 1)
    found = torch.ops.torchreparam.linear_scores(
        layer.hidden.reshape(count, layer.hidden.shape[-1]),
        *(layer.weight, layer.bias, scale, layer.value.reshape(count)),
        *(None if counts is None else counts.reshape(count), layer.softcap, layer.dtype),
        finds_likeliest,
    )
    return [each.view(batch) for each in found[: 3 if finds_likeliest else 2]]


def _whole(layer: Layer, finds_likeliest: bool = False) -> list[Tensor]:
    """With no chunks, for higher derivatives and for what can't call an op of ours."""
    hidden, bias, dtype = layer.hidden.to(layer.dtype), layer.bias, layer.dtype
    if layer.counts is not None:
        hidden = torch.where(layer.counts.unsqueeze(-1), hidden, 0.0)
    logits = functional.linear(
        hidden, layer.weight.to(dtype), bias if bias is None else bias.to(dtype)
    )
    first = [likeliest(Rows(logits, True))] if finds_likeliest else []
    if layer.softcap is not None:
        logits = (logits.to(layer.working) / layer.softcap).tanh()
    rows = Rows(logits, True, layer.scale, dtype=layer.working)
    return [*categorical.score(rows, LOG_PROB | ENTROPY, layer.value), *first]


class _Chunks:
    """The rows that count, and the chunks of their logits, which all lie in one buffer."""

    def __init__(self, layer: Layer) -> None:
        self.layer, self.rows, hidden = layer, None, layer.hidden
        if layer.counts is not None:
            if hidden.is_cuda and torch.cuda.is_current_stream_capturing():  # no shape may vary
                hidden = torch.where(layer.counts.unsqueeze(-1), hidden, 0.0)
            else:
                self.rows = layer.counts.nonzero().squeeze(-1)
        self.hidden = self.counted(hidden).to(layer.dtype).contiguous()
        self.picks = self.counted(layer.value).unsqueeze(-1)
        scale = layer.scale
        self.scale: Any = (
            1.0 if scale is None else scale if scale.dim() == 1 else self.counted(scale)
        )

    def counted(self, tensor: Tensor) -> Tensor:
        return tensor if self.rows is None else tensor[self.rows]

    def spread(self, tensor: Tensor) -> Tensor:
        """The other way, with zeros."""
        if self.rows is None:
            return tensor
        zeros = tensor.new_zeros((len(self.layer.value), *tensor.shape[1:]))
        return zeros.index_copy_(0, self.rows, tensor)

    def __iter__(self) -> Iterator[tuple[slice, Tensor, Tensor]]:
        """The classes of each chunk, their weights, and their logits before any cap."""
        layer, hidden, classes = self.layer, self.hidden, len(self.layer.weight)
        step = self._classes_at_a_time()
        buffer = hidden.new_empty(len(hidden) * min(step, classes))
        for start in range(0, classes, step):
            span = slice(start, start + step)
            weight = layer.weight[span].to(layer.dtype)
            logits = buffer[: len(hidden) * len(weight)].view(len(hidden), len(weight))
            if layer.bias is None:
                torch.mm(hidden, weight.T, out=logits)
            else:
                torch.addmm(layer.bias[span].to(layer.dtype), hidden, weight.T, out=logits)
            yield span, weight, logits

    def _classes_at_a_time(self) -> int:
        layer, rows = self.layer, max(len(self.hidden), 1)
        widening = 1 if layer.softcap is None else layer.working.itemsize // layer.dtype.itemsize
        elements = min(max(int(rows * len(layer.weight) * _SHARE / widening), _LEAST), _MOST)
        if layer.weight.dtype != layer.dtype:  # a chunk of the weight is copied too
            rows = max(rows, layer.weight.shape[1])
        return max(elements // rows // _ALIGNMENT, 1) * _ALIGNMENT


def _forward(*given: Any) -> tuple[Tensor, ...]:
    """As `scores`, with an empty tensor for what is not asked. Then the rows' masses."""
    layer, finds_likeliest = Layer(*given[:-1]), given[-1]
    chunks = _Chunks(layer)
    masses, entries, leaders = [], [], []
    for span, _, logits in chunks:
        if finds_likeliest:
            largest, index = logits.max(-1)
            leaders.append((largest, index + span.start))
        part = Part(layer.capped(logits), chunks.scale, None)
        masses.append(passes.mass_of(part, with_moment=True))
        entries.append(passes.own_entries(part, chunks.picks - span.start))
        mass, _ = part.joined(Mass.unpacked(torch.stack(masses)))
        masses, entries = [torch.cat(mass, -1)], [torch.stack(entries).sum(0)]
    log_prob = part.scaled(entries[0] - mass.reference) - mass.log_total()
    first = layer.value.new_empty(0)
    if finds_likeliest:
        largest, index = (torch.stack(each) for each in zip(*leaders, strict=True))
        first = chunks.spread(index.gather(0, largest.argmax(0, keepdim=True))[0])
    results = [each[:, 0].to(layer.working, copy=True) for each in (log_prob, mass.entropy())]
    return *map(chunks.spread, results), first, chunks.spread(masses[0])


def _backward(*given: Any) -> tuple[Tensor, ...]:
    """The gradients of the layer's first four fields. One that is not needed is empty."""
    layer, (masses, *upstream, needed) = Layer(*given[:-4]), given[-4:]
    chunks = _Chunks(layer)
    mass, hidden = Mass.unpacked(chunks.counted(masses)), chunks.hidden
    upstream = [chunks.counted(each).unsqueeze(-1) for each in upstream]
    of_hidden = hidden.new_zeros(hidden.shape if needed[0] else 0, dtype=layer.working)
    _, of_weight, of_bias, _ = _like_fields(layer, [False, *needed[1:3], False])
    of_scale = torch.zeros_like(chunks.scale) if needed[3] else hidden.new_empty(0)

    for span, weight, logits in chunks:
        part = Part(layer.capped(logits), chunks.scale, None)
        gradient, to_scale = passes.gradient_of_scores(
            part, mass, chunks.picks - span.start, upstream, [any(needed[:3]), needed[3]]
        )
        if to_scale is not None:
            of_scale += to_scale
        if gradient is None:
            continue
        if layer.softcap is not None:
            torch.ops.aten.tanh_backward.grad_input(gradient, part.logits, grad_input=gradient)
            gradient = torch.div(gradient, layer.softcap, out=logits)
        if needed[0]:
            _add_product(of_hidden, gradient, weight)
        if needed[1]:
            _write_product(of_weight[span], gradient.T, hidden)
        if needed[2]:
            of_bias[span] = gradient.sum(0)
        del part, gradient  # before the next chunk's are made

    of_hidden = chunks.spread(of_hidden) if needed[0] else of_hidden
    of_scale = chunks.spread(of_scale) if of_scale.dim() > 1 else of_scale
    return of_hidden.to(layer.hidden.dtype), of_weight, of_bias, of_scale.contiguous()


def _add_product(total: Tensor, left: Tensor, right: Tensor) -> None:
    """The total of half-precision products is kept in float32."""
    if total.dtype == left.dtype:
        total.addmm_(left, right)
    else:
        total += _product(left, right)


def _write_product(target: Tensor, left: Tensor, right: Tensor) -> None:
    if target.dtype == left.dtype:
        torch.mm(left, right, out=target)
    else:
        target.copy_(_product(left, right))


def _product(left: Tensor, right: Tensor) -> Tensor:
    """Autocast leaves alone an op that is given its output."""
    return torch.mm(left, right, out=left.new_empty((len(left), right.shape[1])))


def _like_fields(layer: Layer, needed: Sequence[bool]) -> list[Tensor]:
    pairs: Any = zip(layer[:4], needed, strict=True)
    return [x.new_empty(x.shape) if need else layer.hidden.new_empty(0) for x, need in pairs]


def _meta_forward(*given: Any) -> tuple[Tensor, ...]:
    layer = Layer(*given[:-1])
    value = layer.value
    return (
        *(value.new_empty(value.shape, dtype=layer.working) for _ in range(2)),
        value.new_empty(value.shape if given[-1] else 0),
        value.new_empty((*value.shape, 3), dtype=widest_dtype(value)),
    )


def _meta_backward(*given: Any) -> tuple[Tensor, ...]:
    return tuple(_like_fields(Layer(*given[:-4]), given[-1]))


def _save(ctx: Any, inputs: Sequence[Any], output: Sequence[Tensor]) -> None:
    ctx.constants = inputs[6:8]
    ctx.save_for_backward(*inputs[:6], output[-1])
    ctx.mark_non_differentiable(*output[2:])


def _differentiate(ctx: Any, *gradients: Tensor) -> tuple[Tensor | None, ...]:
    *tensors, masses = ctx.saved_tensors
    layer, needed, upstream = Layer(*tensors, *ctx.constants), ctx.needs_input_grad, gradients[:2]
    if needs_formula(upstream):

        def formula(*fields: Any) -> list[Tensor]:
            return _whole(Layer(*fields, *ctx.constants))

        return *gradients_by(formula, tensors, needed, upstream), None, None, None
    found = torch.ops.torchreparam.linear_scores_backward(*layer, masses, *upstream, needed[:4])
    return *[each if needed[at] else None for at, each in enumerate(found)], *[None] * 5


def _define(name: str, others: str, run: Any, meta: Any) -> None:
    library.define(
        f"{name}(Tensor hidden, Tensor weight, Tensor? bias, Tensor? scale, Tensor value, "
        f"Tensor? counts, float? softcap, ScalarType dtype, {others})"
        " -> (Tensor, Tensor, Tensor, Tensor)",
        tags=(torch.Tag.pt2_compliant_tag,),
    )
    library.impl(name, run, "CompositeExplicitAutograd")
    library.impl(name, meta, "Meta")


_define("linear_scores", "bool finds_likeliest", _forward, _meta_forward)
_define(
    "linear_scores_backward",
    "Tensor masses, Tensor of_log_prob, Tensor of_entropy, bool[4] needed",
    _backward,
    _meta_backward,
)
torch.library.register_autograd(
    "torchreparam::linear_scores", _differentiate, setup_context=_save, lib=library
)
