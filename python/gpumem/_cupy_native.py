"""The functions of _cupy_native.c, which says what each does. Loading them does not start libgpumem.so."""

import ctypes
from ctypes import PYFUNCTYPE, c_char_p, c_int, c_int32, c_size_t, c_ssize_t, c_uint64, c_void_p, py_object

from . import _library

_file = ctypes.PyDLL(str(_library.path("cupy_native.so")))

bind = PYFUNCTYPE(py_object, py_object)(("gpumem_cupy_bind", _file))
connect = PYFUNCTYPE(None, c_void_p, c_void_p, c_void_p, c_void_p, c_void_p)(("gpumem_cupy_connect", _file))
describe = PYFUNCTYPE(_library.Stream, c_size_t, c_int32)(("gpumem_cupy_describe", _file))
new_memory = PYFUNCTYPE(py_object, c_ssize_t)(("gpumem_cupy_new_memory", _file))
fill = PYFUNCTYPE(c_int, py_object, py_object, c_uint64, c_char_p)(("gpumem_cupy_fill", _file))
