"""Checks that a worker on this host could join a registry."""

import asyncio
import os

import grpc

from afmesh.doctor.findings import Finding
from afmesh.membership.client import describe
from afmesh.runtime.config import AccessConfig
from afmesh.runtime.errors import StartupError


def check_registry(registry: str | None, access: AccessConfig) -> Finding:
    if not registry:
        return Finding("Registry", "ok", "Not checked: name one with --registry.")
    try:
        config = asyncio.run(describe(registry, access))
    except StartupError as error:
        return Finding("Registry", "fault", str(error), "Correct --registry or --mesh-certfile.")
    except grpc.aio.AioRpcError as error:
        mend = (
            "Set AFMESH_MESH_TOKEN to the registry's."
            if error.code() == grpc.StatusCode.UNAUTHENTICATED
            else "Start `afmesh registry` with a --host that this host can reach, and open its port. "
            "If it has a --mesh-certfile, pass the same one."
        )
        return Finding("Registry", "fault", f"{registry}: {error.details()}", mend)
    if os.path.isabs(config.model) and not os.path.isdir(config.model):
        found = f"{registry} serves the folder {config.model}, which this host does not have."
        return Finding("Registry", "fault", found, "Mount or copy the model to the same path.")
    return Finding("Registry", "ok", f"{registry} answers, and serves {config.model}.")
