import pytest

from dien_core.progress import interface


@pytest.fixture(autouse=True)
def use_temp_directory_and_cli_messages(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(interface, "is_cli", True)
