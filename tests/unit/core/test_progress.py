"""Progress output when standard error is not a terminal."""

from itertools import count

from dien_core import progress


def test_progress_is_logged_at_intervals_without_terminal(monkeypatch, capsys):
    monkeypatch.setattr(progress, "monotonic", count(step=10).__next__)
    with progress.track_progress("Epoch 1", 10_000) as advance:
        for _ in range(10):
            advance(1000)
    assert capsys.readouterr().err.splitlines() == [
        "Epoch 1: 40% (4,000 of 10,000), about 0:01:00 left",
        "Epoch 1: 70% (7,000 of 10,000), about 0:00:30 left",
    ]


def test_short_job_logs_no_progress(monkeypatch, capsys):
    monkeypatch.setattr(progress, "monotonic", count().__next__)
    with progress.track_progress("Scoring", 10) as advance:
        for _ in range(10):
            advance(1)
    assert capsys.readouterr().err == ""
