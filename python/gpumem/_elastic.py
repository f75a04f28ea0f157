"""Elastic tensors, whose rows can gain and lose memory, and the budget that says how much memory they may have."""

import ctypes
import math
import operator
from collections.abc import Sequence
from typing import Any

from . import _imports, _library, _pool
from ._errors import Error


class _Buffer:
    """An elastic buffer in libgpumem.so. It is freed when the last tensor over it is deleted."""

    def __init__(self, size: int, device: int) -> None:
        # Pages are already mapped when a call returns, so it is enough to name the default stream, whichever streams use the
        # tensor.
        self.stream = _library.Stream(0, device, _library.STREAM_UNDECLARED_USES)
        library, address = _library.load(), ctypes.c_void_p()
        library.call("elastic_alloc", self.stream, _library.checked_size(size, "an elastic tensor"), _pool.innermost(device), address)
        self.address, self.size, self.device = address.value, size, device
        self._free = library.functions["free_quickly"]

    def __del__(self) -> None:
        if hasattr(self, "_free"):  # it is missing if the allocation failed
            self._free(self.address)


class Elastic:
    """A tensor with fixed addresses, which has memory only under the rows that were given to `back`. `elastic` makes one.

    A kernel that touches any other row destroys the CUDA context. Printing the whole tensor runs such a kernel.
    """

    def __init__(self, shape: Sequence[int], dtype: object, device: int | None = None) -> None:
        shape = tuple(map(operator.index, shape))
        if not shape or min(shape) <= 0:
            raise ValueError(f"an elastic tensor of shape {shape}")
        device = _imports.device_or_current(device)

        def allocate(item_size: int) -> _Buffer:
            self._rows, self._row_size = shape[0], math.prod(shape[1:]) * item_size
            self._buffer = _Buffer(self._rows * self._row_size, device)
            return self._buffer

        tensors = (library.wrap(allocate, shape, dtype) for library in _imports.libraries())
        self.tensor: Any = next((tensor for tensor in tensors if tensor is not None), None)
        """A torch.Tensor for one of PyTorch's dtypes, and otherwise a cupy.ndarray."""
        if self.tensor is None:
            raise TypeError(f"{dtype!r} is not one of PyTorch's dtypes, and CuPy is not imported")

    def back(self, start: int, stop: int) -> None:
        """Gives memory to ``tensor[start:stop]``. New rows are not zeroed.

        If there is no room for the whole range, it raises `OutOfMemoryError` and backs no new row.
        """
        _library.load().call("elastic_back", self._buffer.address, self._buffer.stream, *self._bytes(start, stop))

    def give_back(self, start: int, stop: int) -> None:
        """Frees the memory of ``tensor[start:stop]``, once the work that is queued so far has finished. It does not wait."""
        _library.load().call("elastic_give_back", self._buffer.address, *self._bytes(start, stop))

    def _bytes(self, start: int, stop: int) -> tuple[int, int]:
        start, stop = operator.index(start), operator.index(stop)
        if not 0 <= start <= stop <= self._rows:
            raise IndexError(f"rows {start} to {stop} of an elastic tensor that has {self._rows}")
        return start * self._row_size, (stop - start) * self._row_size


def elastic(shape: Sequence[int], dtype: object, device: int | None = None) -> Elastic:
    """Returns an `Elastic` with no memory yet, in the pool that the thread has entered, if any. It may be larger than the device."""
    return Elastic(shape, dtype, device)


class Budget:
    """Measures the memory that a warm-up in its ``with`` block needs, and sets that much aside for later steps.

    Elastic tensors may use the rest. `budget` makes a Budget.
    """

    def __init__(self, device: int | None = None) -> None:
        self._device, self._bytes = _imports.device_or_current(device), -1

    def __enter__(self) -> "Budget":
        _library.load().call("budget_begin", self._device)
        return self

    def __exit__(self, failure: type[BaseException] | None, *_: object) -> None:
        if failure:
            _library.load().functions["budget_end"](self._device, None)
            return
        left = ctypes.c_int64()
        _library.load().call("budget_end", self._device, left)
        self._bytes = left.value

    @property
    def bytes(self) -> int:
        """The bytes that all the device's elastic tensors together may have, including what they have already."""
        if self._bytes < 0:
            raise Error("gpumem: a budget is known only once its `with` block has ended without an error")
        return self._bytes


def budget(device: int | None = None) -> Budget:
    """Returns a `Budget`. In its ``with`` block, capture the graphs and run the largest steps that will come."""
    return Budget(device)
