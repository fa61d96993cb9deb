"""A Joint's draws, log-prob, entropy and KL, from its current members: one call for each batch."""

from collections.abc import Mapping, Sequence
from itertools import chain
from typing import Any

import torch
from torch import Tensor
from torch import distributions as td

from torchreparam._frame.arguments import as_shape, broadcasts_to
from torchreparam._frame.elementwise import Elementwise
from torchreparam._frame.kl import kl_call, summed_kl
from torchreparam._frame.lacking import advising, lacks
from torchreparam._frame.noise import Noise, chosen_noise
from torchreparam._frame.own_draws import can_remember, may_be_draw, remember
from torchreparam._frame.protocol import distribution_of, draw, sum_events
from torchreparam._frame.sampling import DrawRequest
from torchreparam._ops.engine import validate
from torchreparam._ops.engine.devices import together, working_dtype
from torchreparam._ops.engine.elementwise import Call, Op
from torchreparam._ops.engine.noise import leader
from torchreparam.distributions._independent import unwrapped
from torchreparam.nn._members import Kind, Parts, as_distribution, bare, naming, shape_of


def drawn(members: Mapping[Any, Any], asked: DrawRequest) -> tuple[dict[Any, Tensor], Any]:
    """The values by key, and their total log-prob or else None."""
    method, is_scored, sizes, generator, noise, path_only = asked
    sample_shape = as_shape("sample_shape", sizes)
    randomness = {} if noise is None else _noises(members, noise, sample_shape, generator)
    groups: dict[Kind, dict[Any, Parts]] = {}
    values, terms = {}, []
    for key, member in members.items():
        op = type(member) is tuple and member[0][0]._ops.drawing(method, is_scored, path_only)
        if op:
            groups.setdefault(member[0], {})[key] = member
            (family, dtype, _), tensors, forms, shape, _ = member
            if method == "sample":
                family._check_for_sample(tensors, forms, key)
            if family._ops.own_log_prob is not None and noise is None:
                # Its record holds one key, so it has that to itself.
                shape = sample_shape + shape
                randomness[key] = op.randomness(tensors, forms, shape, dtype, generator)
            continue
        member = as_distribution(member)
        if method == "rsample" and not member.has_rsample:
            raise NotImplementedError(f"member {key!r}: {lacks(type(member), method)}")
        own = method, is_scored, sample_shape, generator, randomness.get(key), path_only
        values[key], log_prob = naming(key, draw, member, DrawRequest(*own))
        if is_scored:
            terms.append(sum_events(log_prob, len(member.batch_shape)))
    totals = []
    for (family, dtype, _), group in groups.items():
        given = [randomness[key] for key in group if key in randomness]
        calls = [(each[2], (*sample_shape, *each[3]), len(each[3])) for each in group.values()]
        flat = [tensor for each in group.values() for tensor in each[1]]
        op = family._ops.drawing(method, is_scored, path_only)
        outputs = op.over(flat, calls, dtype, generator, given)
        values.update(zip(group, outputs, strict=False))
        totals += outputs[len(calls) :]
        for key, (_, tensors, forms, _, built) in group.items() if family._ops.own_log_prob else ():
            if can_remember(*tensors):
                remember(values[key], built._maker, randomness[key], forms, tensors)
    return values, _add_up(totals + terms) if is_scored else None


def log_prob(members: Mapping[Any, Any], values: Any) -> Tensor:
    total, sample_shape = _Total(), None
    unchecked: dict[int, dict[Any, Tensor]] = {}  # by what validation asks, then by key
    for key, member in members.items():
        value, is_parts = values[key], type(member) is tuple
        shape = member[3] if is_parts else shape_of(member)
        if not isinstance(value, Tensor):
            raise TypeError(f"value of member {key!r} must be a Tensor, not {type(value).__name__}")
        if sample_shape is None:
            sample_shape = tuple(value.shape[: max(value.dim() - len(shape), 0)])
        if value.shape != (*sample_shape, *shape):
            raise ValueError(
                f"value of member {key!r} must have shape {(*sample_shape, *shape)}, the "
                f"sample shape then the member's own, but has {tuple(value.shape)}"
            )
        built = member[4] if is_parts else None
        is_own = built is not None and getattr(built, "_maker", None) is not None
        if not is_parts or value.dtype != member[0][1] or (is_own and may_be_draw(value)):
            member = as_distribution(member)
            found = naming(key, advising, member, "log_prob", member.log_prob, value)
            total.terms.append(sum_events(found, found.dim() - len(sample_shape)))
            continue
        kind, tensors, forms, _, _ = member
        ops = kind[0]._ops
        if built is not None and (
            kind[0]._to_score is not Elementwise._to_score
            or kind[0]._validate_sample is not Elementwise._validate_sample
        ):
            value, *tensors = naming(key, built._to_score, value)[0]
        elif built is not None and built._validate_args:
            unchecked.setdefault(ops.value.check, {})[key] = value
        total.add(ops.log_prob, kind, (value, *tensors), ((None, *forms), (), len(shape)))
    for check, by_key in unchecked.items():
        _validate(check, by_key)
    return total.run()


