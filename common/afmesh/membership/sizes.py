"""The sizes that a resizing may change: as a mesh counts them, and as its flags do."""

from afmesh.v1.registry_pb2 import MeshConfig, Sizes


def sizes_of(config: MeshConfig) -> Sizes:
    return Sizes(attention=config.attention, ffn_ep=config.ffn_ep, ffn_replicas=config.ffn_replicas)


def as_flags(sizes: Sizes, config: MeshConfig) -> Sizes:
    """`--ffn-ep` does not count the set of a CPU beside the GPUs."""
    sets = sizes.ffn_ep - bool(config.ffn_gpu_share)
    return Sizes(attention=sizes.attention, ffn_ep=sets, ffn_replicas=sizes.ffn_replicas)


def spell(flags: Sizes) -> str:
    return f"--attention {flags.attention} --ffn-ep {flags.ffn_ep} --ffn-replicas {flags.ffn_replicas}"
