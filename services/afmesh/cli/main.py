"""The `afmesh` command. Each subcommand imports its service late, so that only workers load torch."""

import asyncio
import importlib.metadata
import logging
import os
from dataclasses import asdict
from typing import Annotated

import typer

from afmesh.attention.vllm.plugin import check_installation
from afmesh.bench.config import BenchConfig
from afmesh.cli.arguments.command import REMARKS, BatchCommand, Command, ServeCommand
from afmesh.cli.options import option, with_settings
from afmesh.client.config import ChatConfig, ScaleConfig, StatusConfig
from afmesh.doctor.config import DoctorConfig
from afmesh.local.batch.config import BatchConfig
from afmesh.planner.config import PlanConfig
from afmesh.runtime.config import (
    DEFAULT_REGISTRY_PORT,
    AccessConfig,
    Device,
    EngineConfig,
    FrontConfig,
    HostConfig,
    LayoutConfig,
    LogConfig,
    ModelConfig,
    PictureConfig,
    WorkerConfig,
)
from afmesh.runtime.hardware import prepare_for_torch
from afmesh.runtime.lifecycle import follow_spawner, gc_frozen, run_service
from afmesh.runtime.logs import configure_logging

app = typer.Typer(no_args_is_help=True, add_completion=False, pretty_exceptions_enable=False)

Model = Annotated[str, typer.Argument(metavar="MODEL", help="A Hugging Face name, or a folder.", envvar="AFMESH_MODEL")]
Registry = Annotated[str, option("registry", "HOST:PORT of the mesh's registry.")]
OwnDevice = Annotated[Device, option("device", "auto takes a GPU if there is one.")]
HealthAddress = Annotated[
    str | None, option("health_address", "HOST:PORT at which GET /health is 200 while this process is ready.")
]
AsJson = Annotated[bool, option("json", "Print the report as JSON.")]
ConfigFile = Annotated[str | None, option("config", "A YAML file of flags. Flags and variables override it.")]
_VLLM_FLAGS = (
    "vLLM's flags are understood too, such as --model, --data-parallel-size and --enable-expert-parallel. "
    "The log says what each means here."
)
_REGISTRY = f"127.0.0.1:{DEFAULT_REGISTRY_PORT}"


def _show_version(asked: bool) -> None:
    if asked:
        print(f"afmesh {importlib.metadata.version('afmesh')}")
        raise typer.Exit


def _log_remarks(context: typer.Context) -> None:
    for remark in context.meta[REMARKS]:
        logging.getLogger("afmesh.cli").warning("%s", remark)


@app.callback()
def afmesh(
    version: Annotated[bool, typer.Option("--version", help="Show the version.", callback=_show_version)] = False,
) -> None:
    """Serve a language model with attention and the experts on separate workers."""


@app.command(cls=ServeCommand, epilog=_VLLM_FLAGS)
@with_settings
def serve(
    context: typer.Context,
    name: Model,
    front: FrontConfig,
    pictures: PictureConfig,
    model: ModelConfig,
    layout: LayoutConfig,
    host_config: HostConfig,
    engine: EngineConfig,
    worker: WorkerConfig,
    access: AccessConfig,
    logs: LogConfig,
    config: ConfigFile = None,
) -> None:
    """Run a whole mesh on this host, and restart what dies."""
    from afmesh.local import launcher
    from afmesh.local.config import ServeConfig

    async def run(stop: asyncio.Event) -> None:
        _log_remarks(context)
        served = ServeConfig(name, model, layout, engine, worker, front, pictures, access, host_config, logs)
        if engine.engine == "vllm":
            check_installation()  # before the download
        await launcher.run(stop, served)

    run_service("serve", run, logs)


@app.command(cls=BatchCommand, epilog=_VLLM_FLAGS)
@with_settings
def run_batch(
    context: typer.Context,
    name: Model,
    batch: BatchConfig,
    pictures: PictureConfig,
    model: ModelConfig,
    layout: LayoutConfig,
    host_config: HostConfig,
    engine: EngineConfig,
    worker: WorkerConfig,
    logs: LogConfig,
    config: ConfigFile = None,
) -> None:
    """Answer an OpenAI batch file on a private mesh. After an interruption, the same command goes on."""
    from afmesh.cli import batch as runner

    configure_logging("batch", logs)
    _log_remarks(context)
    groups = (pictures, model, layout, host_config, engine, worker, logs)
    raise typer.Exit(runner.main(name, batch, {key: own for group in groups for key, own in asdict(group).items()}))


