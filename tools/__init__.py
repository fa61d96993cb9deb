"""Scripts for developers. None is installed."""
