"""Commands that settle their flags before typer checks them. A flag overrides its variable, and that the file."""

import os
from dataclasses import fields
from typing import Any, ClassVar

import typer
from typer.core import TyperCommand

from afmesh.cli.arguments import parallel, sources
from afmesh.cli.arguments.foreign import FOREIGN, FOREIGN_IN_BATCH, Foreign, Takes
from afmesh.cli.arguments.spellings import respell
from afmesh.runtime.config import AccessConfig, FrontConfig, variable
from afmesh.runtime.errors import StartupError

REMARKS = "afmesh.remarks"  # in the context's `meta`: lines for the log, which is not set up yet
_JOINED = "allowed-media-domains"  # several values for vLLM, and one with commas here
_LOADERS = (["fastsafetensors"], ["instanttensor"], ["runai_streamer"], ["hf"])  # of vLLM's, for the usual files


class Command(TyperCommand):
    """Takes underscores, several values after one flag, and vLLM's spellings."""

    further: ClassVar[dict[str, Takes]] = {}  # flags that are gone by the time typer looks
    stands_for_vllm: ClassVar[bool] = False

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        options: dict[str, Any] = {own.opts[0][2:]: own for own in self.params if own.opts[0].startswith("--")}
        known = self.further | {name: _takes(name, own) for name, own in options.items()}
        try:
            line = sources.read_command_line(args, known, abbreviated=self.stands_for_vllm)
            if "--help" in line.unknown:
                return super().parse_args(ctx, ["--help"])
            if line.unknown and self.stands_for_vllm:
                flags = [f"--{name}" for name in known]
                ctx.fail("\n".join(f"No such option: {flag}; {sources.advise(flag, flags)}" for flag in line.unknown))
            if line.unknown:
                return super().parse_args(ctx, line.unknown)
            settings = self._gather(line, known)
            ctx.meta[REMARKS] = self._translate(settings)
        except StartupError as error:
            raise typer.BadParameter(str(error), ctx) from None

        words, cleared = [], {}
        for name, values in settings.items():
            own = options[name]
            if own.is_flag and values == ["true"]:
                words.append(f"--{name}")
            elif own.is_flag:
                cleared[own.name] = False
            elif None in (spelled := [respell(name, value) for value in values]):
                cleared[own.name] = own.default
            else:
                words += [f"--{name}={value}" for value in ([",".join(values)] if name == _JOINED else spelled)]
        # The variables have been read, and typer must not bring back one that was overridden or respelled.
        held = {own: own.envvar for name, own in options.items() if name in settings}
        try:
            for own in held:
                own.envvar = None
            rest = super().parse_args(ctx, [*words, "--", *line.positional])
        finally:
            for own, name in held.items():
                own.envvar = name
        ctx.params.update(cleared)
        return rest

    def _gather(self, line: sources.CommandLine, known: sources.Known) -> sources.Settings:
        unread = line.settings.keys() | (self.further.keys() & {"device"})  # AFMESH_DEVICE is meant for the workers
        unread |= {own.opts[0][2:] for own in self.params if own.opts[0].startswith("--") and not own.envvar}
        variables = sources.read_variables({name: takes for name, takes in known.items() if name not in unread})
        given = variables | line.settings
        filed = sources.read_config(given["config"][0], known) if "config" in given else {}
        if any(own.name == "name" for own in self.params):
            named = line.settings.pop("model", [])
            if not line.positional and not named and "model" not in filed:
                _take_trailing_model(line)
            line.positional += named or ([] if line.positional else (filed | variables).get("model", []))
            filed.pop("model", None)
            variables.pop("model", None)
        return filed | variables | line.settings

    def _translate(self, settings: sources.Settings) -> list[str]:
        return []


class ServingCommand(Command):
    """Also takes the rest of a `vllm serve` command line."""

    foreign: ClassVar[dict[str, Foreign]] = FOREIGN
    further: ClassVar[dict[str, Takes]] = {name: flag.takes for name, flag in foreign.items()} | parallel.FLAGS
    further |= {"model": "one", "language-model-only": "nothing"}
    stands_for_vllm = True

    def _translate(self, settings: sources.Settings) -> list[str]:
        own = {param.opts[0][2:] for param in self.params}
        remarks, refusals = [], []
        for name in [name for name in settings if name in self.foreign and name not in own]:
            flag, values = self.foreign[name], settings.pop(name)
            off = flag.takes == "nothing" and values == ["false"]
            if flag.harmless is None:
                remarks.append(f"--{'no-' * off}{name} has no effect: {flag.advice}")
            elif off or set(values) <= set(flag.harmless):
                remarks.append(f"--{'no-' * off}{name} has no effect: afmesh does so anyway")
            else:
                refusals.append(f"--{name} cannot be honoured: {flag.advice}")
        if refusals:
            raise StartupError(". ".join(refusals))
        if settings.get("engine") != ["vllm"] and any(settings.get("compilation-config", ())):
            settings["compilation-config"] = [""]
            remarks.append("--compilation-config has no effect: only --engine vllm uses torch.compile")
        if settings.get("load-format") in _LOADERS:
            settings["load-format"] = ["auto"]
            remarks.append("--load-format has no effect: afmesh reads the safetensors files with its own loader")
        if settings.pop("language-model-only", None) == ["true"]:
            settings["limit-mm-per-prompt"] = ['{"image": 0}']
        return remarks + parallel.to_layout(settings)


class ServeCommand(ServingCommand):
    def _translate(self, settings: sources.Settings) -> list[str]:
        unguarded = os.environ.get("VLLM_API_KEY") and not any(settings.get("api-key", ()))
        remark = f"VLLM_API_KEY is not read, so the API is open: set {variable('api_key')}"
        return super()._translate(settings) + [remark] * bool(unguarded)


class BatchCommand(ServingCommand):
    """Passes over the settings of endpoints, so that it can share a config file with `serve`."""

    foreign: ClassVar[dict[str, Foreign]] = (
        FOREIGN
        | FOREIGN_IN_BATCH
        | {
            item.name.replace("_", "-"): Foreign(
                "several" if item.default == () else "nothing" if item.type is bool else "one",
                "a batch has a private mesh",
            )
            for item in (*fields(FrontConfig), *fields(AccessConfig))
        }
    )
    further: ClassVar[dict[str, Takes]] = ServingCommand.further | {name: flag.takes for name, flag in foreign.items()}


def _takes(name: str, option: Any) -> Takes:
    return "nothing" if option.is_flag else "several" if option.multiple or name == _JOINED else "one"


def _take_trailing_model(line: sources.CommandLine) -> None:
    """`--api-key KEY MODEL` is one key and the model. After more values, only a guess could tell which is which."""
    if len(line.runs) == 1 and len(line.runs[0][1]) == 2:
        [(name, (_, model))] = line.runs
        line.settings[name].remove(model)
        line.positional.append(model)
