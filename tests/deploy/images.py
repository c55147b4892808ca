"""The Dockerfile's instructions, replayed without a container engine.

A stage is a directory that becomes `/` over the host's /usr and /etc. conda's Python is mounted at /usr/local,
as in the base image. A stage is rebuilt only when its inputs change.
"""

import json
import os
import re
import shlex
import shutil
from dataclasses import dataclass, field, replace
from hashlib import sha256
from pathlib import Path
from string import Template
from urllib.parse import quote

from harness.torch_files import build_empty_cpu_wheel, copy_torch
from tests.deploy.tools import REPO, TOOLS, run_tool

CACHE = TOOLS / "stages"
SYSTEM = [
    *("--ro-bind", "/usr", "/usr", "--ro-bind", TOOLS, "/usr/local", "--ro-bind", "/etc", "/etc"),
    *(part for name in ("/bin", "/sbin", "/lib", "/lib64") for part in ("--ro-bind-try", name, name)),
    *("--proc", "/proc", "--dev", "/dev", "--perms", "1777", "--tmpfs", "/dev/shm"),
]
WHEEL_DIRECTORIES = [
    directory for directory in os.environ.get("PIP_FIND_LINKS", "").split() if Path(directory).is_dir()
]


@dataclass
class Image:
    """root=None represents a third-party image, whose program is taken from the host."""

    root: Path | None = None
    env: dict = field(default_factory=lambda: {"PATH": "/usr/local/bin:/usr/bin:/bin"})
    user: str = "0:0"
    entrypoint: list = field(default_factory=list)
    cmd: list = field(default_factory=list)


def parse_stages():
    """Return {stage name: (parent, instructions)}."""
    text = re.sub(r"^#.*\n", "", (REPO / "Dockerfile").read_text(), flags=re.MULTILINE).replace("\\\n", "")
    stages = {}
    for instruction, operands in (line.split(maxsplit=1) for line in text.splitlines() if line):
        if instruction == "FROM":
            parent, _, name = operands.split()
            stages[name] = parent, (steps := [])
        else:
            steps.append((instruction, operands))
    return stages


def _list_copied_files(operands):
    """Yield (source file, path in the image) for the arguments of a COPY instruction."""
    *sources, target = operands.split()
    if sources[0].startswith("--from="):
        context = build_image(sources.pop(0).removeprefix("--from=")).root
    else:
        context, allowed = REPO, (REPO / ".dockerignore").read_text().split()
        assert all(f"!{Path(source).parts[0]}" in allowed for source in sources), f".dockerignore hides {sources}"
    for source in (context / source.lstrip("/") for source in sources):
        for file in sorted(source.rglob("*")) if source.is_dir() else [source]:
            if file.is_file() and "__pycache__" not in file.parts:
                yield file, Path(target.lstrip("/"), file.relative_to(source) if source.is_dir() else file.name)


def _run_step(image, command, arguments):
    """Run a RUN instruction with the host's pip settings."""
    pip_env = {name: value for name, value in os.environ.items() if re.match(r"(?i)pip_|ssl_cert|.*_proxy$", name)}
    shared = [part for path in (*WHEEL_DIRECTORIES, "/run/systemd/resolve") for part in ("--ro-bind-try", path, path)]
    for directory in WHEEL_DIRECTORIES:  # bwrap would make the parents, such as /opt, private to root
        (image.root / directory.lstrip("/")).mkdir(parents=True, exist_ok=True)
    env = [part for pair in (pip_env | arguments | image.env).items() for part in ("--setenv", *pair)]
    run_tool(
        "bwrap", "--bind", image.root, "/", *SYSTEM, *shared, "--tmpfs", "/tmp", "--clearenv", *env, "sh", "-c", command
    )


def _run_step_with_torch(image, command, arguments):
    """Substitute this environment's torch for the wheel from PyTorch's index."""
    build_empty_cpu_wheel(image.root / "index/torch")
    (image.root / "index/torch/index.html").write_text(
        "".join(f'<a href="{quote(file.name)}">{file.name}</a>' for file in image.root.glob("index/torch/*.whl"))
    )
    _run_step(image, command, arguments | {"TORCH_INDEX": "file:///index"})
    copy_torch(next(image.root.glob("opt/dien/lib/*/site-packages")), metadata=False)


def build_image(name):
    parent, steps = parse_stages()[name]
    base = Image() if parent.startswith("python:3.14-") else build_image(parent)
    copies = {operands: list(_list_copied_files(operands)) for instruction, operands in steps if instruction == "COPY"}
    contents = [
        (target_path, sha256(file.read_bytes()).digest()) for pairs in copies.values() for file, target_path in pairs
    ]
    root = CACHE / name / sha256(repr((base, steps, contents)).encode()).hexdigest()[:16]
    image, arguments, done = replace(base, root=root), {}, root.with_suffix(".done")
    if is_stale := not done.exists():
        shutil.rmtree(root.parent, ignore_errors=True)
        root.mkdir(parents=True)
        if base.root:
            run_tool("cp", "--archive", "--link", f"{base.root}/.", root)
    for instruction, operands in steps:
        match instruction:
            case "ENV":
                pairs = (pair.split("=", 1) for pair in shlex.split(operands))
                image.env = image.env | {key: Template(value).substitute(image.env) for key, value in pairs}
            case "ARG":
                key, default = operands.split("=", 1)
                arguments[key] = default
            case "USER":
                image.user = operands
            case "ENTRYPOINT" | "CMD":
                setattr(image, instruction.lower(), json.loads(operands))
            case "COPY" if is_stale:
                for file, target_path in copies[operands]:
                    (root / target_path).parent.mkdir(parents=True, exist_ok=True)
                    shutil.copy(file, root / target_path)
            case "RUN" if is_stale:
                (_run_step_with_torch if "$TORCH_INDEX" in operands else _run_step)(image, operands, arguments)
            case _:
                assert instruction in ("COPY", "RUN", "EXPOSE"), f"the replay does not support {instruction}"
    done.touch()
    return image
