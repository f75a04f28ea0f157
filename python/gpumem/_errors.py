"""The package's exception."""


class Error(RuntimeError):
    """A failure of gpumem, whose message names the cause."""