@app.command(cls=Command)
@with_settings
def registry(
    name: Model,
    model: ModelConfig,
    layout: LayoutConfig,
    access: AccessConfig,
    logs: LogConfig,
    host: Annotated[str, option("host", "Address to listen on.")] = "127.0.0.1",
    port: Annotated[int, option("port", "Port to listen on.", min=0, max=65535)] = DEFAULT_REGISTRY_PORT,
    health_address: HealthAddress = None,
) -> None:
    """Run the registry, which tells the other services what to serve."""
    from afmesh.registry import service

    run_service(
        "registry", lambda stop: service.run(stop, name, host, port, model, layout, access), logs, health_address
    )


@app.command(cls=Command)
@with_settings
def router(
    front: FrontConfig,
    pictures: PictureConfig,
    access: AccessConfig,
    logs: LogConfig,
    registry: Registry = _REGISTRY,
    health_address: HealthAddress = None,
    http_fd: Annotated[int | None, typer.Option(hidden=True)] = None,
) -> None:
    """Run a router: the HTTP and gRPC APIs."""
    with gc_frozen():
        from afmesh.router import service

    run_service(
        "router", lambda stop: service.run(stop, registry, front, pictures, access, http_fd), logs, health_address
    )


@app.command(cls=Command)
@with_settings
def attention(
    engine: EngineConfig,
    worker: WorkerConfig,
    access: AccessConfig,
    logs: LogConfig,
    registry: Registry = _REGISTRY,
    device: OwnDevice = "auto",
    health_address: HealthAddress = None,
) -> None:
    """Run an attention worker."""
    prepare_for_torch()
    with gc_frozen():
        from afmesh.attention import worker as native

    async def run(stop: asyncio.Event) -> None:
        if engine.engine == "native":
            return await native.run(stop, registry, device, engine, worker, access)
        check_installation()
        from afmesh.attention.vllm import worker as with_vllm

        return await with_vllm.run(stop, registry, device, engine, worker, access)

    run_service("attention", run, logs, health_address)


@app.command(cls=Command)
@with_settings
def ffn(
    worker: WorkerConfig,
    access: AccessConfig,
    logs: LogConfig,
    registry: Registry = _REGISTRY,
    device: OwnDevice = "auto",
    health_address: HealthAddress = None,
    shard: Annotated[int | None, option("shard", "Hold this shard, and never move. Default: as needed.", min=0)] = None,
    stream_experts: Annotated[
        bool, option("stream_experts", "On the CPU: take large batches through a GPU of this host.")
    ] = False,
) -> None:
    """Run an FFN worker."""
    prepare_for_torch()
    with gc_frozen():
        from afmesh.ffn import worker as own

    run_service(
        "ffn", lambda stop: own.run(stop, registry, device, shard, worker, access, stream_experts), logs, health_address
    )


@app.command(cls=Command)
@with_settings
def chat(config: ChatConfig) -> None:
    """Talk to a running mesh. Ctrl-C stops a reply, and Ctrl-D leaves."""
    from afmesh.cli import chat as client

    raise typer.Exit(client.main(config))


@app.command(cls=Command)
@with_settings
def bench(config: BenchConfig, json: AsJson = False) -> None:
    """Measure the throughput and latency of any OpenAI-compatible server."""
    from afmesh.bench import report

    raise typer.Exit(report.main(config, json))


@app.command(cls=Command)
@with_settings
def plan(name: Model, config: PlanConfig, json: AsJson = False) -> None:
    """Predict how many workers of each kind serve a model best, and whether to split at all."""
    from afmesh.cli import plan as report

    raise typer.Exit(report.main(name, config, json))


@app.command(cls=Command)
@with_settings
def status(config: StatusConfig, json: AsJson = False) -> None:
    """Show a running mesh's members, links and load, and what holds it back."""
    from afmesh.cli import status as report

    raise typer.Exit(report.main(config, json))


@app.command(cls=Command)
@with_settings
def scale(config: ScaleConfig) -> None:
    """Resize a running mesh while it serves."""
    from afmesh.cli import scale as client

    raise typer.Exit(client.main(config))


@app.command(cls=Command)
@with_settings
def doctor(config: DoctorConfig, access: AccessConfig, json: AsJson = False) -> None:
    """Check this host's GPUs, transports and limits, and say how to mend what is wrong."""
    from afmesh.doctor import report

    raise typer.Exit(report.main(config, access, json))


def main() -> None:
    os.environ.setdefault("GRPC_VERBOSITY", "NONE")  # its failures reach us as exceptions, and are logged in context
    # Every child runs a new program. gRPC's handlers would stop its threads around the fork, and restart them in it.
    os.environ.setdefault("GRPC_ENABLE_FORK_SUPPORT", "0")
    app(prog_name="afmesh")


if __name__ == "__main__":
    main()
elif __name__ == "__mp_main__":  # one of vLLM's ranks, before it spends seconds on its imports
    follow_spawner()
