"""Whole training steps, with their networks and optimizer, on torchreparam and on plain torch."""
