"""What a module saves, and what earlier versions saved. The fixtures are never made again."""

import copy
import io
import math
from collections import OrderedDict
from pathlib import Path

import pytest
import safetensors.torch
import torch
from test_modules import MATRIX, WEIGHTS, Constant
from torch import distributions as td
from torch.distributed.checkpoint.state_dict import get_model_state_dict
from torch.testing import assert_close

import torchreparam as tr

pytestmark = pytest.mark.usefixtures("backend")
T = torch.tensor
FIXTURES = Path(__file__).parents[1] / "fixtures"


def saved_model():
    members = {
        "fc.weight": tr.nn.Normal(torch.zeros(2), 1.0),
        "by_log": tr.nn.Normal(Constant(), log_scale=0.0, fixed=["log_scale"]),
        "choice": tr.nn.Categorical(torch.ones(3)),
        "coin": tr.nn.Distribution(td.Bernoulli, probs=0.5),
        "full": tr.nn.Distribution(
            td.MultivariateNormal, loc=[0, 0], covariance_matrix=torch.eye(2)
        ),
    }
    return torch.nn.ModuleDict({"joint": tr.nn.Joint(members), "baseline": tr.nn.MovingAverage()})


@pytest.mark.parametrize("carry", [lambda state: state, dict], ids=["metadata", "none"])
def test_a_format_1_state_dict_opens(carry):
    model = saved_model()
    model.load_state_dict(carry(torch.load(FIXTURES / "state_dict_format_1.pt", weights_only=True)))
    joint = model["joint"]
    torch.testing.assert_close(joint["fc.weight"].loc, T([1.0, 2.0]))
    torch.testing.assert_close(joint["fc.weight"].scale, T([3.0, 3.0]))
    torch.testing.assert_close((joint["by_log"].loc, joint["by_log"].scale), (T(4.0), T(math.e)))
    torch.testing.assert_close((joint["choice"].probs, joint["coin"].probs), (WEIGHTS, T(0.25)))
    torch.testing.assert_close(joint["full"].covariance_matrix, MATRIX)
    assert model["baseline"](T(0.0)) == 7


def test_format_1_pickles_open():
    joint, baseline = torch.load(FIXTURES / "modules_format_1.pt", weights_only=False)
    torch.testing.assert_close(joint.mean, [T([1.0, 2.0]), T(1.5), T(5.0)])
    assert (len(list(joint.parameters())), baseline.decay, baseline(T(0.0))) == (3, 0.5, 7)


def test_a_format_1_pickle_saves_format_2():
    joint, _ = torch.load(FIXTURES / "modules_format_1.pt", weights_only=False)
    fixed = tr.nn.Normal(torch.zeros(2), torch.ones_like(joint[0].raw.scale), fixed=["scale"])
    fixed.load_state_dict(dict(joint[0].state_dict()))
    assert_close(fixed.scale, joint[0].scale)
    assert joint[0].__getstate__()["format"] == 2


def test_format_1_masks_open_as_masks():
    modules = torch.load(FIXTURES / "masks_format_1.pt", weights_only=False)
    for module in modules:
        module.float().entropy().backward()
        torch.optim.SGD(module.parameters(), lr=0.1, weight_decay=0.1).step()
        assert module.probs.tolist() == [0.5, 0.5, 0]
    assert modules[0].log_prob(T(2)) == -math.inf


@pytest.mark.parametrize(
    ("listed", "fixed", "scale"),
    [
        (None, [], math.exp(2)),
        (None, ["scale"], 2),
        ([], [], math.exp(2)),
        ([], ["scale"], math.exp(2)),
        (["scale"], [], 2),
        (["scale"], ["scale"], 2),
    ],
)
def test_format_1_goes_by_its_metadata_or_else_by_the_module(listed, fixed, scale):
    state = OrderedDict({"raw.loc": T(0.0), "raw.scale": T(2.0)})
    if listed is not None:
        state._metadata = {"": {"version": 1, "fixed": listed}}
    module = tr.nn.Normal(0.0, 1.0, fixed=fixed)
    module.load_state_dict(state)
    assert module.scale.item() == pytest.approx(scale)


# A family, the arguments that are saved, and those of the module that loads them.
MEMBERS = {
    "fc.weight": (tr.Normal, {"loc": 1.0, "scale": 0.1}, {"loc": 0.0, "scale": 1.0}),
    "choice": (tr.Categorical, {"probs": WEIGHTS}, {"probs": torch.ones(3)}),
    "masked": (tr.Categorical, {"logits": T([0.0, -math.inf])}, {"logits": torch.ones(2)}),
    "coin": (td.Bernoulli, {"probs": 0.25}, {"probs": 0.5}),
    "full": (
        td.MultivariateNormal,
        {"loc": T([1.0, 2.0]), "covariance_matrix": MATRIX},
        {"loc": torch.zeros(2), "covariance_matrix": torch.eye(2)},
    ),
}


