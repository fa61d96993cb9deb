"""What all ops share: the choice of back end, autograd, noise and validation."""
