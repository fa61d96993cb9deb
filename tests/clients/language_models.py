"""distilgpt2 and Hugging Face's own filters. `make test-clients` runs this folder."""

import io
import re
import runpy
from contextlib import redirect_stdout
from pathlib import Path

import numpy as np
import pytest
import torch
import transformers

import torchreparam as tr
from benchmarks.models.cli import MODELS

ROOT = Path(__file__).parents[2]
pytestmark = pytest.mark.usefixtures("native")


@pytest.fixture(scope="module")
def printed():
    """What the example prints."""
    with pytest.MonkeyPatch.context() as patch, redirect_stdout(io.StringIO()) as output:
        # The draws follow the model's rounding, so any machine may see any seed's rewards. Over
        # eight seeds, ten steps gain 1.0 or more; six gain as little as 0.35.
        patch.setattr("sys.argv", ["grpo.py", "--steps", "10"])
        runpy.run_path(str(ROOT / "examples/grpo.py"), run_name="__main__")
    return output.getvalue()


def test_grpo_starts_each_step_on_policy_and_raises_the_reward(printed):
    rewards, gaps = np.array(re.findall(r"reward (\S+) .* within (\S+) of 1", printed), float).T
    assert gaps.max() < 1e-3  # the model's own rounding, with and without its cache
    assert rewards[-2:].mean() > rewards[:2].mean() + 0.5


def test_token_scores_agree_with_torchs_in_less_memory(printed):
    logits_size = float(re.search(r"classes: (\S+) MiB", printed)[1])
    rows = re.findall(r"perplexity (\S+), mean entropy (\S+), \S+ ms, peak (\S+) MiB", printed)
    theirs, ours = np.array(rows, float)
    np.testing.assert_allclose(ours[:2], theirs[:2], rtol=1e-4)
    assert 10 < ours[0] < 200  # English, and not tokens that are off by one
    assert logits_size <= ours[2] < 1.1 * logits_size < theirs[2] / 2


@pytest.mark.parametrize(
    "settings",
    [
        {"temperature": 0.8, "top_p": 0.9},
        {"top_k": 50},
        {"temperature": 1.3, "min_p": 0.05},
        {"temperature": 0.7, "top_k": 200, "top_p": 0.95, "min_p": 0.01},
    ],
)
def test_generate_has_the_same_distribution_for_the_same_settings(settings):
    config = transformers.GPT2Config(n_layer=1, n_embd=8, n_head=1, initializer_range=1.0)
    output = (
        transformers.GPT2LMHeadModel(config)
        .eval()
        .generate(
            torch.randint(1000, (4, 3)),
            **{"do_sample": True, "top_k": 0, "max_new_tokens": 2, "pad_token_id": 50256}
            | settings,
            **dict.fromkeys(["return_dict_in_generate", "output_scores", "output_logits"], True),
        )
    )
    theirs = torch.stack(output.scores).log_softmax(-1)
    torch.testing.assert_close(
        tr.Categorical(logits=torch.stack(output.logits), **settings).logits, theirs
    )


@pytest.mark.parametrize("side", MODELS["decoding"].sides)
def test_every_side_of_the_decoding_benchmark_scores_its_draw_under_the_nucleus(side):
    model, logits = MODELS["decoding"], 3 * torch.randn(16, 1000)
    token, log_prob = model.sides[side](logits)
    kept = transformers.TopPLogitsWarper(0.9)(None, logits.double()).log_softmax(-1)
    torch.testing.assert_close(log_prob, kept[range(16), token].float())
    assert -8 < model.on(model.sides[side])()[0] < -1
