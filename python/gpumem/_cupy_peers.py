"""Lets one GPU reach CuPy's arrays on another.

CuPy turns CUDA's peer access on by itself, but that covers only memory from cudaMalloc. The pages that
gpumem maps must be opened to each peer, so gpumem has to learn which devices the script uses together.
"""

import functools
import warnings

import cupy

from . import _cupy_patch, _library

_runtime = cupy.cuda.runtime
_devices_in_use: set[int] = set()


def _others(device: int) -> list[int]:
    return [other for other in range(_runtime.getDeviceCount()) if other != device]


def all_can_reach(device: int) -> bool:
    """Reports whether every other visible device could be given access to this one's memory."""
    return all(_runtime.deviceCanAccessPeer(other, device) for other in _others(device))


@functools.cache
def _admit(owner: int, peer: int) -> None:
    if _runtime.deviceCanAccessPeer(peer, owner):
        _library.load().call("add_peer", owner, peer)


def connect(device: int) -> None:
    """Records that the script uses a device, and makes it a peer of each other device in use.

    Unused devices are left alone, so that they get no CUDA context. CuPy gives no sign before it copies between two devices, so
    this cannot wait until access is needed.
    """
    _devices_in_use.add(device)
    for other in _others(device):
        if other in _devices_in_use or _library.load().stats(other).reserved:  # PyTorch may be using it
            _admit(device, other)
            _admit(other, device)


class _KernelWarnings:
    """Replaces the module `warnings` in CuPy's code that launches kernels, to learn which devices are in use.

    That code warns before a kernel gets an array of another device. If the kernel allocates nothing, as in ``a += 1``, the warning
    is the only sign that the current device is in use.
    """

    def __getattr__(self, name: str) -> object:
        connect(_runtime.getDevice())
        return getattr(warnings, name)


def install() -> None:
    """Watches for the peer access that CuPy or the script turns on."""

    @functools.wraps(_runtime.deviceEnablePeerAccess)
    def enable_peer_access(peerDevice: int) -> None:
        _runtime._deviceEnsurePeerAccess(peerDevice)  # the original would fail if add_peer had turned access on already
        _admit(peerDevice, _runtime.getDevice())

    _cupy_patch.set_runtime_function(enable_peer_access)
    cupy._core._kernel.warnings = _KernelWarnings()
