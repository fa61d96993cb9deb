"""REINFORCE on Gymnasium's CartPole. Needs `pip install ".[examples]"`."""

import gymnasium
import torch
from torch import Tensor

import torchreparam as tr

EPISODES = 16  # in each update
DISCOUNT = 0.99


def play(policy: torch.nn.Module, envs: gymnasium.vector.VectorEnv) -> tuple[Tensor, Tensor]:
    """One episode in each environment: rewards and log-probs, both (episodes, steps).

    Both are 0 once an episode has ended.
    """
    state, _ = envs.reset(seed=int(torch.randint(2**31, ())))
    alive = torch.ones(EPISODES, dtype=torch.bool)
    rewards, log_probs = [], []
    while alive.any():
        action, log_prob = tr.Categorical(logits=policy(torch.tensor(state))).sample_and_log_prob()
        state, reward, fell, timed_out, _ = envs.step(action.numpy())
        rewards.append(torch.tensor(reward, dtype=torch.float32) * alive)
        log_probs.append(log_prob * alive)
        alive = alive & ~torch.tensor(fell | timed_out)
    return torch.stack(rewards, 1), torch.stack(log_probs, 1)


def returns_from_each_step(rewards: Tensor) -> Tensor:
    weights = DISCOUNT ** torch.arange(rewards.shape[1])
    return (rewards * weights).flip(1).cumsum(1).flip(1) / weights


def main() -> None:
    torch.manual_seed(0)
    envs = gymnasium.make_vec("CartPole-v1", EPISODES)
    policy = torch.nn.Sequential(torch.nn.Linear(4, 32), torch.nn.Tanh(), torch.nn.Linear(32, 2))
    optimizer = torch.optim.Adam(policy.parameters(), lr=0.01)
    for update in range(200):
        rewards, log_probs = play(policy, envs)
        score = rewards.sum(1).mean().item()
        if update % 10 == 0:
            print(f"update {update:3}  mean return {score:.0f}")
        if score >= 475:  # Gymnasium's mark for solved
            break
        # Episodes are independent, so the others' returns at the same step are a fair baseline.
        cost = -returns_from_each_step(rewards)
        optimizer.zero_grad()
        tr.reinforce(cost, log_probs, baseline=tr.leave_one_out).mean().backward()
        optimizer.step()
    print(f"final mean return {score:.0f} after {update} updates")


if __name__ == "__main__":
    main()
