"""Run by test_processes.py on two ranks: DTensor parameters give what ordinary tensors do."""

import dtensor_shards
import programs
import pytest
import torch
from torch import distributed
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import Replicate, Shard, distribute_tensor

import torchreparam as tr

# torch's own classes can't draw from DTensors.
FUNCTIONS = [each for each in programs.FUNCTIONS if each is not programs.over_torchs]


def draws_by_gammas(a, b):
    kin = tr.Beta(a.exp(), tr.Softplus(b)), tr.StudentT(b.exp() + 2, a), tr.Dirichlet(a.exp())
    return [each for q in kin for each in q.rsample_and_log_prob((2,))]


FUNCTIONS.append(draws_by_gammas)


def run(function, arguments, seed):
    torch.manual_seed(seed)
    outputs = function(*arguments)
    return *outputs, *torch.autograd.grad(
        programs.total(outputs), arguments, materialize_grads=True
    )


def check(function, mesh, placement):
    torch.manual_seed(0)
    # Five rows don't divide evenly between the ranks.
    ordinary = [each.detach().requires_grad_() for each in programs.example(5).chunk(2, -1)]
    spread = [distribute_tensor(each, mesh, [placement]) for each in ordinary]
    # The second rank has another seed, and must still end up with the first one's draws.
    found = [each.full_tensor() for each in run(function, spread, seed=distributed.get_rank())]
    name = f"{function.__name__}, {placement}, {tr.backend()}"
    expected = run(function, ordinary, seed=0)
    torch.testing.assert_close(found, expected, msg=lambda text: f"{name}: {text}")


def check_module(mesh):
    plain, spread = (tr.nn.Normal(torch.arange(5.0), torch.full((5,), 2.0)) for _ in range(2))
    for name, parameter in list(spread.raw.named_parameters()):
        setattr(
            spread.raw, name, torch.nn.Parameter(distribute_tensor(parameter, mesh, [Shard(0)]))
        )
    expected = run(lambda *_: plain.rsample_and_log_prob((3,)), [*plain.parameters()], 0)
    found = run(
        lambda *_: spread.rsample_and_log_prob((3,)), [*spread.parameters()], mesh.get_rank()
    )
    torch.testing.assert_close([each.full_tensor() for each in found], expected)


def check_that_every_rank_refuses_one_shards_bad_value(mesh):
    last_is_bad = distribute_tensor(torch.tensor([1.0, 1, 1, -1]), mesh, [Shard(0)])
    with pytest.raises(ValueError, match="scale"):
        tr.Normal(0.0, last_is_bad)
    with pytest.raises(ValueError, match="support"):
        tr.Categorical(last_is_bad.abs()).log_prob(last_is_bad)
    with pytest.raises(ValueError, match="low and high"):
        tr.TanhNormal(last_is_bad, 1.0).log_prob(last_is_bad - 1)


if __name__ == "__main__":
    distributed.init_process_group("gloo")
    mesh = init_device_mesh("cpu", (2,))
    for function in FUNCTIONS:
        for mode, placement in ("native", Shard(0)), ("torch", Shard(1)), ("native", Replicate()):
            with tr.use_backend(mode):
                check(function, mesh, placement)
    check_module(mesh)
    check_that_every_rank_refuses_one_shards_bad_value(mesh)
    dtensor_shards.check_all(mesh)
    print("all agree")
    distributed.destroy_process_group()
