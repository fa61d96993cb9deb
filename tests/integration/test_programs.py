"""Every public method under each of torch's transforms and modes, beside the eager result."""

import contextlib
import functools
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from programs import PROGRAMS, counts, example, gamma, results, seeded, total
from torch.testing import assert_close
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.checkpoint import checkpoint, create_selective_checkpoint_contexts

import torchreparam as tr

pytestmark = pytest.mark.usefixtures("backend")


@pytest.fixture(params=PROGRAMS)
def program(request):
    return PROGRAMS[request.param]().double()


@pytest.fixture
def x():
    return example()


def loss_of(program):
    return lambda x: total(program(x))


def test_grad_and_jvp(program, x):
    loss, tangent = loss_of(program), torch.randn_like(x)
    (eager,) = torch.autograd.grad(seeded(loss, x), x)
    assert_close(seeded(torch.func.grad(loss), x), eager)
    assert_close(seeded(torch.func.jvp, loss, (x,), (tangent,))[1], (eager * tangent).sum())
    with torch.autograd.forward_ad.dual_level():
        dual = seeded(loss, torch.autograd.forward_ad.make_dual(x, tangent))
        assert_close(torch.autograd.forward_ad.unpack_dual(dual).tangent, (eager * tangent).sum())


def test_hessians_forward_over_reverse_and_by_batched_gradients(program, x):
    loss = loss_of(program)
    eager = seeded(torch.autograd.functional.hessian, loss, x, vectorize=True)
    assert_close(seeded(torch.func.jacfwd(torch.func.grad(loss), randomness="same"), x), eager)


def test_batched_gradients(program, x):
    loss, upstream = seeded(loss_of(program), x), torch.tensor([1.0, -2.0]).double()
    (single,) = torch.autograd.grad(loss, x, retain_graph=True)
    (batched,) = torch.autograd.grad(loss, x, upstream, is_grads_batched=True)
    assert_close(batched, torch.stack([single, single * -2]))


def test_vmap_with_the_same_randomness_is_a_loop_that_repeats_its_seed(program, backend):
    batch = torch.stack([example(), example()]).detach()
    if backend == "torch" and getattr(program, "function", None) in (counts, gamma):  # by torch's
        with pytest.raises(RuntimeError, match="does not currently support same randomness"):
            torch.func.vmap(program, randomness="same")(batch)
        return
    looped = zip(*(seeded(program, x) for x in batch), strict=True)
    found = seeded(torch.func.vmap(program, randomness="same"), batch)
    assert_close(found, tuple(torch.stack(each) for each in looped))


def test_vmap_with_different_randomness_varies_just_what_a_seed_does(program, x):
    repeats = 40
    looped = [torch.stack(each) for each in zip(*(program(x) for _ in range(repeats)), strict=True)]
    batch = x.expand(repeats, *x.shape)
    for found, eager in zip(
        torch.func.vmap(program, randomness="different")(batch), looped, strict=True
    ):
        assert (found.shape, found.dtype) == (eager.shape, eager.dtype)
        if (eager == eager[0]).all():
            assert_close(found, eager)
        else:
            assert (found != found[0]).any()


@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointing(program, x, reentrant):
    def checkpointed(x):
        return checkpoint(program, x, use_reentrant=reentrant)

    assert_close(results(checkpointed, program, x), results(program, program, x))


def test_autocast_leaves_float32_alone(program, x, request):
    if "last_layer" in request.node.name:
        pytest.skip("its matrix products follow autocast, which test_linear.py checks")
    program, x = program.float(), x.detach().float().requires_grad_()
    found = results(torch.autocast("cpu")(program), program, x)
    assert_close(found, results(program, program, x))


def test_inference_mode(program, x):
    with torch.inference_mode():
        found = seeded(program, x.clone())
    assert_close(found, seeded(program, x))


def test_saved_tensor_hooks_see_all_that_backward_needs(program, x):
    """The packed form is no tensor, and the one that comes back has other strides."""
    packed = []

    def pack(tensor):
        packed.append(tensor.detach().clone())
        return len(packed) - 1

    def hooked(x):
        with torch.autograd.graph.saved_tensors_hooks(pack, unpack):
            return program(x)

    def unpack(position):
        return torch.stack([packed[position]] * 2, -1)[..., 0]

    assert_close(results(hooked, program, x), results(program, program, x))
    assert packed


