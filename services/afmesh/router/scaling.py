"""The route behind `afmesh scale`. It takes the mesh token, and no API key will do."""

from typing import Annotated

import grpc
from fastapi import APIRouter, Header, Query
from fastapi.responses import JSONResponse, Response
from google.protobuf.json_format import MessageToDict

from afmesh.membership.client import Membership
from afmesh.runtime import rpc
from afmesh.runtime.config import MAX_WORKERS
from afmesh.v1.registry_pb2 import Sizes
from afmesh.v1.registry_pb2_grpc import RegistryStub

Size = Annotated[int, Query(ge=0, le=MAX_WORKERS)]  # zero keeps it

_ANSWER_SECONDS = 10.0


def routes(mesh: Membership) -> APIRouter:
    router = APIRouter()

    @router.post("/mesh/scale", include_in_schema=False)
    async def scale(
        attention: Size = 0, ffn_ep: Size = 0, ffn_replicas: Size = 0, authorization: Annotated[str, Header()] = ""
    ) -> Response:
        access = mesh.access
        if not access.mesh_token or not rpc.is_bearer(authorization, [access.mesh_token]):
            # The registry's id leads its own user to its socket.
            registry = next((member.id for member in mesh.members("registry")), "")
            return JSONResponse({"error": {"message": "the mesh token is missing or wrong"}, "registry": registry}, 403)
        sizes = Sizes(attention=attention, ffn_ep=ffn_ep, ffn_replicas=ffn_replicas)
        try:
            async with rpc.mesh_channel(mesh.registry, access) as channel:
                ask = RegistryStub(channel).Scale
                answer = await ask(sizes, metadata=rpc.mesh_metadata(access), timeout=_ANSWER_SECONDS)
        except grpc.aio.AioRpcError:
            return JSONResponse({"error": {"message": "the registry does not answer"}}, 503)
        return JSONResponse(MessageToDict(answer, preserving_proto_field_name=True))

    return router
