"""Fits a Normal to Normal(5, 5) by reverse KL, then times torchreparam beside torch."""

import statistics
import timeit

import torch

import torchreparam as tr


def fit_by_reverse_kl(target: tr.Normal, steps: int = 1000) -> tr.Normal:
    loc = torch.zeros((), requires_grad=True)
    log_scale = torch.zeros((), requires_grad=True)
    fit = tr.Normal(loc, log_scale=log_scale)  # built once: it sees every optimizer step

    optimizer = torch.optim.Adam([loc, log_scale], lr=0.05)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, steps)
    for _ in range(steps):
        value, log_prob = fit.rsample_and_log_prob((1000,))
        loss = (log_prob - target.log_prob(value)).mean()
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        schedule.step()
    return fit


def milliseconds_per_step(family: type[torch.distributions.Normal]) -> float:
    """The same code runs either class."""
    loc = torch.zeros(1024, 1024, requires_grad=True)
    scale = torch.ones(1024, 1024, requires_grad=True)

    def step() -> None:
        normal = family(loc, scale, validate_args=True)
        log_prob = normal.log_prob(normal.rsample())
        torch.autograd.grad(log_prob.sum(), (loc, scale))

    return 1e3 * statistics.median(timeit.repeat(step, number=1, repeat=30))


def main() -> None:
    torch.manual_seed(0)
    fit = fit_by_reverse_kl(tr.Normal(5.0, 5.0))
    print(f"Fitted to Normal(5, 5): loc {fit.loc.item():.2f}, scale {fit.scale.item():.2f}")

    print(f"Back end: {tr.backend()}")
    ours = milliseconds_per_step(tr.Normal)
    theirs = milliseconds_per_step(torch.distributions.Normal)
    print("rsample, log_prob and backward on 1024 x 1024:")
    print(f"  torch.distributions {theirs:6.2f} ms")
    print(f"  torchreparam        {ours:6.2f} ms ({theirs / ours:.1f}x)")


if __name__ == "__main__":
    main()
