"""The ops on rows of logits or weights."""

# The pickle of a subclass that stores its own attributes may name it here.
from torchreparam._ops.rows.row import Rows as Rows
