"""`torch.compile(fullgraph=True)`, which raises at any graph break, and the ops that it calls."""

import subprocess
import sys

import pytest
import torch
from programs import PROGRAMS, example, results, seeded, traceable
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import torchreparam as tr
from torchreparam._ops.engine.noise import NORMAL, SIGNED_UNIFORM
from torchreparam._ops.rows.categorical import DISTINCT, DRAWS_LAST, LOG_PROB, LOGITS

every_program = pytest.mark.parametrize("name", PROGRAMS)
slow = pytest.mark.slow


@pytest.fixture(autouse=True)
def fresh_compiler(native):
    torch.compiler.reset()


def traced(function, **options):
    return torch.compile(function, fullgraph=True, backend="aot_eager", **options)


# Dynamic shapes take three times as long to trace, so of these the quick test has fixed ones.
LONG = {"normal_of_scale", "tanh_normal", "log_normal", "forms", "independent", "kl", "modules"}
LONG |= {"gamma", "gamma_kin"}


@pytest.mark.parametrize(
    ("name", "mode", "dynamic"),
    [
        pytest.param(name, *how, marks=[] if how == ("native", name not in LONG) else slow)
        for name in PROGRAMS
        for how in [("native", True), ("native", False), ("torch", True)]
    ],
)
def test_one_graph_gives_eagers_draws_and_gradients(name, mode, dynamic):
    program = traceable(name)
    compiled = traced(program, dynamic=dynamic)
    for rows in (5, 7) if dynamic else (5,):
        may_compile = rows == 5 or (name, mode) == ("counts", "torch")  # see `_binomial`
        x, stance = example(rows), "default" if may_compile else "fail_on_recompile"
        with tr.use_backend(mode), torch.compiler.set_stance(stance):
            assert_close(results(compiled, program, x), results(program, program, x))


@slow
@every_program
def test_inductor_gives_eagers_draws_and_gradients(name):
    program, x = traceable(name), example(5)
    # Otherwise Inductor draws the key from a stream of its own.
    compiled = torch.compile(program, fullgraph=True, options={"fallback_random": True})
    assert_close(results(compiled, program, x), results(program, program, x))


@pytest.mark.parametrize("compiler", ["aot_eager", "inductor"])
def test_two_draws_in_one_graph_differ_and_so_do_two_calls(compiler):
    @torch.compile(fullgraph=True, backend=compiler)
    def pairs(x):
        families = tr.Normal(x, 1.0), tr.Categorical(logits=x), tr.Multinomial(99, logits=x)
        return [(q.sample(), q.sample()) for q in families], x * 2

    x = torch.zeros(64, 64, requires_grad=True)
    for (first, second), (later, _) in zip(pairs(x)[0], pairs(x)[0], strict=True):
        assert (first != second).float().mean() > 0.6
        assert (first != later).float().mean() > 0.6


@pytest.mark.parametrize("compiler", ["aot_eager", pytest.param("inductor", marks=slow)])
def test_a_checkpoint_inside_a_graph_repeats_its_draw(compiler):
    def square_of_draw(scale):
        return tr.Normal(0.0, scale).rsample().square()

    @torch.compile(fullgraph=True, backend=compiler)
    def checkpointed(scale):
        return checkpoint(square_of_draw, scale, use_reentrant=False)

    scale = torch.ones(50, requires_grad=True)
    found = checkpointed(scale)
    assert_close(torch.autograd.grad(found.sum(), scale)[0], 2 * found)


def test_a_transform_inside_a_graph():
    def loss(x):
        index, log_prob = tr.Categorical(logits=x).sample_and_log_prob()
        return log_prob + tr.Normal(x, log_scale=x).rsample().sum() * index

    per_example = torch.func.vmap(torch.func.grad(loss), randomness="different")
    x = example().detach()
    assert_close(seeded(traced(per_example), x), seeded(per_example, x))


@pytest.mark.parametrize("method", ["rsample_and_log_prob", "log_prob"])
def test_a_normals_step_saves_no_mask_and_a_masked_overflow_gets_no_gradient(method):
    """Inductor's CPU code stores a mask one element at a time."""

    def log_prob(value, loc, scale):
        q = tr.Normal(loc, scale, validate_args=False)
        return q.log_prob(value) if method == "log_prob" else q.rsample_and_log_prob()[1]

    arguments = [torch.full((4,), each, requires_grad=True) for each in (0.0, 1e30, 1e-15)]
    saved = []
    with torch.autograd.graph.saved_tensors_hooks(lambda t: saved.append(t) or t, lambda t: t):
        compiled = traced(log_prob)
        compiled(*arguments)
        saved.clear()
        found = compiled(*arguments)
    assert saved and all(each.is_floating_point() for each in saved)
    for gradient in torch.autograd.grad(found, arguments[1:], torch.zeros(4)):
        assert gradient.tolist() == [0] * 4


def test_a_moving_average_moves():
    baseline, log_prob = tr.nn.MovingAverage(0.5), torch.zeros((), requires_grad=True)
    loss = traced(lambda cost: tr.reinforce(cost, log_prob, baseline=baseline))
    slopes = [torch.autograd.grad(loss(cost), log_prob)[0] for cost in torch.tensor([6.0, 3, 0])]
    assert_close(torch.stack(slopes), torch.tensor([6.0 - 0, 3 - 6, 0 - 4]))


