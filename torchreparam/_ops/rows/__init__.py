"""The ops on rows of logits or weights."""
