"""The flags of `vllm serve` that afmesh does not have: which can be passed over, and what replaces the others."""

from dataclasses import dataclass
from typing import Literal

Takes = Literal["nothing", "one", "several"]
VLLM_VERSION = "0.33"  # all of whose flags are known, with some of earlier versions


@dataclass(frozen=True)
class Foreign:
    takes: Takes
    advice: str
    harmless: tuple[str, ...] | None = None  # the values that ask for what afmesh does anyway. None: all of them


def _table(advice: str, names: str, harmless: tuple[str, ...] | None) -> dict[str, Foreign]:
    """A name ends with = if it takes a value, and with =+ if it takes several."""
    kinds: dict[str, Takes] = {"": "nothing", "=": "one", "=+": "several"}
    parts = (word.partition("=") for word in names.split())
    return {name: Foreign(kinds[equals + plus], advice, harmless) for name, equals, plus in parts}


def _no_effect(why: str, names: str) -> dict[str, Foreign]:
    return _table(why, names, None)


def _refused(advice: str, names: str, *harmless: str) -> dict[str, Foreign]:
    return _table(advice, names, harmless)


FOREIGN = {
    **_no_effect("afmesh never runs a model's own code", "trust-remote-code code-revision="),
    **_no_effect(
        "tool calls are always parsed, in the format of the chat template", "enable-auto-tool-choice tool-call-parser="
    ),
    **_no_effect("reasoning is always parsed, as the chat template marks it", "reasoning-parser= enable-reasoning"),
    **_no_effect("the chat template shows which form of content it takes", "chat-template-content-format="),
    **_no_effect(
        "it is always on", "enable-request-id-headers enable-prompt-tokens-details exclude-tools-when-tool-choice-none"
    ),
    **_no_effect("requests are always served by their priority, and equals take turns", "scheduling-policy="),
    **_no_effect("running requests always get 30 s to finish, unless a second signal comes", "shutdown-timeout="),
    **_no_effect("gRPC is always served, on --grpc-port, with afmesh's own service", "grpc"),
    **_no_effect(
        "workers can always join, leave and fail while the mesh serves",
        "enable-elastic-ep elastic-ep-max-dp-size= enable-fault-tolerance fault-tolerance-config= watchdog-config= "
        "distributed-timeout-seconds= cpu-distributed-timeout-seconds=",
    ),
    **_no_effect("prompts are always run in chunks of up to --max-num-batched-tokens", "enable-chunked-prefill"),
    **_no_effect("a page of the KV cache always holds 16 tokens", "block-size="),
    **_no_effect("a preempted request is computed again", "swap-space= preemption-mode="),
    **_no_effect("grammars are always llguidance's", "guided-decoding-backend= structured-outputs-config="),
    **_no_effect(
        "the log never holds a request's text, and --disable-uvicorn-access-log stops its line for each request",
        "enable-log-requests disable-log-requests enable-log-outputs enable-log-deltas max-log-len=",
    ),
    **_no_effect(
        "load is in /metrics and `afmesh status`, and not in the log",
        "disable-log-stats aggregate-engine-logging enable-logging-iteration-details enable-server-load-tracking",
    ),
    **_no_effect(
        "afmesh always keeps the same metrics, and --trace-layers adds to its traces",
        "enable-per-request-metrics show-hidden-metrics-for-version= collect-detailed-traces=+ "
        "per-request-spec-decode-metrics= kv-cache-metrics kv-cache-metrics-sample= custom-histogram-buckets= "
        "cudagraph-metrics enable-layerwise-nvtx-tracing enable-mfu-metrics profiler-config= log-error-stack "
        "jit-monitor-mode= jit-monitor-verbose ray-workers-use-nsight",
    ),
    **_no_effect("health checks and scrapes are logged only at debug level", "disable-access-log-for-endpoints="),
    **_no_effect("one router runs here, and `afmesh router` starts more", "api-server-count= renderer-num-workers="),
    **_no_effect(
        "--microbatches overlaps attention with the FFN",
        "enable-dbo ubatch-size= dbo-decode-token-threshold= dbo-prefill-token-threshold=",
    ),
    **_no_effect(
        "afmesh starts and links its own workers",
        "distributed-executor-backend= data-parallel-backend= all2all-backend= disable-custom-all-reduce "
        "max-parallel-loading-workers= disable-frontend-multiprocessing enable-ep-weight-filter "
        "data-parallel-supervisor-port= dp-supervisor-probe-interval-s= dp-supervisor-probe-timeout-s= "
        "dp-supervisor-probe-failure-threshold= dp-sync-interval= disable-nccl-for-dp-synchronization "
        "enable-shm-tensor-arena numa-bind numa-bind-nodes=+ numa-bind-cpus=+",
    ),
    **_no_effect(
        "it tunes a part of vLLM that afmesh sets by itself, or does not have",
        "async-scheduling attention-backend= attention-config= moe-backend= kernel-config= optimization-level= "
        "performance-mode= enable-flashinfer-autotune cudagraph-capture-sizes=+ cuda-graph-sizes=+ "
        "max-cudagraph-capture-size= max-seq-len-to-capture= num-scheduler-steps= disable-cascade-attn "
        "disable-hybrid-kv-cache-manager prefix-caching-hash-algo= long-prefill-token-threshold= stream-interval= "
        "mm-encoder-tp-mode= mm-processor-cache-gb= mm-processor-cache-type= disable-mm-preprocessor-cache "
        "skip-mm-profiling safetensors-load-strategy= model-loader-extra-config= use-tqdm-on-load model-impl= "
        "linear-backend= ir-op-priority= monokernel additional-config= use-fp64-gumbel enable-batch-sharded-sampling "
        "enable-cumem-allocator enable-hc-sp fail-on-environ-validation allow-deprecated-quantization "
        "safetensors-prefetch-num-threads= safetensors-prefetch-block-size= ignore-patterns=+ pt-load-map-location= "
        "long-prefill-token-threshold-adaptive max-num-partial-prefills= max-long-partial-prefills= watermark= "
        "scheduler-reserve-full-isl prefill-schedule-interval= prefix-cache-retention-interval= prefix-match-unit= "
        "calculate-kv-scales disable-chunked-mm-input mm-hasher-algorithm= mm-shm-cache-max-object-size-mb= "
        "mm-encoder-attn-backend= mm-encoder-attn-dtype= mm-encoder-fp8-scale-path= mm-encoder-fp8-scale-save-path= "
        "mm-encoder-fp8-scale-save-margin= mm-tensor-ipc= mm-processor-device= mm-ipc-gpu-memory-gb= "
        "mm-device-do-normalize interleave-mm-strings h11-max-incomplete-event-size= h11-max-header-count= "
        "fingerprint-mode= fingerprint-value= enable-offline-docs",
    ),
    **_no_effect(
        "it concerns a kind of model that afmesh does not serve",
        "mamba-cache-mode= mamba-cache-dtype= mamba-ssm-cache-dtype= mamba-block-size= mamba-backend= "
        "mamba-ssu-algorithm= enable-mamba-cache-stochastic-rounding mamba-cache-philox-rounds= "
        "enable-mamba-shared-prefix-checkpoint use-replayssm replayssm-buffer-len= gdn-prefill-backend= "
        "kda-prefill-backend= kda-decode-backend= sparse-indexer-topk-backend= disable-sliding-window "
        "swa-bounded-replay kv-sharing-fast-prefill engram-config= diffusion-config= video-pruning-rate= "
        "video-pruning-method= cohere-is-reasoning-model cohere-format= enable-flash-late-interaction",
    ),
    **_no_effect(
        "it tunes a feature that afmesh does not have",
        "max-loras= max-lora-rank= max-cpu-loras= max-lora-cls-labels= lora-dtype= lora-target-modules=+ "
        "fully-sharded-loras specialize-active-lora enable-tower-connector-lora enable-mixed-moe-lora-format "
        "enable-moe-shared-loras sleep-mode-backend= sleep-mode-offload-cudagraph sleep-preserve-parameter-names=+ "
        "enable-nccl-comm-suspend dcp-comm-backend= dcp-q-replicate dcp-kv-cache-interleave-size= "
        "cp-kv-cache-interleave-size= kv-offloading-backend= offload-backend= cpu-offload-params=+ offload-params=+ "
        "offload-num-in-group= offload-prefetch-step= ec-manager-config=",
    ),
    **_refused("set HF_TOKEN", "hf-token="),
    **_refused("use --hf-overrides", "hf-config-path= rope-scaling= rope-theta="),
    **_refused("give --generation-config a folder with a generation_config.json", "override-generation-config="),
    **_refused(
        "it is a key of --eplb-config", "num-redundant-experts= eplb-window-size= eplb-step-interval=",
    ),
    **_refused("shards start with equal ranges; see --enable-eplb", "expert-placement-strategy=", "linear"),
    **_refused("use the model's files in Hugging Face's format", "tokenizer-mode= config-format=", "auto", "hf"),
    **_refused(
        "afmesh only generates text, so use vLLM for this model",
        "task= runner= convert= pooler-config= io-processor-plugin=", "auto", "generate", "none",
    ),
    **_refused("merge the adapter into the model, and serve that", "enable-lora lora-modules=+ default-mm-loras="),
    **_refused(
        "afmesh has no speculative decoding, so leave it out, which changes only the speed",
        "speculative-config= speculative-model= num-speculative-tokens= spec-method= spec-model= spec-tokens=",
    ),
    **_refused(
        "start `afmesh attention` and `afmesh ffn` with --registry on the other hosts",
        "headless master-addr= master-port= node-rank= data-parallel-rank= data-parallel-start-rank= "
        "data-parallel-size-local= data-parallel-address= data-parallel-rpc-port= data-parallel-hybrid-lb "
        "data-parallel-external-lb data-parallel-multi-port-external-lb",
    ),
    **_refused("start `afmesh attention` and `afmesh ffn` with --registry on the other hosts", "nnodes=", "1"),
    **_refused(
        "a sequence stays on one worker, and --kv-cache-dtype fp8 halves its cache",
        "decode-context-parallel-size= prefill-context-parallel-size=", "1",
    ),
    **_refused(
        "each worker keeps its own caches, the router knows what they hold, and --attention adds workers",
        "kv-transfer-config= kv-events-config= ec-transfer-config= mm-encoder-only enable-scale-out",
    ),
    **_refused("use --max-num-batched-tokens", "max-num-scheduled-tokens="),
    **_refused("use --max-num-seqs", "max-num-active-seqs="),
    **_refused("use --max-concurrent-requests", "max-num-queued-reqs= max-num-queued-tokens="),
    **_refused("use --quantization, or a quantized checkpoint", "quantization-config="),
    **_refused("--kv-cache-dtype holds for all layers, so leave out one of the two", "kv-cache-dtype-skip-layers=+"),
    **_refused("use --kv-cache-memory-bytes", "num-gpu-blocks-override= kv-offloading-size="),
    **_refused("--ffn-gpu-share says how many experts stay on the GPU", "cpu-offload-gb= offload-group-size=", "0"),
    **_refused("use --attention-device and --ffn-device", "device=", "auto"),
    **_refused("set CUDA_VISIBLE_DEVICES", "device-ids="),
    **_refused("set OTEL_EXPORTER_OTLP_TRACES_ENDPOINT", "otlp-traces-endpoint="),
    **_refused("use --log-level and --log-format", "log-config-file= logging-config="),
    **_refused("send chat_template_kwargs with each request", "default-chat-template-kwargs="),
    **_refused(
        "afmesh has its own parsers, so leave it out", "tool-parser-plugin= reasoning-parser-plugin= reasoning-config="
    ),
    **_refused(
        "give a --chat-template that does this, as a request cannot bring one",
        "trust-request-chat-template reasoning-effort-map= anthropic-disabled-thinking-effort=", "auto", "none",
    ),
    **_refused("a reply is always the assistant's, so leave it out", "response-role=", "assistant"),
    **_refused("set strict in each request's tools", "tool-strict-level=", "auto"),
    **_refused("let the client run the tools", "tool-server="),
    **_refused("a request can ask for up to 20, so leave it out", "max-logprobs=", *map(str, range(21))),
    **_refused("log-probabilities are always the model's own, so leave it out", "logprobs-mode=", "raw_logprobs"),
    **_refused("send logit_bias, bad_words or structured_outputs with each request", "logits-processors=+"),
    **_refused("leave it out, and send token ids with return_token_ids", "skip-tokenizer-init tokens-only"),
    **_refused("use /tokenize and /detokenize", "enable-tokenizer-info-endpoint"),
    **_refused("send text, token ids or pictures, and leave it out", "enable-prompt-embeds enable-mm-embeds"),
    **_refused(
        "afmesh has no such feature, so leave it out or use vLLM",
        "enable-return-routed-experts return-sampling-mask aux-output-config= enable-trace-replay watermark-config= "
        "weight-transfer-config= worker-cls= worker-extension-cls= scheduler-cls= model-class-overrides=", "auto",
    ),
    **_refused("send return_token_ids with each request", "return-tokens-as-token-ids"),
    **_refused("send stream_options with each request", "enable-force-include-usage"),
    **_refused("send pictures as data URLs, or use --allowed-media-domains", "allowed-local-media-path="),
    **_refused(
        "serve a local copy of the model, and edit its processor's config",
        "mm-processor-kwargs= media-io-kwargs= trust-request-mm-kwargs",
    ),
    **_refused("stop the mesh to free its memory", "enable-sleep-mode"),
    **_refused(
        "put a reverse proxy in front of the router",
        "root-path= uds= middleware= allowed-origins=+ allowed-methods=+ allowed-headers=+ allow-credentials "
        "ssl-ca-certs= ssl-cert-reqs= ssl-ciphers= enable-ssl-refresh disable-fastapi-docs sse-keep-alive-interval=",
        "0",
    ),
}  # fmt: skip
FOREIGN_IN_BATCH = {
    **_no_effect("results are written to --output-file as they come", "output-tmp-dir="),
    **_no_effect("--max-num-seqs bounds what runs at once", "max-inflight="),
    **_no_effect("a batch has a private mesh", "enable-metrics url="),
}
