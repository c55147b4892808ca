"""Options that several commands share."""

from collections.abc import Callable
from functools import wraps
from inspect import Parameter, Signature, signature
from pathlib import Path
from typing import Annotated, Any

from pydantic import BaseModel
from typer import Option

from dien_core.errors import validate_options
from dien_model.config import Device

TABLE = "CSV, TSV, JSON Lines or Parquet: a file, a directory or a glob."

Events = Annotated[
    str | None, Option(help="Behaviours: user_id, item_id, timestamp. Default: the clicks.", metavar="FILE")
]
Items = Annotated[str | None, Option(help="The catalogue: item_id and features.", metavar="FILE")]
Users = Annotated[str | None, Option(help="Profiles: user_id and features.", metavar="FILE")]
Impressions = Annotated[
    str | None, Option(help=f"Shown ads: user_id, item_id, timestamp, clicked. {TABLE}", metavar="FILE")
]
Context = Annotated[str | None, Option(help="Columns of the impressions to use.", metavar="COL,COL")]
EventFields = Annotated[str | None, Option(help="Columns of the events to use, such as action.", metavar="COL,COL")]
ConfigFile = Annotated[Path | None, Option("--config", help="A TOML file of training settings.")]
MaxHistory = Annotated[int | None, Option(help="Events in a history.", show_default="100")]
Epochs = Annotated[
    int | None, Option(help="The maximum number of passes over the log.", show_default="by the log's size")
]
Models = Annotated[str, Option("--model", help="A directory of model versions, or one version.", metavar="MODELS")]
Out = Annotated[str, Option(help="The directory of model versions: a path or a URL.", metavar="MODELS")]
Canary = Annotated[
    float | None, Option(min=0, max=1, help="Serve it to only this fraction of the users.", metavar="FRACTION")
]
DeviceOption = Annotated[Device, Option("--device", help="Where the model runs.")]
JsonFile = Annotated[Path | None, Option("--json", help="Also write the results to this file.")]
HtmlFile = Annotated[Path | None, Option(help="Also write a page with charts to this file.")]

READING = "Reading files"

Command = Callable[..., None]


def split_names(text: str | None) -> list[str] | None:
    return None if text is None else [name for name in text.split(",") if name.strip()]


def add_model_options(
    argument: str, model: type[BaseModel], panel: str | None = None, env: bool = False
) -> Callable[[Command], Command]:
    """Add an option for each field of a pydantic model, and pass the validated model to the command as `argument`."""

    def build_parameter(name: str) -> Parameter:
        field = model.model_fields[name]
        is_repeatable = field.annotation == tuple[str, ...]
        variable = f"DIEN_{name.upper()}" if env else None
        option = Option(f"--{name.replace('_', '-')}", help=field.description, envvar=variable, rich_help_panel=panel)
        default = Parameter.empty if field.is_required() else [] if is_repeatable else field.default
        option_type: Any = list[str] if is_repeatable else field.annotation
        return Parameter(name, Parameter.KEYWORD_ONLY, default=default, annotation=Annotated[option_type, option])

    def decorate(command: Command) -> Command:
        @wraps(command)
        def run_command(**values: Any) -> None:
            values[argument] = validate_options(model, {name: values.pop(name) for name in model.model_fields})
            command(**values)

        declared = [each for each in signature(command).parameters.values() if each.name != argument]
        parameters = [*declared, *map(build_parameter, model.model_fields)]
        run_command.__signature__ = Signature(parameters)  # type: ignore[attr-defined]
        run_command.__annotations__ = {each.name: each.annotation for each in parameters}
        return run_command

    return decorate
