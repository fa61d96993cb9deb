"""Fine-tunes distilgpt2 by GRPO to write about the sea, and then times the scoring of its tokens.

The sampler draws with a temperature and top-p, and stores the classes that it kept. The trainer
scores over those same classes, so its ratios start at 1 and its gradient is that of the policy
which was sampled. Needs `pip install transformers`, and downloads 350 MB at the first run.
"""

import argparse
import json
import statistics
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor
from transformers import AutoModelForCausalLM, AutoTokenizer

import torchreparam as tr

PROMPT = "We sailed out of the harbour and saw"
WORDS = "sea", "water", "wave", "ocean", "ship", "boat", "island", "shore", "coast", "beach"
GROUP, LENGTH = 16, 12  # completions of the prompt, and tokens in each
TEMPERATURE, TOP_P, CLIP = 0.8, 0.9, 0.2
TEXT = (
    "The ferry left the harbour an hour late, because the fog would not lift. Most of the "
    "passengers stayed inside and drank coffee, but a few stood at the rail and watched the town "
    "fade behind them. By noon the sun had come out, and the island lay straight ahead, low and "
    "green. Nobody had told the people waiting on the pier about the delay, and they had begun to "
    "wonder whether the boat was coming at all. When it finally tied up, the first thing to be "
    "carried ashore was a crate of lemons."
)


class Rollout(NamedTuple):
    text: Tensor  # the prompt's tokens, then those that were drawn
    log_prob: Tensor  # (GROUP, LENGTH)
    kept: Tensor  # (GROUP, LENGTH, the most classes that were kept), padded with -1


@torch.no_grad()
def generate(model: Any, prompt: Tensor) -> Rollout:
    text, log_probs, kept, cache = [prompt.expand(GROUP, -1)], [], [], None
    for _ in range(LENGTH):
        output = model(text[-1], past_key_values=cache, logits_to_keep=1)
        policy = tr.Categorical(logits=output.logits, temperature=TEMPERATURE, top_p=TOP_P)
        token, log_prob = policy.sample_and_log_prob()
        text.append(token)
        log_probs.append(log_prob)
        kept.append(policy.kept_classes())
        cache = output.past_key_values
    most = max(each.shape[-1] for each in kept)
    kept = [torch.nn.functional.pad(each, (0, most - each.shape[-1]), value=-1) for each in kept]
    return Rollout(torch.cat(text, 1), torch.cat(log_probs, 1), torch.cat(kept, 1))


def update(
    model: Any, optimizer: torch.optim.Optimizer, rollout: Rollout, rewards: Tensor
) -> tuple[float, float]:
    """One clipped step. Returns how far the ratios were from 1, and the mean entropy."""
    logits = model(rollout.text[:, :-1], logits_to_keep=LENGTH).logits
    policy = tr.Categorical(logits=logits, temperature=TEMPERATURE, among=rollout.kept)
    log_prob, entropy = policy.log_prob_and_entropy(rollout.text[:, -LENGTH:])
    ratio = (log_prob - rollout.log_prob).exp()
    advantage = ((rewards - rewards.mean()) / (rewards.std() + 1e-4)).unsqueeze(-1)
    gain = torch.minimum(ratio * advantage, ratio.clamp(1 - CLIP, 1 + CLIP) * advantage)
    optimizer.zero_grad()
    (-gain - 0.01 * entropy).mean().backward()
    optimizer.step()
    return (ratio - 1).abs().max().item(), entropy.mean().item()


def train(model: Any, tokenizer: Any, steps: int) -> None:
    prompt = tokenizer(PROMPT, return_tensors="pt").input_ids
    optimizer = torch.optim.Adam(model.parameters(), lr=3e-5)
    for number in range(steps):
        rollout = generate(model, prompt)
        completions = tokenizer.batch_decode(rollout.text[:, -LENGTH:])
        rewards = torch.tensor([float(sum(w in each for w in WORDS)) for each in completions])
        gap, entropy = update(model, optimizer, rollout, rewards)
        update(model, optimizer, rollout, rewards)  # off-policy, so the clip comes into play
        print(
            f"step {number:2}  reward {rewards.mean():.2f}  entropy {entropy:.2f}  "
            f"ratios within {gap:.0e} of 1  {completions[0]!r}"
        )


Score = Callable[[Tensor, Tensor], tuple[Tensor, Tensor]]


def ours(logits: Tensor, tokens: Tensor) -> tuple[Tensor, Tensor]:
    return tr.Categorical(logits=logits, validate_args=False).log_prob_and_entropy(tokens)


def torchs(logits: Tensor, tokens: Tensor) -> tuple[Tensor, Tensor]:
    policy = torch.distributions.Categorical(logits=logits, validate_args=False)
    return policy.log_prob(tokens), policy.entropy()


def step(score: Score, logits: Tensor, tokens: Tensor) -> tuple[Tensor, Tensor]:
    """Forward, then backward as far as the logits."""
    log_prob, entropy = score(logits, tokens)
    torch.autograd.grad((log_prob + 0.01 * entropy).sum(), logits)
    return log_prob.detach(), entropy.detach()


def median_seconds(score: Score, logits: Tensor, tokens: Tensor) -> float:
    times = []
    for _ in range(9):
        start = time.perf_counter()
        step(score, logits, tokens)
        times.append(time.perf_counter() - start)
    return statistics.median(times)


def peak_bytes(score: Score, logits: Tensor, tokens: Tensor) -> int:
    """The most that the step's tensors take at once, by torch's profiler."""
    with torch.profiler.profile(profile_memory=True) as profile:
        step(score, logits, tokens)
    with tempfile.TemporaryDirectory() as folder:
        profile.export_chrome_trace(path := f"{folder}/trace.json")
        events = json.loads(Path(path).read_text())["traceEvents"]
    in_use = peak = 0
    for event in sorted((e for e in events if e.get("name") == "[memory]"), key=lambda e: e["ts"]):
        in_use += event["args"]["Bytes"]
        peak = max(peak, in_use)
    return peak


def compare_scores(model: Any, tokenizer: Any) -> None:
    """Over the whole vocabulary, which is all that torch's class can score."""
    text = tokenizer(TEXT, return_tensors="pt").input_ids
    with torch.no_grad():
        logits = model(text[:, :-1]).logits[0]
    logits, tokens = logits.requires_grad_(), text[0, 1:]

    print(f"{len(tokens)} tokens of {logits.shape[1]:,} classes: {logits.nbytes / 2**20:.1f} MiB")
    for name, score in ("torch.distributions", torchs), ("torchreparam", ours):
        log_prob, entropy = step(score, logits, tokens)
        print(
            f"{name:<20} perplexity {log_prob.mean().neg().exp():.3f}, "
            f"mean entropy {entropy.mean():.4f}, "
            f"{median_seconds(score, logits, tokens) * 1e3:.1f} ms, "
            f"peak {peak_bytes(score, logits, tokens) / 2**20:.1f} MiB"
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="distilbert/distilgpt2", help="a name or a folder")
    parser.add_argument("--steps", type=int, default=10)
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()

    torch.manual_seed(options.seed)
    tokenizer = AutoTokenizer.from_pretrained(options.model)
    # With dropout, the trainer's logits would not be the sampler's.
    model = AutoModelForCausalLM.from_pretrained(options.model).eval()
    train(model, tokenizer, options.steps)
    compare_scores(model, tokenizer)


if __name__ == "__main__":
    main()
