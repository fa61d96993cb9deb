"""The namespace of the ops that compiled code calls: `torch.ops.torchreparam`."""

import torch

# torch notes the caller's file name, and raises if the locale can't decode it. `eval` has none.
library: torch.library.Library = eval('torch.library.Library("torchreparam", "DEF")')
