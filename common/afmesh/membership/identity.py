"""What must be equal across a mesh, and how to say that it is not."""

from dataclasses import fields

from afmesh.spec.model import ModelSpec
from afmesh.spec.source import ModelSource
from afmesh.v1.registry_pb2 import Identity, MeshConfig

PROTOCOL = 6  # raised whenever frames, specs or the internal gRPC services change incompatibly


def identity_of(config: MeshConfig, spec: ModelSpec) -> Identity:
    return Identity(
        protocol=PROTOCOL,
        model=str(ModelSource.of_mesh(config)),
        dtype=config.dtype,
        load_format=config.load_format,
        frame_dtype=config.frame_dtype,
        quantization=config.quantization or "none",
        spec=_fields(spec),
        layout="colocated" if config.colocated else _layout(config),
    )


def _layout(config: MeshConfig) -> str:
    """The number of sets may change while the mesh serves, except beside a CPU."""
    beside = f", with {config.ffn_gpu_share:g} of the experts in {config.ffn_ep - 1} sets on GPUs"
    return f"tp {config.ffn_tp} x pp {config.ffn_pp}" + beside * bool(config.ffn_gpu_share)


def _fields(spec: ModelSpec) -> dict[str, str]:
    """Each kind of mixer is spelled out once."""
    kinds = [mixer for mixer, _ in spec.mixer_kinds]
    own = {field.name: getattr(spec, field.name) for field in fields(spec)}
    own |= {"layers": spec.layers, "mixers": "".join(str(kinds.index(mixer)) for mixer in spec.mixers)}
    own |= {f"{name} in mixer {kinds.index(mixer)}": value for mixer in kinds for name, value in vars(mixer).items()}
    return {name: str(value) for name, value in own.items()}


def differences(member: Identity, mesh: Identity) -> list[str]:
    """Each way in which a member differs. A dtype of "auto" is not settled yet, and agrees with any."""
    names = ["protocol", "model", "load_format", "layout", "frame_dtype", "quantization"]
    if "auto" not in (member.dtype, mesh.dtype):
        names.append("dtype")
    pairs = [(name, getattr(member, name), getattr(mesh, name)) for name in names]
    if member.protocol == mesh.protocol:  # or the specs have other fields
        pairs += [(name, member.spec.get(name), mesh.spec.get(name)) for name in sorted({*member.spec, *mesh.spec})]
    return [f"its {name} is {its}, the mesh's is {ours}" for name, its, ours in pairs if its != ours]
