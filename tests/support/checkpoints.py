"""Small random checkpoints saved by transformers, with a tokenizer made on the spot, and transformers' answers."""

import copy
import functools
import random
import re
import shutil
from pathlib import Path

import torch
import transformers
from safetensors.torch import load_file, save_file
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers

from support import step3

VOCAB = 512  # the tokenizer is smaller, as it is in many real models
CONTEXT = 1024
TEMPLATE = (
    "{% for message in messages %}"
    "{% if message.role == 'tool' %}{{ raise_exception('no tools here') }}{% endif %}"
    "<|{{ message.role }}|>{{ message.content }}<|end|>{% endfor %}<|assistant|>"
)
_TEXT = """A mixture of experts sends each token to a few of many small networks, and adds up what they return.
Attention reads the cache of every earlier token, while the experts read only their own weights.
Naïve café façades, 混合专家模型, смесь экспертов, 🙂🚀 and numbers like 1024 or 3.14 are text too."""

COMMON = {
    "vocab_size": VOCAB,
    "hidden_size": 96,
    "intermediate_size": 144,
    "num_hidden_layers": 3,
    "num_attention_heads": 6,
    "num_key_value_heads": 2,
    "max_position_embeddings": CONTEXT,
    "initializer_range": 0.12,
    "eos_token_id": 0,
    "bos_token_id": None,
}
_YARN = {"rope_type": "yarn", "rope_theta": 1e4, "factor": 8.0, "original_max_position_embeddings": 128}
_LLAMA3 = _YARN | {"rope_type": "llama3", "low_freq_factor": 1.0, "high_freq_factor": 4.0}
# Seven experts and three layers divide by nothing, and one layer is dense.
_QWEN_EXPERTS = {"moe_intermediate_size": 80, "num_experts": 7, "num_experts_per_tok": 2, "mlp_only_layers": [1]}
_DEEPSEEK = {
    "num_key_value_heads": 6,
    "kv_lora_rank": 40,
    "qk_nope_head_dim": 24,
    "qk_rope_head_dim": 16,
    "v_head_dim": 32,
    "moe_intermediate_size": 48,
    "first_k_dense_replace": 1,
    "n_routed_experts": 12,
    "num_experts_per_tok": 4,
    "n_group": 4,
    "topk_group": 2,
    "routed_scaling_factor": 1.5,
    "rms_norm_eps": 1e-3,
    "rope_parameters": _YARN | {"mscale": 1.0, "mscale_all_dim": 0.7},
}
_GRANITE = {"attention_multiplier": 0.2, "embedding_multiplier": 1.5, "residual_multiplier": 0.7, "logits_scaling": 2.0}
_WINDOW = {"use_sliding_window": True, "sliding_window": 21, "max_window_layers": 2}
_HYBRID = {
    "num_hidden_layers": 4,
    "layer_types": ["linear_attention", "full_attention", "linear_attention", "linear_attention"],
    "head_dim": 32,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
    "linear_key_head_dim": 24,
    "linear_value_head_dim": 16,
}
_SHARED = {
    "moe_intermediate_size": 48,
    "num_experts": 7,
    "num_experts_per_tok": 2,
    "shared_expert_intermediate_size": 48,
}
_LATENT = _DEEPSEEK | {"q_lora_rank": 48}
# With few heads, many scores are zero, and which of those are picked is up to the sort.
_INDEXED = _LATENT | {"index_topk": 24, "index_n_heads": 20, "index_head_dim": 24}
_GEMMA = {
    "layer_types": ["sliding_attention", "sliding_attention", "full_attention"],
    "sliding_window": 35,
    "head_dim": 16,
    "global_head_dim": 48,
    "hidden_size_per_layer_input": 0,
    "final_logit_softcapping": 8.0,
    "tie_word_embeddings": False,
}
_GEMMA_EXPERTS = {"enable_moe_block": True, "num_experts": 7, "top_k_experts": 2, "moe_intermediate_size": 48}
_TOWER = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}
# Each family's class in transformers, and settings that leave none of its features off.
CONFIGS = {
    "llama": ("Llama", {"attention_bias": True, "head_dim": 24, "rope_parameters": _LLAMA3}),
    "granite": (
        "GraniteMoe",
        _GRANITE
        | {"intermediate_size": 80, "num_local_experts": 8, "num_experts_per_tok": 3, "tie_word_embeddings": True},
    ),
    "qwen": ("Qwen3Moe", _QWEN_EXPERTS | {"head_dim": 32}),
    "qwen2": ("Qwen2", {"tie_word_embeddings": True, "vocab_size": VOCAB + 3}),
    "qwen3": ("Qwen3", {"head_dim": 32, "rope_parameters": _YARN}),
    "mixtral": ("Mixtral", {"num_local_experts": 4}),
    "olmoe": ("Olmoe", {"num_experts": 8, "num_experts_per_tok": 3, "clip_qkv": 2.0}),
    "qwen2-moe": ("Qwen2Moe", _QWEN_EXPERTS | {"shared_expert_intermediate_size": 176}),
    "deepseek-v2": ("DeepseekV2", _DEEPSEEK | {"q_lora_rank": None, "topk_method": "group_limited_greedy"}),
    "deepseek-v3": ("DeepseekV3", _LATENT),
    "mistral": ("Mistral", {"sliding_window": 21, "head_dim": 24}),
    "gpt-oss": (
        "GptOss",
        {"head_dim": 16, "sliding_window": 20, "num_local_experts": 6, "num_experts_per_tok": 2}
        | {"intermediate_size": 80, "rope_parameters": _YARN | {"truncate": False}},
    ),
    "qwen3-next": ("Qwen3Next", _HYBRID | _SHARED | {"mlp_only_layers": [2]}),
    "qwen3.5": ("Qwen3_5Text", _HYBRID | {"linear_conv_kernel_dim": 3, "attention_bias": True}),
    "qwen3.5-moe": ("Qwen3_5MoeText", _HYBRID | _SHARED),
    "glm4.5": (
        "Glm4Moe",
        {key: value for key, value in _DEEPSEEK.items() if re.search("expert|group|moe|routed", key)}
        | {"head_dim": 24, "attention_bias": True, "use_qk_norm": True},
    ),
    "glm4.7-flash": ("Glm4MoeLite", _LATENT | {"rope_interleave": False}),
    "minimax-m2": (
        "MiniMaxM2",
        {"head_dim": 24, "num_local_experts": 7, "num_experts_per_tok": 2, "partial_rotary_factor": 0.5},
    ),
    "deepseek-v3.2": ("DeepseekV32", _INDEXED),
    "glm5": ("GlmMoeDsa", _INDEXED | {"indexer_types": ["full", "shared", "full"]}),
    "kimi-k2.5": ("DeepseekV3", _LATENT | {"n_group": 1, "topk_group": 1}),
    "gemma4": ("Gemma4Text", _GEMMA | {"attention_bias": True}),
    "gemma4-moe": ("Gemma4Text", _GEMMA | _GEMMA_EXPERTS | {"attention_k_eq_v": True, "num_global_key_value_heads": 1}),
}
# These lie beside a vision tower: the whole model's class, and the tower's settings.
WITH_VISION = {
    "qwen3.5-moe": ("Qwen3_5Moe", {"depth": 1, "hidden_size": 32, "intermediate_size": 32, "num_heads": 2}),
    "kimi-k2.5": ("Kimi_K25", _TOWER),
    "gemma4-moe": ("Gemma4", _TOWER | {"num_key_value_heads": 2, "position_embedding_size": 8}),
}
# What gives a window to the families that mostly have none.
WINDOWS = {"qwen2": _WINDOW, "qwen2-moe": _WINDOW, "qwen": _WINDOW, "mixtral": {"sliding_window": 21}}
FAMILIES = [*CONFIGS, "step3"]


