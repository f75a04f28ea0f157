"""Makes a CuPy array on gpumem. Start it with `gpumem run python cupy_arrays.py`."""

import cupy
import gpumem

pool = cupy.get_default_memory_pool()
x = cupy.zeros(64 << 20, dtype=cupy.uint8)
assert pool.used_bytes() == gpumem.memory()["live"] == 64 << 20

del x
pool.free_all_blocks()
assert gpumem.memory()["reserved"] == 0