@pytest.mark.parametrize("reentrant", [False, True])
def test_a_checkpoint_may_not_rerun_a_compiled_moving_average(reentrant):
    baseline = tr.nn.MovingAverage()
    loss = traced(lambda log_prob: tr.reinforce(torch.tensor(5.0), log_prob, baseline=baseline))
    found = checkpoint(loss, torch.zeros((), requires_grad=True), use_reentrant=reentrant)
    with pytest.raises(RuntimeError, match="call reinforce outside"):
        found.backward()


def test_compiled_modules_give_snapshots_with_gradients_off():
    zeros = torch.zeros(2)
    modules = [
        tr.nn.Normal(zeros, 1.0),
        tr.nn.Categorical(logits=[0.0, 0.0, -torch.inf]),
        tr.nn.Distribution(torch.distributions.Gumbel, loc=zeros, scale=1.0, validate_args=False),
    ]
    joint, value = tr.nn.Joint(modules), torch.tensor(1)

    def take():
        return [each() for each in modules], joint.sample()

    with torch.no_grad():
        old, _ = traced(take)()
        expected = [each.log_prob(value) for each in modules]
        for parameter in joint.parameters():
            parameter.normal_()
    assert_close([each.log_prob(value) for each in old], expected)


def test_an_entropy_whose_size_depends_on_the_total_counts():
    def entropy(totals, logits):
        return tr.Multinomial(totals, logits=logits).entropy()

    compiled, logits = traced(entropy), torch.randn(2, 3)
    for totals in torch.tensor([[3, 5], [9, 0]]):
        assert_close(compiled(totals, logits), entropy(totals, logits))


def test_distributions_that_were_built_outside_see_optimizer_steps():
    loc = torch.zeros(3, requires_grad=True)
    q, policy = tr.Normal(loc, log_scale=loc), tr.Categorical(logits=torch.randn(3))

    def step():
        return q.log_prob(torch.ones(3)) + policy.entropy()

    compiled = traced(step)
    for _ in range(2):
        assert_close(compiled(), step())
        with torch.no_grad():
            loc += 0.5


def test_validation_still_raises():
    entropy = traced(lambda scale: tr.Normal(0.0, scale, validate_args=True).entropy())
    entropy(torch.ones(2))
    with pytest.raises(RuntimeError, match="scale must be positive"):
        entropy(-torch.ones(2))


def test_a_change_of_mode_compiles_again():
    def draw(loc):
        return tr.Normal(loc, 1.0).rsample()

    compiled, module, loc = traced(draw), torch.nn.Module(), example()
    for mode in ("native", "torch", "native"):
        with tr.use_backend(mode):
            found, eager = (results(lambda x, f=f: [f(x)], module, loc) for f in (compiled, draw))
        assert_close(found, eager)


FIRST_CALL = """
import torch, torchreparam as tr
draw = lambda loc: tr.Normal(loc, 1.0).rsample()
torch.manual_seed(0)
first = torch.compile(draw, fullgraph=True, backend="aot_eager")(torch.zeros(9))
torch.manual_seed(0)
torch.testing.assert_close(first, draw(torch.zeros(9)))
print(tr.backend())
"""


@pytest.mark.parametrize("cache", ["warm", "no compiler", pytest.param("cold", marks=slow)])
def test_the_first_call_ever_may_be_compiled(cache, tmp_path, monkeypatch):
    expected = "torch" if cache == "no compiler" else tr.backend()
    monkeypatch.setenv("TORCHREPARAM_BACKEND", "auto")
    if cache != "warm":
        monkeypatch.setenv("TORCH_EXTENSIONS_DIR", str(tmp_path))
    if cache == "no compiler":
        monkeypatch.setenv("CXX", str(tmp_path / "missing"))
    run = subprocess.run([sys.executable, "-c", FIRST_CALL], capture_output=True, text=True)
    assert run.stdout.strip() == expected, run.stderr
    assert ("building the kernels" in run.stderr) == (cache == "cold")


KEY = torch.tensor([1, 2, 3, 2**32 - 1])
ROWS = torch.arange(1.0, 16).view(5, 3).T  # not contiguous


@pytest.mark.parametrize(
    ("op", "arguments"),
    [
        ("noise", ([3, 70], False, NORMAL)),
        ("noise", ([], True, SIGNED_UNIFORM)),
        ("noise", ([0, 2], False, NORMAL)),
        ("relative_logs", (ROWS,)),
        ("classes", (ROWS, LOGITS, [4, 3])),
        ("classes", (ROWS.half(), DRAWS_LAST, [3, 9])),
        ("classes", (ROWS.clone().requires_grad_(), DRAWS_LAST | DISTINCT | LOG_PROB, [3, 2])),
        ("counts", (ROWS, True, torch.tensor([[1, 20, 300]]).expand(2, 3))),
    ],
)
def test_opcheck(op, arguments):
    verdicts = torch.library.opcheck(getattr(torch.ops.torchreparam, op).default, (KEY, *arguments))
    assert set(verdicts.values()) == {"SUCCESS"}


@pytest.mark.parametrize("counted", [False, True])
def test_vmap_gives_each_example_draws_from_its_own_rows(counted):
    sure = torch.randint(5, (6, 2))  # the one class with any weight

    def draw(weights):
        if counted:
            return tr.Multinomial(7, weights).sample((3,)).argmax(-1)
        return tr.Categorical(weights).sample((3,))

    weights = torch.nn.functional.one_hot(sure, 5).float().movedim(0, 1)
    found = torch.func.vmap(draw, in_dims=1, randomness="different")(weights)
    assert found.equal(sure[:, None].expand(6, 3, 2))
