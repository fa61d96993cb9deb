"""What the examples on scikit-learn's digits share: options, data and the training loop."""

import argparse
import statistics
import time
from collections.abc import Callable

import torch
from sklearn.datasets import load_digits
from torch import Tensor
from tqdm import tqdm

BATCH = 100


def parser(description: str | None, plot: str, epochs: int) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("--torch", action="store_true", help="run on torch.distributions instead")
    parser.add_argument("--epochs", type=int, default=epochs)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--plot", default=plot, help="the file to save the plot in")
    return parser


def load() -> tuple[tuple[Tensor, Tensor], tuple[Tensor, Tensor]]:
    """Images of 64 pixels in [0, 1] with their labels: 1,500 to train on and 297 held out."""
    digits = load_digits()
    order = torch.randperm(len(digits.target), generator=torch.Generator().manual_seed(0))
    images = torch.tensor(digits.data, dtype=torch.float32)[order] / 16
    labels = torch.tensor(digits.target)[order]
    return (images[:1500], labels[:1500]), (images[1500:], labels[1500:])


def train(
    model: torch.nn.Module,
    loss_of: Callable[..., Tensor],
    data: tuple[Tensor, ...],
    epochs: int,
    learning_rate: float,
    after_epoch: Callable[[], None] = lambda: None,
) -> list[float]:
    """Prints the median time of a whole step, and returns each epoch's mean loss."""
    optimizer = torch.optim.Adam(model.parameters(), lr=learning_rate)
    history, seconds = [], []
    for _ in (bar := tqdm(range(epochs), unit="epoch")):
        losses = []
        for batch in torch.randperm(len(data[0])).split(BATCH):
            start = time.perf_counter()
            optimizer.zero_grad()
            loss = loss_of(*(each[batch] for each in data))
            loss.backward()
            optimizer.step()
            seconds.append(time.perf_counter() - start)
            losses.append(loss.item())
        history.append(statistics.mean(losses))
        after_epoch()
        bar.set_postfix(loss=f"{history[-1]:.2f}", refresh=False)
    print(f"{statistics.median(seconds) * 1e3:.2f} ms a step")
    return history
