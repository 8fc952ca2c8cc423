"""Small random checkpoints saved by transformers, with a tokenizer made on the spot, and transformers' answers."""

import functools
import random
import shutil

import torch
import transformers
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers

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

_COMMON = {
    "vocab_size": VOCAB,
    "hidden_size": 96,
    "num_hidden_layers": 3,
    "num_attention_heads": 6,
    "num_key_value_heads": 2,
    "max_position_embeddings": CONTEXT,
    "initializer_range": 0.12,
    "eos_token_id": 0,
    "bos_token_id": None,
}
CONFIGS = {
    "llama": lambda: transformers.LlamaConfig(**_COMMON, intermediate_size=160, attention_bias=True, head_dim=24),
    "granite": lambda: transformers.GraniteMoeConfig(
        **_COMMON,
        intermediate_size=80,
        num_local_experts=8,
        num_experts_per_tok=3,
        attention_multiplier=0.2,
        embedding_multiplier=1.5,
        residual_multiplier=0.7,
        logits_scaling=2.0,
        tie_word_embeddings=True,
    ),
    # Seven experts and three layers divide by nothing, and one layer is dense.
    "qwen": lambda: transformers.Qwen3MoeConfig(
        **_COMMON,
        head_dim=32,
        intermediate_size=144,
        moe_intermediate_size=80,
        num_experts=7,
        num_experts_per_tok=2,
        mlp_only_layers=[1],
    ),
}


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


def save_checkpoint(family, folder):
    torch.manual_seed(0)
    model = transformers.AutoModelForCausalLM.from_config(CONFIGS[family]())
    with torch.no_grad():
        for parameter in model.parameters():
            if parameter.dim() == 1:  # norms start at one and biases at zero, which would hide a mix-up
                parameter.add_(torch.randn_like(parameter) * 0.2)
    model.save_pretrained(folder, max_shard_size="400KB" if family == "qwen" else "1GB")
    save_tokenizer(folder)
    return str(folder)


def copy_with_markers(model, folder):
    """The model with tokens for reasoning and tool calls, and then more tokens than it has logits."""
    shutil.copytree(model, folder, dirs_exist_ok=True)
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    tokenizer.add_tokens(["<think>", "</think>", "<tool_call>", "</tool_call>"])  # Qwen's are not special
    tokenizer.add_tokens(["<|tool_call|>"], special_tokens=True)
    tokenizer.add_tokens([f"<spare{index}>" for index in range(len(tokenizer), VOCAB + 40)] + ["<image>"])
    tokenizer.save_pretrained(folder)
    return str(folder)


def random_prompts(*lengths, seed=0):
    chance = random.Random(seed)
    return [chance.choices(range(4, VOCAB), k=length) for length in lengths]


class Reference:
    """The model as transformers runs it, in float32 on the CPU."""

    def __init__(self, name):
        self.model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32).eval()
        self.tokenizer = transformers.AutoTokenizer.from_pretrained(name)

    def greedy(self, prompt, count):
        ids = torch.tensor([prompt])
        mask = torch.ones_like(ids)
        output = self.model.generate(ids, attention_mask=mask, max_new_tokens=count, do_sample=False, eos_token_id=None)
        return output[0, len(prompt) :].tolist()

    @torch.no_grad()
    def logits(self, tokens):
        return self.model(torch.tensor([tokens])).logits[0]

    @torch.no_grad()
    def regret(self, prompt, output):
        """How far below the best logit each generated token lies, in standard deviations of the logits."""
        logits = self.model(torch.tensor([prompt + output[:-1]])).logits[0, len(prompt) - 1 :]
        return (logits.max(-1).values - logits[range(len(output)), output]) / logits.std(-1)


reference = functools.cache(Reference)
