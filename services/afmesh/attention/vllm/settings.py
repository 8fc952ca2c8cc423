"""afmesh's settings, as vLLM's variables and arguments."""

import json
import logging
import os
from pathlib import Path
from typing import Any

from afmesh.attention.kvcache import sizing
from afmesh.attention.vllm.plugin import FFN_WAIT_SECONDS, TESTED_VERSION
from afmesh.attention.vllm.remote import OPERATOR
from afmesh.membership.client import gpus_of
from afmesh.runtime.config import EngineConfig
from afmesh.runtime.errors import StartupError
from afmesh.spec.headers import tensor_names
from afmesh.spec.mixers import GroupedQuery, Latent
from afmesh.spec.tensors import tables_in
from afmesh.spec.vocabulary import tokenizer_source
from afmesh.worker.base import Worker

log = logging.getLogger(__name__)

_STEP_SECONDS = FFN_WAIT_SECONDS + 300  # vLLM's deadlines must leave a step the time to wait for the pool

# Those whose FFN blocks the plugin is known to replace rightly.
_ARCHITECTURES = {
    "DeepseekV2ForCausalLM", "DeepseekV3ForCausalLM", "GraniteMoeForCausalLM", "Idefics3ForConditionalGeneration",
    "LlamaForCausalLM", "MixtralForCausalLM", "OlmoeForCausalLM", "Qwen2ForCausalLM", "Qwen2MoeForCausalLM",
    "Qwen3ForCausalLM", "Qwen3MoeForCausalLM", "Step3TextForCausalLM", "Step3VLForConditionalGeneration",
}  # fmt: skip

_REQUIRED = {
    "VLLM_ENABLE_V1_MULTIPROCESSING": "0",  # the scheduler runs on our engine thread
    "VLLM_WORKER_MULTIPROC_METHOD": "spawn",
    "VLLM_USE_V2_MODEL_RUNNER": "0",  # the other runner takes a different kind of logits processor
    "VLLM_USE_BREAKABLE_CUDAGRAPH": "0",  # those ignore the splitting ops
}
_DEFAULTS = {
    "VLLM_EXECUTE_MODEL_TIMEOUT_SECONDS": str(_STEP_SECONDS),
    "VLLM_CPU_OMP_THREADS_BIND": "nobind",  # or each worker of a host would claim all its cores
    "VLLM_LOGGING_STREAM": "ext://sys.stderr",
    "VLLM_NO_USAGE_STATS": "1",
    "TRITON_F32_DEFAULT": "ieee",  # or in float32 its attention would multiply in TF32, and change tokens
    # All ranks are on this host.
    "VLLM_HOST_IP": "127.0.0.1",
    "GLOO_SOCKET_IFNAME": "lo",
    "NCCL_SOCKET_IFNAME": "lo",
}


def check(worker: Worker, config: EngineConfig) -> None:
    """Refuses what would make this worker's model differ from the mesh's."""
    spec = worker.spec
    if config.pipeline_parallel_size > spec.layers:
        raise StartupError(f"--pipeline-parallel-size must not be above the model's {spec.layers} layers")
    if spec.architecture not in _ARCHITECTURES:
        raise StartupError(f"--engine vllm does not run {spec.architecture}: use --engine native")
    if any(isinstance(mixer, GroupedQuery) and mixer.window for mixer in spec.mixers):
        raise StartupError("--engine vllm does not run a model with a sliding window: use --engine native")
    attention = spec.attention
    if isinstance(attention, GroupedQuery) and attention.clip_qkv:
        raise StartupError("vLLM ignores this model's clip_qkv: use --engine native")
    if isinstance(attention, Latent) and attention.rope.pairing != "neighbours":
        raise StartupError("vLLM ignores this model's rope_interleave: use --engine native")
    if isinstance(attention, Latent) and spec.gating.scale != 1 and worker.dtype == "float16":
        raise StartupError("in float16 vLLM rescales this family's FFN, which the pool does not: use --dtype bfloat16")
    if worker.mesh.config.quantization:
        log.warning("--quantization applies to the FFN workers only: vLLM keeps attention in %s", worker.dtype)


def set_variables(worker: Worker, scratch: str) -> None:
    """Before vLLM is imported."""
    gpus = gpus_of(worker.mesh.me)
    device = {"CUDA_VISIBLE_DEVICES": ",".join(gpus)} if gpus else {"VLLM_TARGET_DEVICE": "cpu"}
    os.environ["VLLM_RPC_BASE_PATH"] = scratch
    os.environ.update({name: value for name, value in _DEFAULTS.items() if name not in os.environ} | _REQUIRED | device)


