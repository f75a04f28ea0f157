"""Named pools."""

import contextlib
import ctypes
import threading

from . import _imports, _library, _sleep


class _Entered(threading.local):
    def __init__(self) -> None:
        self.pools: list[tuple[Pool, contextlib.ExitStack]] = []


_entered = _Entered()


def innermost(device: int) -> int:
    """Returns the id of the pool that this thread entered last on a device, or 0."""
    return next((pool.id for pool, _ in reversed(_entered.pools) if pool.device == device), 0)


class Pool:
    """A named part of one device's memory, which can have its own limit and can sleep on its own.

    Inside ``with pool:``, the thread's new tensors and arrays on that device go to the pool. Two Pool objects with the same name
    and device refer to the same pool.

    A `read_only` pool keeps its copy in host memory after a wake, so that a later sleep copies only what has changed. A `plain`
    pool has the kind of memory that cudaMalloc gives, as cudaIpcGetMemHandle and NCCL's registration need, and cannot sleep.
    """

    def __init__(
        self, name: str, *, limit: int | None = None, read_only: bool = False, plain: bool = False, device: int | None = None
    ) -> None:
        if read_only and plain:
            raise ValueError("a plain pool cannot sleep, so it cannot be read-only")
        if "\0" in name:
            raise ValueError("a pool's name cannot have a null character")
        if limit is not None:
            _library.checked_size(limit, "a limit")
        self.name, self.device = name, _imports.device_or_current(device)
        kind = _library.POOL_PLAIN if plain else _library.POOL_READ_ONLY if read_only else _library.POOL_SLEEPABLE
        opened = ctypes.c_uint64()
        _library.load().call("pool_open", self.device, name.encode(), kind, opened)
        self.id, self._closed = opened.value, False
        if limit is not None:
            self.set_limit(limit)

    def __repr__(self) -> str:
        return f"gpumem.Pool({self.name!r}, device={self.device})"

    def __enter__(self) -> "Pool":
        with contextlib.ExitStack() as routes:
            for library in _imports.libraries():
                routes.enter_context(library.route_to(self.device, self.id))
            _entered.pools.append((self, routes.pop_all()))
        return self

    def __exit__(self, *_: object) -> None:
        # Generators and coroutines can leave pools out of order. If this pool is not the innermost, the pools inside it are left
        # too, and then entered again.
        pool, routes = _entered.pools.pop()
        routes.close()
        if pool is not self:
            try:
                self.__exit__()
            finally:
                pool.__enter__()

    def set_limit(self, size: int | None) -> None:
        """Bounds the bytes of the pool's tensors and arrays. None lifts the bound."""
        _library.load().call("pool_set_live_limit", self.id, 0 if size is None else _library.checked_size(size, "a limit"))

    def memory(self) -> dict[str, int]:
        """Returns the bytes that are live in the pool, the bytes that it holds, and its limit or 0."""
        usage = _library.PoolUsage()
        _library.load().call("pool_usage", self.id, usage)
        return {"live": usage.live, "reserved": usage.reserved, "limit": usage.live_limit}

    def sleep(self, *, discard: bool = False) -> None:
        """Like `gpumem.sleep`, but for this pool alone. With `discard`, the pool's contents are not saved."""
        with _sleep.falling_asleep():
            _library.load().call("pool_sleep", self.id, not discard)

    def wake(self) -> None:
        """Undoes `sleep`."""
        with _sleep.changing():
            _library.load().call("pool_wake", self.id)

    def close(self) -> None:
        """Closes this Pool object. The pool itself closes once every Pool of its name is closed.

        The pool's tensors stay valid. But if the pool is asleep when it closes, they never wake.
        """
        if not self._closed:
            self._closed = True
            with _sleep.changing():
                _library.load().call("pool_close", self.id)
