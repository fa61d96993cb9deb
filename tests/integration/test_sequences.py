"""Random programs of reads, modes, optimizer steps and buffer refills give torch's results.

Each runs twice in lockstep: on our class in the chosen modes, and on torch's in the plainest way.
They may part only as docs/migrating.md says, and `Kind` and `Program` name each such place.
"""

import random
from collections import Counter
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import pytest
import torch
from torch import distributions as td
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import torchreparam as tr

pytestmark = pytest.mark.usefixtures("backend")
PROGRAMS, LENGTH = 12, 40


class Kind(NamedTuple):
    #: Both are from two parameters, of shapes (2, 3) and (3,).
    ours: Callable
    theirs: Callable
    attributes: tuple[str, ...]
    #: "real", "class" or "counts".
    values: str = "real"
    has_entropy: bool = True
    has_kl: bool = True
    #: Built with gradients on, it sees later steps, where torch's has taken its `exp` already.
    follows: bool = False
    #: Built with gradients on, it refuses to go on after a step.
    expires: bool = False


def squashed(a, b):
    return td.TransformedDistribution(td.Normal(a, b.exp()), [td.TanhTransform()])


def snapshot(*tensors):
    return [each if torch.is_grad_enabled() else each.clone() for each in tensors]


NORMAL, CLASSES = ("loc", "scale", "mean", "variance"), ("logits", "probs", "mode")
KINDS = {
    "Normal": Kind(tr.Normal, td.Normal, NORMAL),
    "Normal of log_scale": Kind(
        lambda a, b: tr.Normal(a, log_scale=b),
        lambda a, b: td.Normal(a, b.exp()),
        NORMAL,
        follows=True,
    ),
    "Independent": Kind(
        lambda a, b: tr.Independent(tr.Normal(b, log_scale=a), 1),
        lambda a, b: td.Independent(td.Normal(b, a.exp()), 1),
        ("mean", "stddev"),
        follows=True,
    ),
    "TanhNormal": Kind(
        lambda a, b: tr.TanhNormal(a, log_scale=b),
        squashed,
        ("loc", "scale", "median"),
        has_entropy=False,
        follows=True,
    ),
    "Categorical of logits": Kind(
        lambda a, b: tr.Categorical(logits=a),
        lambda a, b: td.Categorical(logits=a.clone()),
        CLASSES,
        "class",
        expires=True,
    ),
    "Categorical of probs": Kind(
        lambda a, b: tr.Categorical(a[1]),
        lambda a, b: td.Categorical(a[1].clone()),
        CLASSES,
        "class",
        expires=True,
    ),
    "Multinomial": Kind(
        lambda a, b: tr.Multinomial(6, a),
        lambda a, b: td.Multinomial(6, a.clone()),
        ("logits", "probs", "mean"),
        "counts",
        has_entropy=False,  # torch's goes through float32
        has_kl=False,
        expires=True,
    ),
    "nn.Normal": Kind(
        lambda a, b: tr.nn.Normal(a, log_scale=b)(),
        lambda a, b: td.Normal(*snapshot(a, b.exp())),
        NORMAL,
        follows=True,
    ),
    "nn.Categorical": Kind(
        lambda a, b: tr.nn.Categorical(logits=a)(),
        lambda a, b: td.Categorical(logits=a.clone()),
        CLASSES,
        "class",
        expires=True,
    ),
    "Joint": Kind(
        lambda a, b: tr.nn.Joint([tr.nn.Distribution(td.Laplace, loc=a, scale=b)])()[0],
        lambda a, b: td.Laplace(*snapshot(a, b)),
        NORMAL,
    ),
}


def through_func(function, weight):
    """The function is linear in `weight`, so this is its value again, with its graph."""
    return torch.func.grad(function)(weight) * weight


# Each calls a function of one number. The second item says whether the result has gradients.
MODES = {
    "plain": (lambda f, x: f(x), True),
    "no_grad": (lambda f, x: torch.no_grad()(f)(x), False),
    "inference_mode": (lambda f, x: torch.inference_mode()(f)(x), False),
    "checkpoint": (lambda f, x: checkpoint(f, x, use_reentrant=False), True),
    "reentrant": (lambda f, x: checkpoint(f, x, use_reentrant=True), True),
    "func.grad": (through_func, True),
    "func.grad under no_grad": (lambda f, x: torch.no_grad()(through_func)(f, x), False),
    "vmap": (lambda f, x: torch.vmap(f)(x[None])[0], True),
}


class Pair(NamedTuple):
    ours: td.Distribution
    theirs: Callable
    #: The number of steps after which it may refuse to go on, if any.
    expiry: int | None


