"""Whole training steps on a device: no waits, streams, graphs, and a second device."""

import contextlib

import emulator
import pytest
import torch

import torchreparam as tr
from torchreparam._runtime import _backend

pytestmark = pytest.mark.usefixtures("native")


def joint(x):
    return tr.nn.Joint([tr.Normal(row, log_scale=row) for row in x])


# Each is a function of one parameter, of shape (rows, columns), which makes a fresh draw.
STEPS = {
    "rsample": lambda x: tr.Normal(x, 2.0).rsample(),
    "normal": lambda x: tr.normal(x, x.exp()) + tr.normal(x, 0.5),
    "log_prob": lambda x: tr.Normal(x, log_scale=x).log_prob(tr.Normal(x, 1.0).sample((2,))),
    "score": lambda x: tr.reinforce(*tr.Normal(x, x.exp()).sample_and_log_prob()),
    "kl": lambda x: tr.kl_divergence(
        tr.Normal(tr.normal(x, 1.0), log_scale=x), tr.Normal(0.0, 1.0)
    ),
    "squashed": lambda x: tr.Independent(tr.TanhNormal(x, x.exp()), 1).rsample_and_log_prob()[1],
    "squashed log_prob": lambda x: (d := tr.TanhNormal(x, 1.0, low=0, high=2)).log_prob(d.sample()),
    "host prior": lambda x: tr.Normal(0.0, 1.0).log_prob(tr.normal(x, torch.tensor(1.0))),
    "host loc": lambda x: tr.Normal(torch.tensor(0.5), x.exp()).rsample_and_log_prob()[1],
    "host bounds": lambda x: tr.TanhNormal(0.0, 1.0).log_prob(tr.normal(x, 1.0).tanh() / 2),
    "tails": lambda x: tr.Normal(0.0, 1.0).cdf(tr.normal(x, 1.0)) + tr.Normal(0.0, 1.0).log_cdf(x),
    "joint": lambda x: joint(x).rsample_and_log_prob((3,))[1],
    "categorical": lambda x: sum((d := tr.Categorical(logits=x)).log_prob_and_entropy(d.sample())),
    "many draws": lambda x: tr.Categorical(x.exp()).sample_and_log_prob((50,))[1],
    "multinomial": lambda x: tr.multinomial(logits=x, num_samples=3).log_prob,
    "counts": lambda x: tr.Multinomial(20, logits=x).sample_and_log_prob()[1],
    "host count": lambda x: tr.Multinomial(torch.tensor(20), logits=x).sample_and_log_prob()[1],
    "host class": lambda x: tr.Categorical(
        logits=tr.normal(x, 1.0), mask=torch.tensor(True)
    ).log_prob(torch.tensor(3), ignore_index=-100),
    "host token": lambda x: tr.linear_log_prob_and_entropy(tr.normal(x, 1), x, torch.tensor(3))[0],
    "filters": lambda x: tr.Categorical(
        logits=x, temperature=0.7, mask=x > -1, top_k=20, top_p=0.9, min_p=0.01
    ).sample_and_log_prob()[1],
    "categorical kl": lambda x: tr.kl_divergence(
        tr.Categorical(logits=tr.normal(x, 1.0)), tr.Categorical(logits=x[0])
    ),
}
every_step = pytest.mark.parametrize("step", STEPS.values(), ids=STEPS)


@pytest.fixture(autouse=True)
def as_users_run(device, fresh_globals):
    """Validation is off, and a number's tensor is on the CPU unless something moves it."""
    torch.distributions.Distribution.set_default_validate_args(False)
    torch.set_default_device(None)


def train(step, x):
    output = step(x)
    return output.detach(), torch.autograd.grad(output.square().sum(), x)[0]


def parameter(device, columns=40):
    return (torch.randn(6, columns, device=device) / 2).requires_grad_()


@contextlib.contextmanager
def no_waits(device):
    if device == emulator.DEVICE:
        emulator.take_waits()
        yield
        if emulator.take_waits():
            raise RuntimeError("called a synchronizing operation")
        return
    torch.cuda.set_sync_debug_mode("error")
    try:
        yield
    finally:
        torch.cuda.set_sync_debug_mode("default")


def test_the_back_end_is_cuda(device):
    assert tr.backend(device) == "cuda"
    x = parameter(device)
    assert "torchreparam" in tr.Normal(x, 1.0).rsample().grad_fn.name()


@every_step
@pytest.mark.parametrize("columns", [40, 2100])
def test_a_step_never_waits_for_the_device(device, step, columns):
    x = parameter(device, columns)
    with no_waits(device):
        train(step, x)


@every_step
def test_plain_torch_does_not_wait_either(device, step):
    x = parameter(device)
    with no_waits(device), tr.use_backend("torch"):
        found = train(step, x)
    assert all(each.isfinite().all() for each in found)


@every_step
def test_a_gradient_that_can_be_differentiated_is_the_same(device, step):
    x = parameter(device)
    loss = step(x).square().sum()
    plain = torch.autograd.grad(loss, x, create_graph=True)
    torch.testing.assert_close(plain, torch.autograd.grad(loss, x), rtol=1e-3, atol=1e-3)


@every_step
def test_torch_func_draws_what_eager_code_draws(device, step):
    x = parameter(device)
    torch.manual_seed(1)
    _, expected = train(step, x)
    torch.manual_seed(1)
    found = torch.func.grad(lambda x: step(x).square().sum())(x.detach())
    torch.testing.assert_close(found, expected, rtol=1e-3, atol=1e-3)