def _model_folder(worker: Worker, copy: Path) -> Path:
    """A folder that vLLM reads as afmesh reads the model's. If it can be that one, compiled graphs are found again."""
    source, spec = worker.mesh.source, worker.spec
    meant = {"config.json": source.config()}
    if worker.mesh.config.load_format != "dummy":
        source.download_weights()
        if spec.tied_embeddings and len(tables_in(spec, tensor_names(source))) == 2:
            meant["config.json"]["tie_word_embeddings"] = False
    for name in ("preprocessor_config.json", "processor_config.json") if spec.picture_token is not None else ():
        source.find(name)
    folder = source.require("config.json").parent
    marked = [path.name for path in folder.glob("*.json") if not path.read_bytes()[:1].isascii()]  # byte order
    meant = {name: source.read_json(name) for name in marked} | meant
    if not marked and meant["config.json"] == source.read_json("config.json"):
        return folder
    copy.mkdir()
    for path in folder.iterdir():
        if path.name in meant:
            (copy / path.name).write_text(json.dumps(meant[path.name]))
        else:
            (copy / path.name).symlink_to(path)
    return copy


def vllm_config(worker: Worker, config: EngineConfig, gpu_share: float, scratch: str) -> Any:
    import torch
    from vllm import EngineArgs
    from vllm.platforms import current_platform

    mesh, spec, on_gpu = worker.mesh.config, worker.spec, bool(worker.mesh.me.gpu)
    current_platform.import_kernels()
    if not (current_platform.is_cuda() if on_gpu else hasattr(torch.ops._C, "init_cpu_memory_env")):
        raise StartupError(f"this build of vLLM cannot run on {'an NVIDIA GPU' if on_gpu else 'the CPU'}")

    source, pictures = worker.mesh.source, spec.picture_token is not None
    folder = _model_folder(worker, Path(scratch, "model"))
    tokenizer = tokenizer_source(source, mesh.tokenizer).require("tokenizer_config.json").parent if pictures else folder
    tokens = config.step_tokens(on_gpu)
    ahead = config.pipeline_parallel_size == 1  # this model runner cannot do both
    arguments = EngineArgs(
        model=str(folder),
        tokenizer=str(tokenizer),
        skip_tokenizer_init=not pictures,  # text is the router's business
        language_model_only=not pictures,
        mm_processor_cache_gb=0,  # it assumes that whatever is processed is also run, and in that order
        generation_config="vllm",
        dtype=mesh.dtype,
        load_format=mesh.load_format,
        max_model_len=mesh.max_model_len or -1,  # as much as the KV pool holds
        max_num_seqs=min(config.max_num_seqs, tokens),
        max_num_batched_tokens=tokens,
        kv_cache_dtype=config.kv_cache_dtype,
        kv_cache_memory_bytes=config.kv_cache_memory_bytes or (None if on_gpu else sizing.CPU_POOL_BYTES),
        gpu_memory_utilization=gpu_share,
        enable_prefix_caching=config.enable_prefix_caching,
        tensor_parallel_size=config.tensor_parallel_size,
        pipeline_parallel_size=config.pipeline_parallel_size,
        distributed_executor_backend="mp",
        distributed_timeout_seconds=_STEP_SECONDS,
        cpu_distributed_timeout_seconds=_STEP_SECONDS,
        scheduling_policy="priority",  # for preemption. The scheduler has a queue of its own
        async_scheduling=ahead,
        enforce_eager=worker.config.enforce_eager,
        compilation_config=config.compilation,
        additional_config={"afmesh": TESTED_VERSION},  # keeps compiled graphs apart from those of the whole model
        worker_cls="afmesh.attention.vllm.rank.Rank",
        scheduler_cls=f"afmesh.attention.vllm.scheduler.{'AsyncMeshScheduler' if ahead else 'MeshScheduler'}",
        logits_processors=["afmesh.attention.vllm.rank:Chooser"],
        use_tqdm_on_load=False,
    )
    built = arguments.create_engine_config()
    built.scheduler_config.async_scheduling = ahead  # vLLM turns it off on a CPU, but both devices take one path here
    compilation = built.compilation_config
    compilation.splitting_ops = [*compilation.splitting_ops, OPERATOR]  # now, or vLLM would not add its own
    graphs = compilation.cudagraph_mode.name if on_gpu else "NONE"
    log.info("vLLM: compilation %s, CUDA graphs %s", compilation.mode.name, graphs)
    return built
