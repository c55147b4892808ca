"""Runs the examples of docs/python.md."""

import re
from pathlib import Path

from harness.processes import ServiceProcess, run_cli, wait_until


def run_python_docs(python, shop, redis_server, directory):
    """Run all the code blocks as one script, with the interpreter `python`."""
    page = (Path(__file__).parents[2] / "docs/python.md").read_text()
    script = "\n".join(re.findall(r"^```python\n(.*?)^```", page, re.DOTALL | re.MULTILINE))
    run_cli("demo", "--write", directory)
    with ServiceProcess(shop / "models", redis_server.url) as service:
        script = script.replace("redis://127.0.0.1:6379", redis_server.url)
        script = script.replace("http://127.0.0.1:8000", service.url)
        output = run_cli("-c", script, command=[python], cwd=directory).stdout
        wait_until(lambda: service.get_metric("dien_clicks_total") == 1)
    assert "no item_id column" in output and "--" not in output
