"""Runs the programs that install-tools.sh and the `deploy` extra install."""

import os
import re
import subprocess
import sys
from pathlib import Path

REPO = Path(__file__).parents[2]
TOOLS = REPO / ".tools" / "deploy"
PATH = os.pathsep.join([str(Path(sys.executable).parent), str(TOOLS / "bin"), os.environ["PATH"]])


def run_tool(*command, env=None, check=True, cwd=REPO, **options):
    env = os.environ | {"PATH": PATH} | (env or {})
    result = subprocess.run([*map(str, command)], capture_output=True, text=True, env=env, cwd=cwd, **options)
    assert not (check and result.returncode), result.stdout + result.stderr
    return result


def find_doc_block(page, containing):
    """Return the only code block of docs/`page` that contains the text `containing`."""
    blocks = re.findall(r"^```\w*\n(.*?)^```", (REPO / "docs" / page).read_text(), re.DOTALL | re.MULTILINE)
    [block] = [block for block in blocks if containing in block]
    return block
