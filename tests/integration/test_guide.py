"""The commands and code of docs/guide.md, in order, as a user runs them."""

import os
import re
import subprocess
import sys
from contextlib import ExitStack
from pathlib import Path

import pytest

import dien_ctr
from harness.processes import NO_TIMEOUTS, ServiceProcess, wait_until

pytestmark = pytest.mark.install

GUIDE = Path(__file__).parents[2] / "docs/guide.md"


def test_guide_runs_from_log_to_retraining(redis_server, tmp_path):
    path = os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]])
    env, namespace, output = os.environ | {"DIEN_REDIS_URL": redis_server.url, "PATH": path}, {}, ""
    with ExitStack() as stack:
        for language, code in re.findall(r"^```(\w+)\n(.*?)^```", GUIDE.read_text(), re.DOTALL | re.MULTILINE):
            script, serve_command, _ = code.partition("dien serve --model models")
            if language == "sh":
                result = subprocess.run(["sh", "-ec", script], cwd=tmp_path, env=env, capture_output=True, text=True)
                assert result.returncode == 0, result.stderr
                output += result.stdout
            if serve_command:
                service = stack.enter_context(ServiceProcess(tmp_path / "models", redis_server.url, *NO_TIMEOUTS))
            if language == "python":
                exec(code.replace("http://127.0.0.1:8000", service.url), namespace)
                if "add_impressions" in code:
                    client, candidates = stack.enter_context(namespace["client"]), namespace["candidates"]
                    assert namespace["winner"] != "new offer"
                    wait_until(lambda: client.rank("shopper-1", candidates).scores[0].ad_id == "new offer")  # noqa: B023
    assert re.search(r"Collected 6\d impressions", output) and "No canary" in output
    live, retrained = dien_ctr.versions(tmp_path / "models")
    assert retrained.verdict.parent == retrained.verdict.compared_with == live.version and retrained.version in output
