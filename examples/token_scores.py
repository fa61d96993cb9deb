"""Scores a text's tokens under a language model, as the learner in RL fine-tuning does.

Needs `pip install transformers`, and downloads distilgpt2 (350 MB) at the first run.
"""

import argparse
import json
import statistics
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import torch
from torch import Tensor
from transformers import AutoModelForCausalLM, AutoTokenizer

import torchreparam as tr

TEXT = (
    "The ferry left the harbour an hour late, because the fog would not lift. Most of the "
    "passengers stayed inside and drank coffee, but a few stood at the rail and watched the town "
    "fade behind them. By noon the sun had come out, and the island lay straight ahead, low and "
    "green. Nobody had told the people waiting on the pier about the delay, and they had begun to "
    "wonder whether the boat was coming at all. When it finally tied up, the first thing to be "
    "carried ashore was a crate of lemons."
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


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="distilbert/distilgpt2", help="a name or a folder")
    parser.add_argument("--text", default=TEXT)
    options = parser.parse_args()

    tokenizer = AutoTokenizer.from_pretrained(options.model)
    text = tokenizer(options.text, return_tensors="pt", truncation=True).input_ids
    if text.shape[1] < 2:
        parser.error("--text must have at least two tokens")
    with torch.no_grad():
        logits = AutoModelForCausalLM.from_pretrained(options.model)(text[:, :-1]).logits[0]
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
    surprises = [tokenizer.decode(tokens[at]) for at in log_prob.argsort()[:5]]
    print(f"the least expected tokens: {surprises}")


if __name__ == "__main__":
    main()
