"""The CUDA calls of the real onnxruntime-gpu wheel during graph capture. `make test` installs the wheel."""

import json
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import onnx
import pytest

from dien_engine.registry import ModelRegistry
from dien_engine.version import STAGES
from harness.variants import publish_variant
from tests.support import fake_cuda

WHEEL = Path(__file__).parents[2] / ".tools/onnxruntime-gpu"
# Launches, copies within the device, and calls that never reach it. The log marks other copies and streams.
CAPTURABLE = re.compile(
    r"__cuda\w+|cudaGetLastError|cudaMem(cpy|set)Async|cublas(GetMathMode|Sge\w+)|cudnn(\w+Descriptor|\w+Forward\w*)"
)

pytestmark = pytest.mark.skipif(not WHEEL.exists(), reason=f"needs the onnxruntime-gpu wheel in {WHEEL}")


@pytest.fixture(scope="module")
def find_uncapturable_calls(tmp_path_factory):
    fake_cuda.build_libraries(WHEEL, libraries := tmp_path_factory.mktemp("cuda"))
    env = os.environ | {"PYTHONPATH": os.pathsep.join([str(WHEEL), *sys.path]), "LD_LIBRARY_PATH": str(libraries)}

    def list_calls(version, *graphs):
        command = [sys.executable, fake_cuda.__file__, version.path, *graphs]
        calls = json.loads(subprocess.check_output(command, env=env))
        assert calls["__cudaLaunchKernel"]
        return {call for call in calls if not CAPTURABLE.fullmatch(call)}

    return list_calls


@pytest.fixture(scope="module")
def format_1(tmp_path_factory):
    shutil.unpack_archive(
        Path(__file__).parents[1] / "fixtures" / "format-1.zip", directory := tmp_path_factory.mktemp("1")
    )
    return ModelRegistry(directory / "models").open_live()


def test_stages_do_not_synchronize_allocate_or_copy_from_host(find_uncapturable_calls, ads, format_1, tmp_path):
    assert (
        find_uncapturable_calls(
            publish_variant(
                ModelRegistry(ads.directory / "models").open_live(), tmp_path, conversions=True, top_steps=8
            ),
            *STAGES,
        )
        == set()
    )
    assert find_uncapturable_calls(format_1, *STAGES) == set()


@pytest.mark.parametrize("operator", ["NonZero(sums)", "Hardmax(sums)"], ids=["data-dependent shape", "no CUDA kernel"])
def test_uncapturable_operator_is_detected(find_uncapturable_calls, format_1, operator, tmp_path):
    signature = '<ir_version: 10, opset_import: ["": 20]> g (int32[U, C, S] ads) => (float[A, B] result)'
    body = f"sums = Cast<to = 1>(ads) output = {operator} flat = Flatten(output) result = Cast<to = 1>(flat)"
    onnx.save(onnx.parser.parse_model(f"{signature} {{ {body} }}"), tmp_path / "graph.onnx")
    assert "cudaMemcpyAsync with the host" in find_uncapturable_calls(format_1, tmp_path / "graph.onnx")
