"""dien-ctr from Python. docs/python.md has examples.

A name is imported on first use, so that scoring and the client need no torch.
"""

from importlib import import_module
from typing import TYPE_CHECKING

from dien_ctr.errors import Error as Error
from dien_ctr.errors import ServiceError as ServiceError
from dien_ctr.errors import translate_errors

_MODULES = {
    "client": ("AsyncClient", "Client", "Ranking"),
    "collecting": ("collect",),
    "comparison": ("compare",),
    "loading": ("load",),
    "model": ("Model",),
    "reporting": ("report",),
    "training": ("export", "train"),
    "versioning": ("promote", "prune", "rollback", "versions"),
}

if TYPE_CHECKING:
    from dien_ctr.client import AsyncClient as AsyncClient
    from dien_ctr.client import Client as Client
    from dien_ctr.client import Ranking as Ranking
    from dien_ctr.collecting import collect as collect
    from dien_ctr.comparison import compare as compare
    from dien_ctr.loading import load as load
    from dien_ctr.model import Model as Model
    from dien_ctr.reporting import report as report
    from dien_ctr.training import export as export
    from dien_ctr.training import train as train
    from dien_ctr.versioning import promote as promote
    from dien_ctr.versioning import prune as prune
    from dien_ctr.versioning import rollback as rollback
    from dien_ctr.versioning import versions as versions
else:

    @translate_errors
    def __getattr__(name: str) -> object:
        for module, names in _MODULES.items():
            if name in names:
                return getattr(import_module(f"dien_ctr.{module}"), name)
        raise AttributeError(f"module 'dien_ctr' has no attribute {name!r}")

    def __dir__() -> list[str]:
        return ["Error", "ServiceError", *(name for names in _MODULES.values() for name in names)]
