"""Runs `dien` in a process forked from one that has imported it, which saves seconds of imports per call."""

import multiprocessing
import os
import sys
from pathlib import Path
from subprocess import CompletedProcess
from tempfile import TemporaryDirectory

_context = multiprocessing.get_context("forkserver")
_context.set_forkserver_preload(["dien_cli.main", "dien_ctr.training", "dien_service.workers", "torch.export._trace"])


def _run_main(arguments, env, output_paths):
    from dien_cli.main import main

    for descriptor, path in enumerate(output_paths, 1):
        os.dup2(os.open(path, os.O_WRONLY | os.O_CREAT), descriptor)
    os.environ.clear()
    os.environ.update(env)
    sys.argv = ["dien", *arguments]
    main()


def run_cli(*arguments, check=True, timeout=900):
    """Like `harness.processes.run_cli`, which starts a new interpreter."""
    arguments = list(map(str, arguments))
    with TemporaryDirectory() as directory:
        output_paths = Path(directory, "stdout"), Path(directory, "stderr")
        process = _context.Process(target=_run_main, args=[arguments, dict(os.environ), output_paths])
        process.start()
        try:
            process.join(timeout)
            assert process.exitcode is not None, f"dien {arguments} did not exit within timeout={timeout}"
        finally:
            process.kill()
        result = CompletedProcess(arguments, process.exitcode, *(path.read_text() for path in output_paths))
    assert not (check and result.returncode), result.stderr
    return result
