"""The real onnxruntime-gpu wheel on fake CUDA libraries, which log its calls and compute nothing.

As a program, it prints the calls that a version's graphs make after warm-up, when a CUDA graph is captured.
"""

import ctypes
import json
import re
import subprocess
import sys
import sysconfig
from collections import Counter, defaultdict
from pathlib import Path

import numpy as np

SOURCE = Path(__file__).with_suffix(".c")
NAMES = ["libcudart.so.13", "libcublas.so.13", "libcublasLt.so.13", "libcurand.so.10", "libcuda.so.1", "libcudnn.so.9"]
SHAPES = [
    (1, 32, 64),
    (1, 2048, 64),
    (8, 100, 512),
    (1, 10_000, 64),
]  # users, steps and ads, which select other kernels


def build_libraries(wheel, directory):
    """Build one library, linked under all `NAMES`, with each symbol that the provider imports or looks up."""
    provider = wheel / "onnxruntime/capi/libonnxruntime_providers_cuda.so"
    linked = subprocess.check_output(["nm", "-D", "--undefined-only", provider], text=True)
    symbols = dict(re.findall(r" U (_*cu\w+)(?:@(\S+))?", linked))
    symbols |= {name.decode(): "" for name in re.findall(rb"cudnn[A-Z]\w+(?=\0)", provider.read_bytes())}
    versions = defaultdict(str)
    for name, version in symbols.items():
        versions[version] += f"{name};"
    (directory / "versions").write_text("".join(f"{each} {{ {names} }};" for each, names in versions.items() if each))
    stubs = (f'__attribute__((weak)) int {name}(void) {{ return log_call(__func__, ""); }}\n' for name in symbols)
    (directory / "stubs.c").write_text("int log_call(const char *, const char *);\n" + "".join(stubs))
    (directory / "crt").mkdir()
    (directory / "crt/host_defines.h").touch()
    headers = Path(sysconfig.get_path("purelib"), "nvidia/cu13/include")
    options = ["-shared", "-fPIC", "-w", f"-I{headers}", "-I.", "-Wl,--version-script=versions"]
    subprocess.run(["cc", *options, SOURCE, "stubs.c", "-o", NAMES[0]], cwd=directory, check=True)
    for name in [*NAMES[1:], "libcudnn.so"]:
        (directory / name).symlink_to(NAMES[0])


def log_calls_after_warmup(version, names):
    from dien_engine import runtime
    from dien_engine.version import INTEREST, STATES
    from dien_model.features.samples import make_synthetic_queries

    runtime.require_cuda = lambda: None  # the CPU wheel is installed too
    library, encoder, hidden = ctypes.CDLL(NAMES[0]), version.load_encoder(), version.manifest.config.hidden_size
    graphs, calls = [runtime.OnnxSession(version.path / name, "cuda", stream=1) for name in names], Counter()
    for users, steps, ads in SHAPES:
        arrays = encoder.batch(make_synthetic_queries(encoder, [steps] * users, ads))._asdict()
        arrays |= {STATES: np.zeros((users, steps, hidden), "f"), INTEREST: np.zeros((users, ads, hidden), "f")}
        for _ in range(2):
            ctypes.c_size_t.in_dll(library, "used").value = 0
            values = {name: runtime.DeviceArray(a.ctypes.data, a.shape, a.dtype.type) for name, a in arrays.items()}
            for graph in graphs:
                values |= graph.enqueue(values)
        calls.update(ctypes.string_at(ctypes.addressof(ctypes.c_char.in_dll(library, "calls"))).decode().splitlines())
    return calls


if __name__ == "__main__":
    from dien_engine.version import Version

    print(json.dumps(log_calls_after_warmup(Version.open(Path(sys.argv[1])), sys.argv[2:])))
