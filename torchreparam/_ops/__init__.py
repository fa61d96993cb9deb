"""Each op's plain-torch formula, and the choice between that and the kernel."""
