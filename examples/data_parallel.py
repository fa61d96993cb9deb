"""Bayesian linear regression under DistributedDataParallel, with the data split between the ranks.

torchrun --nproc-per-node 2 examples/data_parallel.py
"""

import hashlib
import sys

import torch
from torch import Tensor, distributed, nn

import torchreparam as tr

ROWS, NOISE, STEPS = 512, 0.5, 600
TRUE_WEIGHTS = torch.tensor([1.0, -2.0, 0.5])


class Regression(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.posterior = tr.nn.Normal(torch.zeros(3), torch.full((3,), 0.1))

    def forward(self, x: Tensor, y: Tensor) -> Tensor:
        """The negative ELBO a row. DDP averages the gradients only of what `forward` computes."""
        weights = self.posterior.rsample((16,))
        fit = tr.Normal(weights @ x.T, NOISE).log_prob(y).mean()
        return tr.kl_divergence(self.posterior, tr.Normal(0.0, 1.0)).sum() / ROWS - fit


def main() -> None:
    distributed.init_process_group("gloo")
    rank, ranks = distributed.get_rank(), distributed.get_world_size()
    torch.manual_seed(0)  # the same data on every rank
    x = torch.randn(ROWS, 3)
    y = x @ TRUE_WEIGHTS + NOISE * torch.randn(ROWS)
    model = nn.parallel.DistributedDataParallel(Regression())
    posterior = model.module.posterior

    torch.manual_seed(1 + rank)  # from here on, each rank has its own noise
    first_draw = posterior.sample()[0]
    optimizer = torch.optim.Adam(model.parameters(), lr=0.05)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, STEPS)
    for _ in range(STEPS):
        optimizer.zero_grad()
        model(x[rank::ranks], y[rank::ranks]).backward()
        optimizer.step()
        schedule.step()

    exact = torch.linalg.solve(x.T @ x + NOISE**2 * torch.eye(3), x.T @ y)
    parameters = nn.utils.parameters_to_vector(model.parameters()).detach()
    sys.stdout.write(  # one write, so that the ranks' lines don't mix
        f"rank {rank} on {tr.backend()}: first draw {first_draw:.6f}, "
        f"parameters {hashlib.sha256(parameters.numpy().tobytes()).hexdigest()[:12]}, "
        f"{(posterior.mean - exact).abs().max():.4f} from the exact posterior mean\n"
    )
    distributed.destroy_process_group()


if __name__ == "__main__":
    main()
