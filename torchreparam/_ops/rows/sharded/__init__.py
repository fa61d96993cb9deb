"""Rows that are DTensors. `Rows.on_shards` gives this package, whose names stand for the ops."""

from torchreparam._ops.rows.sharded.kept import filtered, likeliest, within
from torchreparam._ops.rows.sharded.ops import are_valid, draw, kl, score

__all__ = ["are_valid", "draw", "filtered", "kl", "likeliest", "score", "within"]
