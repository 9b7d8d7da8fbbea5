"""The exceptions of the library."""


class CheckpointError(ValueError):
    """A checkpoint is damaged, or does not fit the optimizer that it was given to."""