def test_the_meta_device_gives_shapes_and_dtypes(program, x):
    outputs, _ = results(program, program, x)
    found, _ = results(program.to("meta"), program, x.detach().to("meta").requires_grad_())
    assert all(each.is_meta for each in found)
    assert [(t.shape, t.dtype) for t in found] == [(t.shape, t.dtype) for t in outputs]


class Tagged(torch.Tensor):
    pass


def test_a_tensor_subclass(program, x):
    found = seeded(program, x.as_subclass(Tagged))
    assert any(type(each) is Tagged for each in found)
    assert_close([each.as_subclass(torch.Tensor) for each in found], seeded(program, x))


class Watcher(TorchDispatchMode):
    def __torch_dispatch__(self, op, types, arguments=(), options=None):
        return op(*arguments, **(options or {}))


@pytest.mark.parametrize("reentrant", [False, True])
@pytest.mark.parametrize("watched", ["forward", "backward"])
def test_a_dispatch_mode_over_half_of_a_checkpointed_step(program, x, watched, reentrant):
    with contextlib.ExitStack() as modes:

        def checkpointed(x):
            with Watcher() if watched == "forward" else contextlib.nullcontext():
                outputs = checkpoint(program, x, use_reentrant=reentrant)
            if watched == "backward":
                modes.enter_context(Watcher())
            return outputs

        found = results(checkpointed, program, x)
    assert_close(found, results(program, program, x))


def test_a_selective_checkpoint_that_keeps_every_draw(native):
    def policy(_, op, *__, **___):
        return torch.Tag.nondeterministic_seeded in op.tags

    def step(scale):
        return torch.rand(5) * tr.Normal(0.0, scale).rsample((5,)).square()

    scale = torch.ones((), requires_grad=True)
    contexts = functools.partial(create_selective_checkpoint_contexts, policy)
    found = checkpoint(step, scale, use_reentrant=False, context_fn=contexts).sum()
    assert_close(torch.autograd.grad(found, scale)[0], 2 * found)


def test_autocast_leaves_a_learned_covariance_alone():
    covariance = torch.tensor([[1, 0.999], [0.999, 1]])
    family = torch.distributions.MultivariateNormal
    module = tr.nn.Distribution(family, loc=torch.zeros(2), covariance_matrix=covariance)
    with torch.autocast("cpu"):
        assert_close(module.covariance_matrix, covariance)


@pytest.mark.parametrize(("batch", "draws"), [(15, 0), (15, 1), (16, 0), (0, 16), (0, 17), (17, 2)])
def test_draws_around_the_most_dimensions_that_the_kernels_take(batch, draws):
    sure, shape = torch.tensor([0.0, 1.0]).view(*[1] * batch, 2), [1] * draws
    assert tr.Categorical(sure).sample(shape).equal(torch.ones([1] * (batch + draws)).long())
    assert tr.Multinomial(3, sure).sample(shape).flatten().tolist() == [0, 3]
    assert tr.multinomial(sure).indices.item() == 1
    assert tr.Normal(sure, 1.0).rsample(shape).dim() == draws + batch + 1


def test_python_threads_with_a_generator_each():
    loc, logits = torch.randn(40_000, requires_grad=True), torch.randn(300, 100, requires_grad=True)

    def work(seed):
        options = {"generator": torch.Generator().manual_seed(seed)}
        outputs = (
            *tr.Normal(loc, log_scale=loc).rsample_and_log_prob(**options),
            *tr.Categorical(logits=logits).sample_and_log_prob(**options),
            *tr.Multinomial(50, logits=logits).sample_and_log_prob(**options),
        )
        # With `create_graph`, backward calls into Python and so needs the GIL.
        return outputs, torch.autograd.grad(total(outputs), [loc, logits], create_graph=seed > 3)

    with ThreadPoolExecutor(4) as pool:
        assert_close(list(pool.map(work, range(8))), [work(seed) for seed in range(8)])