def entropy(members: Mapping[Any, Any]) -> Tensor:
    total = _Total()
    for key, member in members.items():
        if type(member) is tuple and member[0][0]._ops.entropy is not None:
            kind, tensors, forms, shape, _ = member
            tensors, forms = kind[0]._ops.for_entropy(tensors, forms)
            total.add(kind[0]._ops.entropy, kind, tensors, (forms, shape, len(shape)))
        else:
            member = as_distribution(member)
            total.terms.append(naming(key, advising, member, "entropy", member.entropy).sum())
    return total.run()


def kl(members: Mapping[Any, Any], priors: Any) -> Tensor:
    total = _Total()
    for key, p in members.items():
        q = priors[key]
        shape, q_shape = shape_of(p), shape_of(q)
        if q_shape and q_shape != shape and not broadcasts_to(q_shape, shape):
            raise ValueError(
                f"q of shape {tuple(q_shape)} does not broadcast to member {key!r} of shape "
                f"{tuple(shape)}"
            )
        if type(p) is tuple and type(q) is tuple and p[0][:2] == q[0][:2] and p[0][0]._ops.kl:
            op, arguments, forms = naming(key, kl_call, p[0][0], p[1:3], q[1:3])
            total.add(op, p[0], arguments, (forms, shape, len(shape)))
        else:
            pair = bare(as_distribution(p)), bare(as_distribution(q))
            total.terms.append(naming(key, summed_kl, *pair))
    return total.run()


class _Total:
    """A sum over members. The parts that share an op, a dtype and a device come from one call."""

    def __init__(self) -> None:
        self.terms: list[Tensor] = []
        self._batches: dict[Any, tuple[Op, list[Tensor], list[Call]]] = {}

    def add(self, op: Op, kind: Kind, arguments: Sequence[Tensor], call: Call) -> None:
        key = kind[1], kind[2], op.name
        if key not in self._batches:
            self._batches[key] = op, [], []
        _, flat, calls = self._batches[key]
        flat += arguments
        calls.append(call)

    def run(self) -> Tensor:
        batches = self._batches.items()
        totals = [op.over(flat, calls, key[0])[0] for key, (op, flat, calls) in batches]
        return _add_up(totals + self.terms)


def _add_up(terms: Sequence[Tensor]) -> Tensor:
    """In the widest of their dtypes, which torch would not take from a 0-dim term."""
    if len(terms) == 1:
        return terms[0]
    dtype = terms[0].dtype
    for term in terms:
        dtype = torch.promote_types(dtype, term.dtype)
    working = torch.promote_types(dtype, torch.float32)
    return torch.stack([term.to(working) for term in together(terms)]).sum(0).to(dtype)


def _validate(check: int, checked: dict[Any, Tensor]) -> None:
    message = "must lie in the support, and not be NaN"
    if not validate.all_inside([*checked.values()], [check] * len(checked), f"value {message}"):
        key = next(key for key, value in checked.items() if not validate.inside(value, check).all())
        raise ValueError(f"value of member {key!r} {message}")


def _noises(
    members: Mapping[Any, Any],
    noise: Noise,
    sample_shape: torch.Size,
    generator: torch.Generator | None,
) -> dict[Any, Tensor]:
    """The members' elements are the dimensions of one sequence."""
    if not isinstance(noise, str):
        raise TypeError(
            f'a Joint\'s noise must be "antithetic", "sobol" or None, not {type(noise).__name__}'
        )
    held = {key: _tensors_for_noise(key, member) for key, member in members.items()}
    tensors, shapes = [*chain(*held.values())], [*map(shape_of, members.values())]
    noises = chosen_noise(
        noise, sample_shape, shapes, working_dtype(torch.float32, tensors), tensors, generator
    )
    return {
        key: each.to(leader(own).device, working_dtype(torch.float32, own))
        for (key, own), each in zip(held.items(), noises, strict=True)
    }


def _tensors_for_noise(key: Any, member: Any) -> Any:
    if type(member) is tuple:
        family, tensors = member[0][0], member[1]
    else:
        inner: Any = distribution_of(key, member)
        inner = unwrapped(inner)[0] if isinstance(inner, td.Independent) else inner
        if hasattr(type(inner), "_noise_parameters"):
            return inner._noise_parameters()
        family, tensors = type(inner), inner._held()[0] if isinstance(inner, Elementwise) else None
    if tensors is None or not family._ops.takes_noise:
        raise TypeError(f"member {key!r}, a {family.__name__}, takes no noise=: draw from it apart")
    return tensors