def model_of(is_saved, is_fixed):
    members = {}
    for key, (family, saved, blank) in MEMBERS.items():
        fixed = list(saved) if is_fixed else []
        members[key] = tr.nn.Distribution(family, fixed=fixed, **(saved if is_saved else blank))
    return torch.nn.ModuleDict({"joint": tr.nn.Joint(members)})


def assert_holds_the_saved_values(model):
    for key, (_, saved, _) in MEMBERS.items():
        for name, value in saved.items():
            assert_close(getattr(model["joint"][key], name), torch.as_tensor(value))


def through_torch_save(model):
    torch.save(model.state_dict(), file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()), weights_only=True)


def with_a_prefix_stripped(model):
    state = torch.nn.Sequential(model).state_dict()
    for key in list(state):  # The metadata stays, under names that no longer fit.
        state[key.removeprefix("0.")] = state.pop(key)
    return state


CARRIERS = {
    "torch.save": through_torch_save,
    "dict": lambda model: dict(model.state_dict()),
    "keep_vars": lambda model: model.state_dict(keep_vars=True),
    "safetensors": lambda model: safetensors.torch.load(safetensors.torch.save(model.state_dict())),
    "prefix stripped": with_a_prefix_stripped,
    "prefix added": lambda model: {f"joint.{k}": v for k, v in model["joint"].state_dict().items()},
    "averaged": lambda model: {
        k: v.clone().lerp_(v, 0.5) if v.isfinite().all() else v
        for k, v in model.state_dict().items()
    },
}


@pytest.mark.parametrize("assign", [False, True])
@pytest.mark.parametrize("is_fixed", [False, True])
@pytest.mark.parametrize("was_fixed", [False, True])
@pytest.mark.parametrize("carrier", CARRIERS)
def test_a_value_loads_as_itself(carrier, was_fixed, is_fixed, assign):
    state, model = CARRIERS[carrier](model_of(True, was_fixed)), model_of(False, is_fixed)
    assert state.keys() == model.state_dict().keys()
    before = copy.deepcopy(state)
    model.load_state_dict(state, strict=True, assign=assign)
    assert_holds_the_saved_values(model)
    assert_close(state, before, rtol=0, atol=0)
    assert len(list(model.parameters())) == (0 if is_fixed else 7)
    assert not any(each.requires_grad for each in model.buffers())


@pytest.mark.parametrize("is_fixed", [False, True])
@pytest.mark.parametrize("saved_as", ["learned", "fixed"])
def test_a_format_2_state_dict_opens(saved_as, is_fixed):
    model = model_of(False, is_fixed)
    model.load_state_dict(
        safetensors.torch.load_file(FIXTURES / f"{saved_as}_format_2.safetensors")
    )
    assert_holds_the_saved_values(model)


@pytest.mark.parametrize("change", [lambda x: 0.4 * x, lambda x: x - 3, torch.zeros_like])
@pytest.mark.parametrize("fixed", [(), ("scale",)])
def test_arithmetic_on_every_entry_does_not_change_what_one_is(change, fixed):
    module = tr.nn.Normal(0.0, 0.1, fixed=fixed)
    state = {key: change(each) for key, each in module.state_dict().items()}
    module.load_state_dict(state)
    assert module.raw.scale == state["raw.scale"]


def test_a_format_2_pickle_opens():
    for model in torch.load(FIXTURES / "modules_format_2.pt", weights_only=False):
        assert_holds_the_saved_values(model)


def test_a_later_pickle_is_refused():
    module = tr.nn.Normal(0.0, 1.0)
    with pytest.raises(ValueError, match=r"format 3.*upgrade"):
        module.__setstate__({**module.__getstate__(), "format": 3})


def test_the_metadata_stands_in_for_a_deleted_flag():
    state, fixed = tr.nn.Normal(0.0, 0.1).state_dict(), tr.nn.Normal(0.0, 1.0, fixed=["scale"])
    del state["raw.scale_is_unconstrained"]
    fixed.load_state_dict(state)
    assert_close(fixed.scale, T(0.1))


class Score(torch.nn.Module):
    def __init__(self, scale):
        super().__init__()
        self.q = tr.nn.Normal(0.0, scale)

    def forward(self, value):
        return self.q.log_prob(value)


def test_the_flag_is_in_the_way_of_no_habit():
    model, other, value = Score(1.0), Score(4.0), T(1.0)
    assert list(dict(model.named_parameters())) == ["q.raw.loc", "q.raw.scale"]
    assert not list(model.buffers())
    expected = td.Normal(0.0, 4.0).log_prob(value)
    assert_close(torch.func.functional_call(model, other.state_dict(), value), expected)
    parameters = dict(other.named_parameters())
    assert_close(torch.func.functional_call(model, parameters, value, strict=True), expected)
    assert get_model_state_dict(model).keys() == model.state_dict().keys()
    for own, new in zip(model.state_dict().values(), other.state_dict().values(), strict=True):
        own.mul_(0.5).add_(new, alpha=0.5)
    assert_close(model.q.scale, T(2.0))
    assert {each.dtype for each in model.half().state_dict().values()} == {torch.float16}
