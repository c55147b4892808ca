"""Copies of a trained model version under other names."""

import shutil

from dien_engine.version import MANIFEST, Version


def copy_version(version, path):
    shutil.copytree(version.path, path)
    (path / MANIFEST).write_text(version.manifest.model_copy(update={"version": path.name}).model_dump_json())
    return Version.open(path)
