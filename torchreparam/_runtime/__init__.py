"""The back end's mode, the build, and torch's private parts."""
