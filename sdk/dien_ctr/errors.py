"""The exceptions of the Python interface."""

from collections.abc import Callable
from functools import wraps

from dien_core.errors import UserError

_TRAINING_MODULES = {"fakeredis", "onnx", "onnx_ir", "onnxscript", "scipy", "torch"}


class Error(Exception):
    """Invalid input or configuration. The message names the cause and the fix."""

    def __init__(self, message: str, cli_message: str | None = None) -> None:
        super().__init__(message)
        self.cli_message = cli_message or message


class ServiceError(Error):
    """A call to the service failed. `status` is None if there was no response; `field` is the invalid field's path."""

    def __init__(self, message: str, status: int | None = None, field: str | None = None) -> None:
        super().__init__(message)
        self.status, self.field = status, field


def translate_errors[**P, T](function: Callable[P, T]) -> Callable[P, T]:
    """Raise the lower packages' `UserError` as `Error`, with parameters formatted as Python keywords."""

    @wraps(function)
    def call(*arguments: P.args, **keywords: P.kwargs) -> T:
        try:
            return function(*arguments, **keywords)
        except UserError as error:
            raise Error(error.format_for_python(), str(error)) from error.__cause__
        except ModuleNotFoundError as error:
            if (error.name or "").partition(".")[0] not in _TRAINING_MODULES:
                raise
            raise Error(f'This needs {error.name}. Install the `train` extra: pip install ".[cpu,train]"') from None

    return call