DENSITIES = {
    "log_prob": lambda x: tr.Normal(x, 1.0).log_prob(x.flip(0)),
    "entropy": lambda x: tr.Independent(tr.Normal(x, log_scale=x), 1).entropy(),
    "kl": lambda x: tr.kl_divergence(tr.Normal(x, log_scale=x), tr.Normal(x.flip(0), 1.0)),
    "class log_prob": lambda x: tr.Categorical(logits=x).log_prob(x.new_zeros(6, dtype=torch.long)),
    "class entropy": lambda x: tr.Categorical(logits=x).entropy(),
    "class kl": lambda x: tr.kl_divergence(tr.Categorical(logits=x), tr.Categorical(logits=x[0])),
    "counts log_prob": lambda x: tr.Multinomial(40, logits=x).log_prob(torch.ones_like(x)),
    "counts entropy": lambda x: tr.Multinomial(4, logits=x).entropy(),
    "squashed": lambda x: tr.TanhNormal(x, log_scale=x).rsample_and_log_prob()[1],
    **{name: STEPS[name] for name in ("joint", "multinomial", "counts")},
}


@pytest.mark.parametrize("mode", ["native", "torch"])
@pytest.mark.parametrize("density", DENSITIES.values(), ids=DENSITIES)
def test_under_autocast_a_density_keeps_float32s_digits_as_in_torch(device, density, mode):
    x, results = parameter(device).detach().bfloat16(), []
    with tr.use_backend(mode):
        assert density(x).dtype == torch.bfloat16
        for given in x, x.float():
            torch.manual_seed(1)
            with torch.autocast(device, torch.bfloat16):
                results.append(train(density, given.requires_grad_())[0])
                assert tr.Normal(given, 1.0).rsample_and_log_prob()[0].dtype == given.dtype
    assert results[0].dtype == torch.float32
    torch.testing.assert_close(*results)


def test_validation_does_wait(device):
    x = parameter(device)
    for make in lambda: tr.Normal(x, x.exp(), True), lambda: tr.Categorical(None, x, True):
        with pytest.raises(RuntimeError, match="synchronizing"), no_waits(device):
            make()


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float64], ids=str)
@pytest.mark.parametrize("columns", [40, 41])
def test_scalars_may_stay_on_the_host(device, dtype, columns):
    x, results = parameter(device, columns).detach().to(dtype), []
    for place in "cpu", device:
        loc, spread = (torch.tensor(v, device=place, requires_grad=True) for v in (0.25, -0.5))
        log_prob = tr.Normal(loc, log_scale=spread).log_prob(x)
        assert "torchreparam" in log_prob.grad_fn.name()
        gradients = torch.autograd.grad(log_prob.sum(), [loc, spread])
        assert {each.device.type for each in gradients} == {place}
        results.append([each.cpu() for each in (log_prob, *gradients)])
    assert all(map(torch.equal, *results))


def test_tensors_of_the_host_are_refused(device):
    x, kernels = parameter(device), _backend.extension(device, "normal")
    with pytest.raises(RuntimeError, match="device"):
        tr.Normal(x, 1.0).log_prob(x.cpu())
    with pytest.raises(RuntimeError, match="generator"):
        tr.Normal(x, 1.0).rsample(generator=torch.Generator())
    with pytest.raises(TypeError, match="the kernels take dense"):
        kernels.normal_rsample([x, x.cpu()], [], x.shape, x.dtype, 0, None)


@every_step
def test_a_step_runs_on_its_tensors_device_and_not_the_current_one(device, step):
    if torch.get_device_module(device).device_count() < 2:
        pytest.skip("it takes two devices")
    x, results = parameter(device), []
    for index in 0, 1:
        torch.manual_seed(1)
        found = train(step, x.detach().to(f"{device}:{index}").requires_grad_())
        assert {each.device.index for each in found} == {index}
        results.append([each.cpu() for each in found])
    assert all(map(torch.equal, *results))


@pytest.mark.not_emulated
@every_step
def test_a_step_runs_on_the_current_stream(device, step):
    """On any other, it would read the parameter before the stream has filled it."""
    values = parameter(device)
    torch.manual_seed(1)
    expected = train(step, values)
    x, stream = torch.zeros_like(values), torch.cuda.Stream()
    torch.cuda.synchronize()
    torch.manual_seed(1)
    with torch.cuda.stream(stream):
        torch.cuda._sleep(100_000_000)
        found = train(step, x.copy_(values.detach()).requires_grad_())
    torch.cuda.synchronize()
    assert all(map(torch.equal, found, expected))


@pytest.mark.not_emulated
@every_step
def test_a_captured_step_draws_afresh_at_each_replay(device, step):
    x, stream, graph = parameter(device), torch.cuda.Stream(), torch.cuda.CUDAGraph()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        train(step, x)
    torch.cuda.synchronize()
    with torch.cuda.graph(graph, stream=stream):
        captured = train(step, x)
    torch.manual_seed(1)
    replays = []
    for _ in range(2):
        graph.replay()
        replays.append([each.clone() for each in captured])
    assert not torch.equal(replays[0][0], replays[1][0])
    torch.manual_seed(1)
    torch.testing.assert_close(replays, [list(train(step, x)) for _ in range(2)])
