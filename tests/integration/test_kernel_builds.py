"""The kernels as Numba compiles them for other processors, and their cache."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

from dien_model.kernels.simd import FEATURES

KERNEL_TESTS = Path(__file__).parents[1] / "unit/engine/test_kernels.py"


@pytest.mark.parametrize(("name", "features"), [("generic", None), ("haswell", "+avx,+avx2,+fma")])
def test_kernels_match_reference_with_narrower_simd_registers(name, features):
    if name == "haswell" and "+avx2" not in FEATURES:
        pytest.skip("this processor has no AVX2")
    env = os.environ | {"NUMBA_CPU_NAME": name} | ({"NUMBA_CPU_FEATURES": features} if features else {})
    command = [sys.executable, "-m", "pytest", "-q", KERNEL_TESTS, "-k", "kernel_equals"]
    result = subprocess.run(command, env=env, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout


def test_editing_inlined_module_invalidates_kernel_cache(tmp_path):
    (tmp_path / "kernel.py").write_text(
        "from dien_model.kernels.jit import jit_cached\nfrom part import STEP\n"
        "@jit_cached\ndef add(x):\n    return x + STEP\nprint(add(1), len(add.stats.cache_hits))"
    )
    for step, expected_output in (1, "2 0"), (1, "2 1"), (50, "51 0"):
        (tmp_path / "part.py").write_text(f"STEP = {step}")
        assert subprocess.check_output([sys.executable, tmp_path / "kernel.py"], text=True).strip() == expected_output


def test_read_only_installation_caches_kernels_in_a_temporary_directory(tmp_path):
    script = "import os; os.access = lambda *_: False; import dien_cli.main, numba; print(numba.config.CACHE_DIR)"
    env = {name: value for name, value in os.environ.items() if name != "NUMBA_CACHE_DIR"} | {"TMPDIR": str(tmp_path)}
    cache_directory = Path(subprocess.check_output([sys.executable, "-c", script], env=env, text=True).strip())
    assert cache_directory.parent == tmp_path and not cache_directory.exists()