def save_tokenizer(folder):
    backend = Tokenizer(models.BPE())
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = decoders.ByteLevel()
    special = ["<|end|>", "<|system|>", "<|user|>", "<|assistant|>"]
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    trainer = trainers.BpeTrainer(
        vocab_size=480, special_tokens=special, initial_alphabet=alphabet, show_progress=False
    )
    backend.train_from_iterator([_TEXT], trainer)
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=backend, eos_token="<|end|>")
    tokenizer.chat_template = TEMPLATE
    tokenizer.save_pretrained(folder)


def save_checkpoint(family, folder, **changes):
    torch.manual_seed(0)
    save_tokenizer(folder)
    if family == "step3":
        step3.save(folder, **changes)
        return str(folder)
    name, settings = CONFIGS[family]
    config = getattr(transformers, f"{name}Config")(**copy.deepcopy(COMMON | settings | changes))
    if family in WITH_VISION:
        name, tower = WITH_VISION[family]
        parts = {"text_config": config, "vision_config": dict(tower), "tie_word_embeddings": False}
        whole = getattr(transformers, f"{name}Config")(**parts, initializer_range=config.initializer_range)
        model = getattr(transformers, f"{name}ForConditionalGeneration")(whole)
    else:
        model = transformers.AutoModelForCausalLM.from_config(config)
    for name, tensor in model.state_dict().items():
        if name.endswith("A_log"):  # a state must last, or no mistake in it would show
            tensor.uniform_(-6, 0)
        elif name.endswith("gate_up_proj_bias"):  # large enough to be clipped
            tensor.normal_(0, 1).mul_(1 + 7 * (torch.rand_like(tensor) < 0.03))
        elif tensor.dim() == 1 or name.endswith("bias"):  # they start at one or at zero, which would hide a mix-up
            tensor.add_(torch.randn_like(tensor) * 0.2)
    stored = model.state_dict()
    if family in ("qwen2-moe", "deepseek-v2"):  # stored as most real checkpoints are, and still served in float32
        stored = {name: tensor.bfloat16() for name, tensor in stored.items()}
    model.save_pretrained(folder, state_dict=stored, max_shard_size="400KB" if family == "qwen" else "1GB")
    return str(folder)


