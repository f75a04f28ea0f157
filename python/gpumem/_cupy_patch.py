"""Changes CuPy's classes and modules in place, so that references taken earlier see the change too.

Python refuses to change a compiled class, or to give an instance of one another class, so this module uses CPython's C interface.
"""

import ctypes
import gc
import sys
from collections.abc import Callable


def set_class(instance: object, subclass: type) -> None:
    """Does ``instance.__class__ = subclass``. The subclass must add no fields, so it needs ``__slots__ = ()``."""
    assert subclass.__base__ is type(instance) and subclass.__basicsize__ == type(instance).__basicsize__
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(subclass))  # an object owns a reference to its class
    last_word_of_header = id(instance) + object.__basicsize__ - ctypes.sizeof(ctypes.c_void_p)
    ctypes.c_void_p.from_address(last_word_of_header).value = id(subclass)


def set_method(cls: type, method: Callable[..., object]) -> None:
    """Replaces the method of `cls` that has the same name as `method`."""
    (members,) = gc.get_referents(vars(cls))  # the dictionary behind the read-only view
    members[method.__name__] = method
    ctypes.pythonapi.PyType_Modified(ctypes.py_object(cls))


def set_runtime_function(function: Callable[..., object]) -> None:
    """Replaces the function of the same name in ``cupy.cuda.runtime``. CuPy's compiled code still calls the original."""
    # cupy.cuda.runtime copies the other module's names when it is imported, so both need the change.
    for name in ("cupy_backends.cuda.api.runtime", "cupy.cuda.runtime"):
        if name in sys.modules:
            setattr(sys.modules[name], function.__name__, function)
