"""The exception that users see. It carries parameters by name, so the command and Python each format their own."""

import shlex
from typing import Any, NamedTuple

from pydantic import BaseModel, ValidationError

# The options that are not the Python keyword with hyphens.
_OPTIONS = {"start": "from", "models": "model"}


class Parameter(NamedTuple):
    """A parameter in a message, by its Python name, with or without a value."""

    name: str
    value: object = None

    def format_for_cli(self) -> str:
        option = _OPTIONS.get(self.name, self.name.replace("_", "-"))
        if isinstance(self.value, bool):
            return f"--{option}" if self.value else f"--no-{option}"
        text = ",".join(self.value) if isinstance(self.value, list) else str(self.value)
        return f"--{option}" if self.value in (None, ...) else f"--{option} {shlex.quote(text)}"

    def format_argument(self) -> str:
        if self.value in (None, ...):
            return f"{self.name}=..."
        return f"{self.name}={self.value if isinstance(self.value, int | float | list) else str(self.value)!r}"

    def format_for_python(self) -> str:
        return f"`{self.name if self.value is None else self.format_argument()}`"


class Command:
    """A suggested call in a message: `dien promote v1 --model m`, or `dien_ctr.promote('v1', models='m')`."""

    def __init__(self, name: str, /, *arguments: str, **parameters: object) -> None:
        self._name, self._arguments = name, arguments
        self._parameters = [Parameter(*each) for each in parameters.items()]

    def format_for_cli(self) -> str:
        words = "dien", self._name, *self._arguments, *(each.format_for_cli() for each in self._parameters)
        return f"`{' '.join(words)}`"

    def format_for_python(self) -> str:
        arguments = *map(repr, self._arguments), *(each.format_argument() for each in self._parameters)
        return f"`dien_ctr.{self._name}({', '.join(arguments)})`"


type MessagePart = str | Parameter | Command
Message = tuple[MessagePart, ...]


class UserError(Exception):
    """Invalid input or configuration. The message is the concatenation of `parts`, and names the cause and the fix."""

    def __init__(self, *parts: MessagePart) -> None:
        super().__init__(*parts)
        self.parts = parts

    def __str__(self) -> str:
        return "".join(part if isinstance(part, str) else part.format_for_cli() for part in self.parts)

    def format_for_python(self) -> str:
        return "".join(part if isinstance(part, str) else part.format_for_python() for part in self.parts)


def validate_options[Options: BaseModel](model: type[Options], values: dict[str, Any]) -> Options:
    """The error names the first invalid option, but not its value, which may be a secret."""
    try:
        return model(**values)
    except ValidationError as error:
        detail = error.errors()[0]
        raise UserError(Parameter(str(detail["loc"][0])), f": {detail['msg']}.") from None
