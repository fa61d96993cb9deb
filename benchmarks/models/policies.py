"""Policies: PPO on a small network, and a language model that decodes."""

import math
from collections.abc import Sequence
from functools import cache
from typing import Any

import torch
from torch import Tensor, nn
from torch import distributions as td

import torchreparam as tr
from benchmarks.models.model import Draws, Model, training
from benchmarks.tokens import sorted_draw
from benchmarks.workload import Step

OBSERVED, ACTIONS, CLIP = 17, 6, 0.2
# The usual 2,048 steps, and then 10 epochs in batches of 64, are 32 times these.
STEPS, EPOCHS = 64, 10
BATCH, TOKENS, TOP_P = 16, 8, 0.9
LOG_ROOT_TWO_PI = math.log(2 * math.pi) / 2


def ppo(draws: Draws) -> Step:
    """64 actions in one environment, then 10 updates on them. Actor and critic are 17-64-64."""
    actor, critic = (
        nn.Sequential(
            nn.Linear(OBSERVED, 64), nn.Tanh(), nn.Linear(64, 64), nn.Tanh(), nn.Linear(64, width)
        )
        for width in (ACTIONS, 1)
    )
    log_std = torch.zeros(ACTIONS, requires_grad=True)
    states, returns = torch.randn(STEPS, OBSERVED), torch.randn(STEPS)
    rollout: list[Tensor] = []

    def loss() -> Tensor:
        actions, old_log_prob, advantage = rollout
        log_prob, entropy = draws(actor(states), log_std, actions)
        ratio = (log_prob - old_log_prob).exp()
        gain = torch.minimum(ratio * advantage, ratio.clamp(1 - CLIP, 1 + CLIP) * advantage)
        misfit = nn.functional.mse_loss(critic(states).squeeze(-1), returns)
        return 0.5 * misfit - gain.mean() - 0.01 * entropy.mean()

    update = training([*actor.parameters(), *critic.parameters(), log_std], loss, 3e-4)

    def step() -> Sequence[Tensor]:
        with torch.no_grad():
            acted = [(*draws(actor(each), log_std), critic(each)) for each in states.split(1)]
            actions, log_prob, values = map(torch.cat, zip(*acted, strict=True))
            rollout[:] = actions, log_prob, returns - values.squeeze(-1)
        return [update()[0] for _ in range(EPOCHS)][-1:]

    return step


# With no action, each draws one and scores it. With one, it gives its log-prob and the entropy.
def _our_policy(loc: Tensor, log_std: Tensor, action: Tensor | None = None) -> Sequence[Tensor]:
    policy = tr.Independent(tr.Normal(loc, log_scale=log_std, validate_args=False), 1, False)
    if action is None:
        return policy.sample_and_log_prob()
    return policy.log_prob(action), policy.entropy()


def _written_policy(loc: Tensor, log_std: Tensor, action: Tensor | None = None) -> Sequence[Tensor]:
    policy = td.Normal(loc, log_std.exp())
    if action is None:
        action = policy.sample()
        return action, policy.log_prob(action).sum(-1)
    return policy.log_prob(action).sum(-1), policy.entropy().sum(-1)


def _careful_policy(loc: Tensor, log_std: Tensor, action: Tensor | None = None) -> Sequence[Tensor]:
    scale, log_norm = log_std.exp(), log_std.sum() + ACTIONS * LOG_ROOT_TWO_PI
    noise = torch.randn_like(loc) if action is None else (action - loc) / scale
    log_prob = -0.5 * noise.square().sum(-1) - log_norm
    if action is None:
        return torch.addcmul(loc, scale, noise), log_prob
    return log_prob, log_norm + ACTIONS / 2


@cache
def _distilgpt2() -> Any:
    from transformers import AutoModelForCausalLM

    return AutoModelForCausalLM.from_pretrained("distilbert/distilgpt2").eval()


def decoding(draws: Draws) -> Step:
    """distilgpt2 writes the first 8 tokens of 16 texts, under `top_p=0.9`."""
    model = _distilgpt2()

    @torch.no_grad()
    def step() -> Sequence[Tensor]:
        token, past, log_probs = torch.full((BATCH,), model.config.bos_token_id), None, []
        for _ in range(TOKENS):
            output = model(token.unsqueeze(-1), past_key_values=past)
            (token, log_prob), past = draws(output.logits[:, -1]), output.past_key_values
            log_probs.append(log_prob)
        return [torch.stack(log_probs).mean()]

    return step


def _our_token(logits: Tensor) -> Sequence[Tensor]:
    return tr.Categorical(None, logits, False, top_p=TOP_P).sample_and_log_prob()


def _written_token(logits: Tensor) -> Sequence[Tensor]:
    from transformers import TopPLogitsWarper

    policy = td.Categorical(logits=TopPLogitsWarper(TOP_P)(None, logits))
    token = policy.sample()
    return token, policy.log_prob(token)


def _careful_token(logits: Tensor) -> Sequence[Tensor]:
    return sorted_draw(*logits.sort(descending=True), TOP_P)


MODELS = [
    Model(ppo, _our_policy, _written_policy, _careful_policy, target=1.5),
    Model(decoding, _our_token, _written_token, _careful_token, target=1.5),
]
