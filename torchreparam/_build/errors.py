class BuildError(RuntimeError):
    """An extension could not be built or loaded. The message gives the cause and the fix."""
