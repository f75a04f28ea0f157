"""The package's exceptions."""


class Error(RuntimeError):
    """A failure of gpumem, whose message names the cause."""


class OutOfMemoryError(Error):
    """A call of this package found no room, on the device or on the host. It can be made again once there is."""