def wide(text):
    """Spells markers as DeepSeek and Step-3 do."""
    return text.replace("|", "\N{FULLWIDTH VERTICAL LINE}").replace("~", "\N{LOWER ONE EIGHTH BLOCK}")


def copy_with_markers(model, folder):
    """The model with tokens for reasoning and tool calls, and then more tokens than it has logits."""
    shutil.copytree(model, folder, dirs_exist_ok=True)
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    tokenizer.add_tokens(["<think>", "</think>", "<tool_call>", "</tool_call>"])  # Qwen's are not special
    tokenizer.add_tokens(["<|tool_call|>", "[TOOL_CALLS]"], special_tokens=True)
    kimi = ("calls_section_begin", "calls_section_end", "call_begin", "call_argument_begin", "call_end")
    tokenizer.add_tokens([f"<|tool_{word}|>" for word in kimi], special_tokens=True)
    words = ("calls~begin", "calls~end", "call~begin", "call~end", "sep")
    tokenizer.add_tokens([wide(f"<|tool~{word}|>") for word in words], special_tokens=True)
    tokenizer.add_tokens([f"<spare{index}>" for index in range(len(tokenizer), VOCAB + 40)] + ["<image>"])
    tokenizer.save_pretrained(folder)
    return str(folder)


def random_prompts(*lengths, seed=0):
    chance = random.Random(seed)
    return [chance.choices(range(4, VOCAB), k=length) for length in lengths]


def load(name, **options):
    [architecture] = transformers.AutoConfig.from_pretrained(name).architectures
    return getattr(transformers, architecture).from_pretrained(name, **options)


class Reference:
    """The model as transformers runs it, in float32 on the CPU."""

    def __init__(self, name):
        self.model = load(name, dtype=torch.float32).eval()
        self.tokenizer = transformers.AutoTokenizer.from_pretrained(name)

    def greedy(self, prompt, count):
        ids = torch.tensor([prompt])
        mask = torch.ones_like(ids)
        output = self.model.generate(ids, attention_mask=mask, max_new_tokens=count, do_sample=False, eos_token_id=None)
        return output[0, len(prompt) :].tolist()

    @torch.no_grad()
    def logits(self, tokens):
        return self.model(torch.tensor([tokens])).logits[0]


@functools.cache
def reference(name):
    config = Path(name, "config.json")
    return step3.Step3(name) if config.exists() and step3.ARCHITECTURE in config.read_text() else Reference(name)


def save_as_held(model, folder):
    """As transformers holds it in memory, with all of a layer's experts in two tensors."""
    save_tokenizer(folder)
    load(model).save_pretrained(folder, save_original_format=False)
    return str(folder)


def alter_weights(folder, name, change):
    """Has `change` alter a tensor in place. Its file is replaced, so a process that has that open is not disturbed."""
    [path] = [path for path in Path(folder).glob("*.safetensors") if name in load_file(path)]
    tensors = {name: tensor.clone() for name, tensor in load_file(path).items()}
    change(tensors[name])
    path.unlink()
    save_file(tensors, path)
