"""`module()` with gradients off is a snapshot. Its other uses copy nothing."""

import pytest
import torch
from torch import distributions as td
from torch.testing import assert_close
from torch.utils._python_dispatch import TorchDispatchMode

import torchreparam as tr

pytestmark = pytest.mark.usefixtures("backend")
T = torch.tensor
every_mode = pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])


class OwnForward(tr.nn.Normal):
    def forward(self):
        return td.Independent(td.Laplace(self.raw.loc, 1.0), 1)


class Shift(td.Transform, torch.nn.Module):
    domain = codomain = td.constraints.real
    bijective = True
    __hash__ = torch.nn.Module.__hash__

    def __init__(self, by):
        super().__init__()
        self.by = torch.nn.ParameterList([by])

    def _call(self, x):
        return x + self.by[0]

    def _inverse(self, y):
        return y - self.by[0]

    def log_abs_det_jacobian(self, x, y):
        return torch.zeros_like(x)


def transformed(transform):
    base = tr.nn.Normal(torch.zeros(2), 1.0)
    return tr.nn.Distribution(
        td.TransformedDistribution, base_distribution=base, transforms=transform
    )


# Each is made from a positive Parameter of shape (2,).
MODULES = {
    "learned": lambda _: tr.nn.Normal(torch.zeros(2), 1.0),
    "fixed": lambda _: tr.nn.Normal(torch.zeros(2), 1.0, fixed=["loc", "scale"]),
    "given": lambda leaf: tr.nn.Normal(leaf, leaf),
    "called": lambda leaf: tr.nn.Normal(lambda: leaf[0], log_scale=lambda: leaf),
    "categorical": lambda _: tr.nn.Categorical([1.0, 2.0, 3.0]),
    "given logits": lambda leaf: tr.nn.Categorical(logits=leaf),
    "multinomial": lambda leaf: tr.nn.Distribution(tr.Multinomial, total_count=5, probs=leaf),
    "tanh": lambda leaf: tr.nn.Distribution(tr.TanhNormal, loc=0.0, scale=1.0, high=leaf),
    "torch's": lambda leaf: tr.nn.Distribution(td.Gumbel, loc=0.0, scale=leaf),
    "lazy": lambda leaf: tr.nn.Distribution(td.Bernoulli, logits=leaf),
    "subclass": lambda _: OwnForward(torch.zeros(2), 1.0),
    "passed distribution": lambda leaf: tr.nn.Distribution(
        tr.Independent, base_distribution=tr.Normal(leaf, 1.0), reinterpreted_batch_ndims=1
    ),
    "transform": lambda leaf: transformed(td.AffineTransform(leaf, leaf).inv),
    "transform that is a module": lambda leaf: transformed(Shift(leaf)),
    "joint": lambda leaf: tr.nn.Joint(
        {"a": tr.nn.Normal(0.0, 1.0), "b": td.Normal(leaf, 1.0), "c": tr.nn.Categorical(leaf)}
    ),
}


@every_mode
@pytest.mark.parametrize("name", MODULES)
def test_a_snapshot_stays_put_and_passes_no_gradient(name, mode):
    leaf = torch.nn.Parameter(T([0.5, 1.5]))
    module = MODULES[name](leaf)
    value = module.sample((4,))
    expected = module.log_prob(value).detach()
    with mode():
        old = module()
    with torch.no_grad():
        for tensor in (leaf, *module.parameters(), *module.buffers()):
            tensor += torch.rand_like(tensor) + 0.1
    assert not torch.allclose(module.log_prob(value), expected)
    found = old.log_prob(value)
    assert_close(found, expected)
    assert not found.requires_grad


@every_mode
def test_an_old_policy_goes_into_a_later_loss(mode):
    policy = tr.nn.Normal(torch.zeros(2), 1.0)
    with mode():
        old, wide = policy(), policy.expand((3, 2))
    policy.load_state_dict(tr.nn.Normal(torch.ones(2), 2.0).state_dict())
    tr.kl_divergence(old, policy).sum().backward()
    loc, log_scale = torch.ones(2, requires_grad=True), T(2.0).log().requires_grad_()
    td.kl_divergence(td.Normal(0.0, 1.0), td.Normal(loc, log_scale.exp())).sum().backward()
    assert_close([each.grad for each in policy.parameters()], [loc.grad, log_scale.grad])
    assert not wide.loc.any()


def test_an_attribute_still_edits_its_parameter():
    normal = tr.nn.Normal(torch.zeros(2), log_scale=0.0)
    laplace = tr.nn.Distribution(td.Laplace, loc=torch.zeros(2), scale=1.0)
    with torch.no_grad():
        normal.loc.copy_(T([1.0, 2.0]))
        normal.log_scale.fill_(3.0)
        laplace.loc.fill_(4.0)
        tr.nn.Joint([laplace]).mean[0].add_(1)
    found = normal.raw.loc, normal.raw.log_scale, laplace.raw.loc
    assert [each.tolist() for each in found] == [[1, 2], 3, [5, 5]]


def test_what_is_read_with_gradients_off_needs_none():
    with torch.no_grad():
        normal, categorical = tr.nn.Normal(0.0, 1.0), tr.nn.Categorical([1.0, 3.0])
        found = normal.scale, normal.variance, categorical.probs, categorical.logits
    assert not any(each.requires_grad for each in found)


class Copies(TorchDispatchMode):
    """Records which tensors are cloned."""

    def __init__(self):
        super().__init__()
        self.addresses = set()

    def __torch_dispatch__(self, op, types, arguments=(), options=None):
        if op is torch.ops.aten.clone.default:
            self.addresses.add(arguments[0].data_ptr())
        return op(*arguments, **(options or {}))


@pytest.mark.parametrize("name", ["learned", "categorical"])
def test_only_the_call_pays_for_copies(name):
    module = MODULES[name](None)
    own = {each.data_ptr() for each in module.parameters()}
    with torch.no_grad(), Copies() as copies:
        module.log_prob(module.sample()), module.sample_and_log_prob(), module.entropy()
        tr.nn.Joint([module]).sample(), tr.kl_divergence(module, module)
        assert not copies.addresses & own
        module()
        assert copies.addresses >= own


def test_a_broadcast_parameter_is_copied_once():
    module = tr.nn.Distribution(td.Laplace, loc=torch.zeros(1000), scale=1.0)
    with torch.no_grad():
        assert module().scale.untyped_storage().nbytes() == 4


@pytest.mark.filterwarnings("ignore::torch.jit.TracerWarning", "ignore:`torch.jit")
def test_a_trace_that_was_made_with_gradients_off_trains():
    class Score(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.q = tr.nn.Distribution(td.Laplace, loc=0.0, scale=1.0, validate_args=False)

        def forward(self, value):
            return self.q().log_prob(value)

    torch.jit.trace(Score(), T(1.0))  # Its check compares a graph from each mode.
    with torch.no_grad():
        traced = torch.jit.trace(Score(), T(1.0))
    traced(T(3.0)).backward()
    assert [each.grad for each in traced.parameters()] == [1, 2]
