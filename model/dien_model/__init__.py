"""Features, counts, datasets, networks, training and evaluation."""

import os
from pathlib import Path
from tempfile import TemporaryDirectory

# Numba caches kernels beside their source or in the user's cache directory, and fails if neither is writable.
_CACHE_PARENTS = Path(__file__).parent, os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~")  # noqa: PTH111
if "NUMBA_CACHE_DIR" not in os.environ and not any(os.access(path, os.W_OK) for path in _CACHE_PARENTS):
    _kernel_cache = TemporaryDirectory(prefix="dien-kernels-")
    os.environ["NUMBA_CACHE_DIR"] = _kernel_cache.name
