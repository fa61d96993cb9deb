"""A discrete draw far upstream of a supervised loss, trained by one `backward()`.

A router picks one of three linear experts for each input. The loss sees only the chosen expert's
prediction, yet the router learns too, by the score function.
"""

import torch
from torch import Tensor

import torchreparam as tr

EXPERTS = 3


def target(x: Tensor) -> Tensor:
    """Three straight pieces, so each expert can fit one and no expert can fit two."""
    return torch.where(x < -0.5, -2 * x, torch.where(x < 0.5, 3 * x - 1, 2 - x))


def main() -> None:
    torch.manual_seed(0)
    router = torch.nn.Sequential(
        torch.nn.Linear(1, 32), torch.nn.Tanh(), torch.nn.Linear(32, EXPERTS)
    )
    experts = torch.nn.Linear(1, EXPERTS)
    optimizer = torch.optim.Adam([*router.parameters(), *experts.parameters()], lr=0.01)
    for step in range(1500):
        x = torch.rand(256, 1) * 3 - 1.5
        # Four independent draws for each input, so that each is a baseline for the others.
        logits = router(x)
        choice, log_prob = tr.multinomial(logits=logits, num_samples=4, replacement=True)
        cost = (experts(x).gather(1, choice) - target(x)).square()
        loss = tr.reinforce(cost, log_prob, baseline=lambda cost: tr.leave_one_out(cost, dim=1))
        # A fading bonus for entropy keeps the router from settling before the experts differ.
        bonus = 0.5 * max(0.0, 1 - step / 1000) * tr.Categorical(logits=logits).entropy()
        optimizer.zero_grad()
        (loss.mean() - bonus.mean()).backward()
        optimizer.step()
        if step % 300 == 0:
            print(f"step {step:4}  squared error {cost.mean().item():.3f}")

    x = torch.linspace(-1.5, 1.5, 1000)[:, None]
    prediction = experts(x).gather(1, router(x).argmax(1, keepdim=True))
    print(f"final squared error {(prediction - target(x)).square().mean().item():.3f}")


if __name__ == "__main__":
    main()
