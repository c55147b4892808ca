"""Numba decorators for CPU kernels."""

import inspect
import zlib
from collections.abc import Callable
from pathlib import Path
from typing import Any, cast

from numba import njit


def jit_cached[F: Callable[..., Any]](function: F) -> F:
    """Compile a kernel that Python calls, without the GIL. An edit to any file in its directory invalidates the cache.

    Numba watches only the kernel's own file, but names the cache after the function.
    """
    directories = {Path(inspect.getfile(function)).parent, Path(__file__).parent}  # the second has the SIMD intrinsics
    sources = sorted(source for directory in directories for source in directory.glob("*.py"))
    function.__qualname__ += f"_{zlib.crc32(b''.join(map(Path.read_bytes, sources))):08x}"
    return cast(F, njit(cache=True, nogil=True)(function))


def jit_no_alloc[F: Callable[..., Any]](function: F) -> F:
    """Compile a function that only kernels call. It cannot allocate, which avoids slow reference counting."""
    options: dict[str, Any] = {"_nrt": False, "no_cpython_wrapper": True, "no_cfunc_wrapper": True}
    return cast(F, njit(error_model="numpy", **options)(function))
