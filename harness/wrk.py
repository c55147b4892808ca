"""Closed-loop load from wrk, which leaves more of the client's core to Redis than the Python generator does."""

import json
import subprocess
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import NamedTuple

from harness.traffic import get_cpu_seconds

_SCRIPT = r"""
local messages, index = {}, 0
function init(arguments)
    for message in io.open(arguments[1], "rb"):read("*a"):gmatch("([^%z]+)") do messages[#messages + 1] = message end
end
function request()
    index = index % #messages + 1
    return messages[index]
end
function done(summary)
    print(string.format("[%d, %d, %d]", summary.requests, summary.errors.status, summary.duration))
end
"""


class Throughput(NamedTuple):
    rate: float  # responses with status 200 per second
    cpu_us: float  # the server's CPU time per such response
    error_count: int


def run_wrk(port, pid, messages, seconds, connections=8):
    """Cycle through `messages` for `seconds`, rounded to a whole number. `pid` is the server's process."""
    with TemporaryDirectory() as directory:
        Path(directory, "script.lua").write_text(_SCRIPT)
        Path(directory, "messages").write_bytes(b"\0".join(messages))
        options = f"-t1 -c{connections} -d{max(round(seconds), 1)} --timeout 30 -s script.lua".split()
        command, start_cpu = ["wrk", *options, f"http://127.0.0.1:{port}", "--", "messages"], get_cpu_seconds(pid)
        output = subprocess.run(command, cwd=directory, check=True, capture_output=True, text=True).stdout
        cpu_seconds = get_cpu_seconds(pid) - start_cpu
    response_count, error_count, duration_us = json.loads(output.splitlines()[-1])
    served_count = response_count - error_count
    return Throughput(1e6 * served_count / duration_us, 1e6 * cpu_seconds / max(served_count, 1), error_count)