class Program:
    def __init__(self, kind, seed, tally):
        self.kind, self.choose, self.tally = kind, random.Random(seed), tally
        torch.manual_seed(seed)
        start = [torch.rand(shape, dtype=torch.float64) + 1 for shape in ((2, 3), (3,))]
        self.sides = [[torch.nn.Parameter(each.clone()) for each in start] for _ in range(2)]
        self.pairs, self.losses, self.steps, self.is_checkpointed = [], [], 0, False
        shape = (2,) if kind.values == "class" else (2, 3)
        self.array = np.zeros(shape, np.int64 if kind.values == "class" else np.float64)
        self.rollout = torch.from_numpy(self.array).expand(LENGTH, *shape).clone()
        self.build()

    def run(self):
        actions = [self.build, self.read, self.read, self.score, self.score, self.score]
        actions += [self.backward, self.step]
        for self.time in range(LENGTH):
            self.choose.choice(actions)()
        self.backward()

    def build(self):
        mode = self.choose.choice([torch.enable_grad, torch.no_grad, torch.inference_mode])
        is_on, (mine, torchs) = mode is torch.enable_grad, self.sides
        with mode():
            ours = self.kind.ours(*mine)
        with torch.set_grad_enabled(is_on):
            theirs = self.kind.theirs(*torchs)
        if is_on and self.kind.follows:
            self.pairs.append(Pair(ours, lambda: self.kind.theirs(*torchs), None))
        else:
            expiry = self.steps if is_on and self.kind.expires else None
            self.pairs.append(Pair(ours, lambda: theirs, expiry))
        del self.pairs[:-3]

    def read(self):
        name, pair = self.choose.choice(self.kind.attributes), self.choose.choice(self.pairs)
        if hasattr(type(pair.theirs()), name) or name in vars(pair.theirs()):
            self.compute(lambda dist: getattr(dist, name).double(), [pair])
        else:
            self.mode()[0](lambda x: getattr(pair.ours, name).sum() * x, self.weight())

    def score(self):
        uses = [lambda dist, value: dist.log_prob(value)] * 2
        uses += [lambda dist, value: dist.entropy()] * self.kind.has_entropy
        if self.kind.has_kl and self.choose.random() < 0.3:
            self.compute(td.kl_divergence, self.choose.choices(self.pairs, k=2))
        else:
            self.compute(self.choose.choice(uses), [self.choose.choice(self.pairs)], self.refill())

    def refill(self):
        """A value, in NumPy's one buffer or in the next row of a rollout."""
        if self.kind.values == "real":
            fresh = torch.rand(2, 3, dtype=torch.float64) * 1.8 - 0.9
        else:
            fresh = torch.randint(3, self.array.shape)
        if self.choose.random() < 0.5:
            self.array[...] = fresh.numpy()
            return torch.from_numpy(self.array)
        self.rollout[self.time] = fresh
        return self.rollout[self.time]

    def mode(self):
        name = self.choose.choice(list(MODES))
        return *MODES[name], name in ("checkpoint", "reentrant")

    def weight(self):
        return torch.tensor(self.choose.uniform(0.5, 2), dtype=torch.float64, requires_grad=True)

    def compute(self, function, pairs, *values):
        (call, has_gradients, is_checkpoint), weight = self.mode(), self.weight()
        copies = [each.clone() for each in values]
        given = copies if is_checkpoint else values  # a rerun reads them again, on torch's too
        try:
            found = call(
                lambda x: function(*(each.ours for each in pairs), *given).sin().sum() * x, weight
            )
        except RuntimeError as error:
            if "build it again" in str(error) and any(map(self.has_expired, pairs)):
                return self.tally.update(["expired"])
            return self.fails_on_torch(error, lambda: function(*self.theirs(pairs), *copies))
        try:
            right = function(*self.theirs(pairs), *copies).sin().sum() * weight
        except RuntimeError:
            return self.tally.update(["torch alone fails"])
        assert_close(found.detach(), right.detach())
        self.tally.update(["values"])
        if has_gradients:
            self.losses.append((found, right, pairs))
            self.is_checkpointed |= is_checkpoint

    def theirs(self, pairs):
        return [each.theirs() for each in pairs]

    def fails_on_torch(self, error, function):
        try:
            function()
        except RuntimeError:
            return self.tally.update(["both fail"])
        raise error

    def has_expired(self, pair):
        return pair.expiry is not None and pair.expiry < self.steps

    def backward(self, is_after_step=False):
        losses, self.losses, self.is_checkpointed = self.losses, [], False
        for found, right, pairs in losses:
            gradients = []
            for loss, parameters in zip((right, found), self.sides[::-1], strict=True):
                for each in parameters:
                    each.grad = torch.zeros_like(each)
                try:
                    loss.backward(retain_graph=True)
                except RuntimeError as error:
                    # Backward, or a checkpoint's rerun, needs a parameter as it was.
                    is_late = is_after_step or any(map(self.has_expired, pairs))
                    if not (is_late and "modified" in str(error)):
                        raise
                    self.tally.update(["stepped too early"])
                    break
                gradients.append([each.grad for each in parameters])
            else:
                assert_close(*gradients)
                self.tally.update(["gradients"])

    def step(self):
        is_fused = self.choose.random() < 0.4
        # No version counter sees a fused step, and a checkpoint's rerun sees none at all.
        if is_fused or self.is_checkpointed or self.choose.random() < 0.7:
            self.backward()
        change = [torch.rand_like(each) - 0.5 for each in self.sides[0]]
        for parameters in self.sides:
            for each, gradient in zip(parameters, change, strict=True):
                each.grad = gradient.clone()
            torch.optim.SGD(parameters, lr=0.2, fused=is_fused).step()
        self.steps += 1
        self.backward(is_after_step=True)
        if is_fused:
            self.pairs = [each for each in self.pairs if each.expiry is None]
            self.build()


@pytest.mark.parametrize("kind", KINDS)
def test_a_random_program_gives_what_torch_gives(kind):
    tally = Counter()
    for seed in range(PROGRAMS):
        Program(KINDS[kind], seed, tally).run()
    compared = tally["values"] + tally["gradients"]
    assert tally["gradients"] > 5 * PROGRAMS and compared > 0.75 * tally.total(), tally
