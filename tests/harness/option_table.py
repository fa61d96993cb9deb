"""A Categorical's options at random, and what they mean, by a sort in float64 on the CPU."""

import math

import numpy as np
import torch


def rows_with_ties(rng, shape, dtype):
    """Logits from a few levels or from many, some of them -inf. Class 0 is never that."""
    levels = rng.choice([1, 3, 40, 5000])
    logits = rng.normal(size=levels)[rng.integers(levels, size=shape)] * rng.choice([0.3, 4])
    is_masked = rng.random(shape) < rng.choice([0, 0.3])
    is_masked[..., 0] = False
    return torch.tensor(np.where(is_masked, -np.inf, logits + rng.choice([0, 30]))).to(dtype)


def random_options(rng, shape):
    """Each is absent, a number or a tensor. Class 0 is always allowed."""
    *batch, classes = shape

    def some_batch():
        return [batch, batch[1:], [1] * len(batch), []][rng.integers(4)]

    def per_row(make):
        return torch.tensor(make(some_batch())) if rng.random() < 0.5 else make([]).item()

    mask = rng.random((*some_batch(), classes)) < rng.choice([0.01, 0.7])
    mask[..., 0] = True
    among = rng.integers(-1, classes, size=(*some_batch(), rng.choice([2, classes])))
    among[..., -1] = 0
    choices = {
        "mask": torch.tensor(mask),
        "among": torch.tensor(among),
        "temperature": per_row(lambda size: rng.choice([0, 0.3, 0.7, 1, 2.5], size)),
        "top_k": per_row(lambda size: np.ceil((2.0 * classes) ** rng.random(size)).astype(int)),
        "top_p": per_row(lambda size: np.minimum(rng.uniform(0.01, 1.1, size), 1)),
        "min_p": per_row(lambda size: np.maximum(rng.uniform(-0.3, 1, size), 0) ** 3),
    }
    return {name: each for name, each in choices.items() if rng.random() < 0.5}


def ranked_by_sorting(logits, options):
    """For each row, a list of its kept classes in rank order."""
    batch, classes = logits.shape[:-1], logits.shape[-1]

    def of_rows(name, default, width=None):
        given = options.get(name, default)
        given = given.detach().cpu().numpy() if torch.is_tensor(given) else np.asarray(given)
        tail = (given.shape[-1] if width == "own" else width,) if width else ()
        return np.broadcast_to(given, (*batch, *tail)).reshape(-1, *tail)

    found = []
    for row, mask, among, temperature, top_k, top_p, min_p in zip(
        logits.detach().double().cpu().numpy().reshape(-1, classes),
        of_rows("mask", True, classes),
        of_rows("among", np.arange(classes), "own"),
        of_rows("temperature", 1.0),
        of_rows("top_k", classes),
        of_rows("top_p", 1.0),
        of_rows("min_p", 0.0),
        strict=True,
    ):
        order = np.argsort(-row, kind="stable")
        order = order[(mask & np.isin(np.arange(classes), among) & (row > -np.inf))[order]]
        order = order[: top_k if temperature else 1]
        weights = np.exp((row[order] - row[order[0]]) / (temperature or 1))
        sums = np.cumsum(weights, dtype=np.longdouble)
        count = len(order) if top_p == 1 else np.searchsorted(sums, top_p * sums[-1]) + 1
        found.append(order[:count][weights[:count] >= min_p].tolist())
    return found


def log_probs_by_sorting(logits, options):
    """Differentiable in the logits and in the temperature, which are float64 on the CPU."""
    is_kept = torch.zeros(logits.shape, dtype=torch.bool, device="cpu")
    for row, classes in zip(
        is_kept.view(-1, logits.shape[-1]), ranked_by_sorting(logits, options), strict=True
    ):
        row[classes] = True
    temperature = torch.as_tensor(options.get("temperature", 1), dtype=logits.dtype, device="cpu")
    largest = logits.detach().where(is_kept, -math.inf).amax(-1, keepdim=True)
    tempered = (logits - largest).where(is_kept, 0) / temperature.where(temperature != 0, 1)[
        ..., None
    ]
    return tempered.masked_fill(~is_kept, -math.inf).log_softmax(-1)


def entropy_of(logs):
    return -(logs.exp() * logs.where(logs > -math.inf, 0)).sum(-1)


def kl_of(p_logs, q_logs):
    """q must keep all that p does."""
    has_mass = p_logs > -math.inf
    return (p_logs.exp() * (p_logs.where(has_mass, 0) - q_logs.where(has_mass, 0))).sum(-1)
