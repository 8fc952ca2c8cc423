"""Turns groups of settings into flags, so that each is declared once however many commands take it."""

import functools
import inspect
from collections.abc import Callable
from dataclasses import fields, is_dataclass
from typing import Annotated, Any

import typer

from afmesh.runtime.config import variable
from afmesh.runtime.errors import StartupError


def option(name: str, help: str, **more: Any) -> Any:
    return typer.Option(f"--{name.replace('_', '-')}", help=help, envvar=variable(name), **more)


def _build(group: Any, values: dict[str, Any]) -> Any:
    """Takes the group's own out of `values`. An empty value among several is none."""
    own = {setting.name: values.pop(setting.name) for setting in fields(group)}
    several = (setting.name for setting in fields(group) if setting.default == ())
    return group(**own | {name: tuple(filter(None, own[name] or ())) for name in several})


def with_settings(command: Callable[..., None]) -> Callable[..., None]:
    """Replaces each parameter whose type is a dataclass by one flag for each of its fields."""
    parameters = inspect.signature(command).parameters
    groups: dict[str, Any] = {
        name: item.annotation for name, item in parameters.items() if is_dataclass(item.annotation)
    }
    flat = [item.replace(kind=item.KEYWORD_ONLY) for name, item in parameters.items() if name not in groups]
    for group in groups.values():
        for setting in fields(group):
            name = setting.name.replace("_", "-")
            info = typer.Option(
                f"--{name}/--no-{name}" if setting.default is True else f"--{name}",
                help=setting.metadata["help"],
                envvar=variable(setting.name) if setting.metadata["has_variable"] else None,
                rich_help_panel=group.__doc__.partition(".")[0],
                **setting.metadata["limits"],
            )
            takes, default = (list[str] | None, None) if setting.default == () else (setting.type, setting.default)
            kind = inspect.Parameter.KEYWORD_ONLY
            flat.append(inspect.Parameter(setting.name, kind, default=default, annotation=Annotated[takes, info]))

    @functools.wraps(command)
    def run(**values: Any) -> None:
        try:
            built = {name: _build(group, values) for name, group in groups.items()}
        except StartupError as error:
            raise typer.BadParameter(str(error)) from None
        command(**values, **built)

    run.__signature__ = inspect.Signature(flat)  # type: ignore[attr-defined]
    run.__annotations__ = {item.name: item.annotation for item in flat}
    return run
