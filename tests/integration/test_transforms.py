"""What the kernels can't serve is right, by way of plain torch."""

import pytest
import torch
from torch import distributions as td
from torch.utils.checkpoint import checkpoint

import torchreparam as tr

pytestmark = pytest.mark.usefixtures("backend")


def step(loc, log_scale):
    q = tr.Normal(loc, log_scale=log_scale)
    value, log_prob = q.rsample_and_log_prob((4,))
    return (log_prob - tr.Normal(1.0, 2.0).log_prob(value) + q.log_prob(q.sample())).sum()


def seeded(function, *arguments):
    torch.manual_seed(1)
    return function(*arguments)


@pytest.fixture
def parameters():
    return [torch.randn(3, dtype=torch.float64, requires_grad=True) for _ in range(2)]


def test_torch_func_agrees_with_eager_for_the_same_seed(parameters):
    eager = torch.autograd.grad(seeded(step, *parameters), parameters)
    torch.testing.assert_close(seeded(torch.func.grad(step, (0, 1)), *parameters), eager)
    tangents = tuple(torch.randn_like(each) for each in parameters)
    _, slope = seeded(torch.func.jvp, step, tuple(parameters), tangents)
    torch.testing.assert_close(slope, sum(map(torch.dot, eager, tangents)))
    hessian = torch.func.jacfwd(torch.func.grad(step), randomness="same")
    by_eager = torch.autograd.functional.hessian(
        lambda loc: seeded(step, loc, parameters[1]), parameters[0], vectorize=True
    )
    torch.testing.assert_close(seeded(hessian, *parameters), by_eager)


@pytest.mark.parametrize("method", ["sample", "rsample"])
@pytest.mark.parametrize(("randomness", "distinct"), [("same", 2), ("different", 10)])
def test_vmap_randomness(method, randomness, distinct):
    draw = torch.func.vmap(lambda x: getattr(tr.Normal(x, x), method)((2,)), randomness=randomness)
    assert draw(torch.ones(5)).unique().numel() == distinct


def test_vmap_over_an_eager_backward(parameters):
    loc, log_scale = parameters
    value = tr.Normal(loc, log_scale=log_scale).rsample()
    jacobian = torch.func.vmap(lambda v: torch.autograd.grad(value, log_scale, v)[0])
    torch.testing.assert_close(jacobian(torch.eye(3).double()), (value - loc).diag())


def test_compile_has_no_graph_break_and_draws_as_eager_does(parameters):
    torch.compiler.reset()
    compiled = seeded(torch.compile(step, fullgraph=True, backend="aot_eager"), *parameters)
    eager = seeded(step, *parameters)
    torch.testing.assert_close(compiled, eager)
    torch.testing.assert_close(*(torch.autograd.grad(y, parameters) for y in (compiled, eager)))


def test_two_draws_in_one_compiled_graph_differ():
    torch.compiler.reset()

    @torch.compile(fullgraph=True, backend="aot_eager", dynamic=True)
    def difference(loc):
        q = tr.Normal(loc, 1.0)
        return q.rsample() - q.rsample()

    for size in (5, 9):
        assert difference(torch.zeros(size, requires_grad=True)).ne(0).all()


@pytest.mark.filterwarnings("ignore")
def test_a_trace_draws_afresh():
    traced = torch.jit.trace(lambda x: tr.Normal(x, 1.0).rsample(), torch.zeros(4))
    assert traced(torch.zeros(4)).ne(traced(torch.zeros(4))).all()
    assert "torchreparam::" not in str(traced.graph)


@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointing_repeats_the_draw(parameters, reentrant):
    expected = torch.autograd.grad(seeded(step, *parameters), parameters)
    seeded(lambda: checkpoint(step, *parameters, use_reentrant=reentrant)).backward()
    torch.testing.assert_close([each.grad for each in parameters], expected)


class Tagged(torch.Tensor):
    pass


def test_a_tensor_subclass_is_kept():
    loc, value = torch.randn(3), torch.randn(3)
    q = tr.Normal(loc.as_subclass(Tagged), 2.0)
    assert type(q.rsample()) is type(q.log_prob(value)) is Tagged
    torch.testing.assert_close(q.log_prob(value), td.Normal(loc, 2.0).log_prob(value))


def test_the_meta_device_and_fake_tensors():
    assert step(torch.ones(3, device="meta"), torch.ones(3, device="meta")).is_meta
    with torch._subclasses.FakeTensorMode():
        assert tr.Normal(torch.ones(3), 1.0, validate_args=False).sample((2,)).shape == (2, 3)


@pytest.mark.parametrize("strict", [False, True])
def test_an_exported_program_holds_no_op_of_ours(strict):
    class Draw(torch.nn.Module):
        def forward(self, loc):
            return tr.Normal(loc, 1.0).rsample()

    program = torch.export.export(Draw(), (torch.zeros(4),), strict=strict)
    assert not any("torchreparam" in str(node.target) for node in program.graph.nodes)
    assert program.module()(torch.zeros(4)).ne(program.module()(torch.zeros(4))).all()
