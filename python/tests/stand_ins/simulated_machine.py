"""Puts the simulated device in place of a GPU."""

import ctypes
import struct

from gpumem import _library


def start(devices, device_bytes=0):
    """Opens the library before the package does. Only the first open chooses the machine."""
    get_api = ctypes.CDLL(str(_library.path())).gpumem_get_api
    get_api.restype = ctypes.POINTER(ctypes.c_void_p)
    _version, _last_error, _release, open_library = get_api(_library.VERSION)[:4]
    assert ctypes.CFUNCTYPE(ctypes.c_int, ctypes.c_char_p)(open_library)(struct.pack("iq", devices, device_bytes)) == 0
