"""Copies this environment's torch into others. Installing PyPI's wheel and its CUDA libraries takes minutes."""

import subprocess
from importlib.metadata import distributions
from pathlib import Path
from zipfile import ZipFile

import torch

SITE = Path(torch.__file__).parent.parent


def copy_torch(site, metadata=True):
    """Copy torch and its CUDA libraries into `site`, as hard links if it is on the same filesystem."""
    packages = [dist for dist in distributions(path=[str(SITE)]) if dist.name.startswith(("torch", "triton", "nvidia"))]
    names = {file.parts[0] for dist in packages for file in dist.files} - {"..", "__pycache__"}
    paths = [SITE / name for name in names if metadata or not name.endswith(".dist-info")]
    linked = ["--link"] * (SITE.stat().st_dev == site.stat().st_dev)
    subprocess.run(["cp", "--archive", *linked, *paths, site], check=True)


def build_empty_cpu_wheel(directory):
    """Write a stub of PyTorch's CPU wheel, with torch's requirements except the CUDA ones."""
    [installed] = distributions(name="torch", path=[str(SITE)])
    version = f"{installed.version.partition('+')[0]}+cpu"
    requirements = [
        f"Requires-Dist: {line}\n" for line in installed.requires if not line.startswith(("cuda", "nvidia", "triton"))
    ]
    files = {
        "METADATA": f"Metadata-Version: 2.1\nName: torch\nVersion: {version}\n{''.join(requirements)}",
        "WHEEL": "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n",
        "RECORD": "",
    }
    directory.mkdir(parents=True, exist_ok=True)
    with ZipFile(directory / f"torch-{version}-py3-none-any.whl", "w") as wheel:
        for name, text in files.items():
            wheel.writestr(f"torch-{version}.dist-info/{name}", text)
