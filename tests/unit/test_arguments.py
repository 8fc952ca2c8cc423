"""Command lines, variables and config files, as vLLM's users write them."""

import json
import shlex
from dataclasses import fields

import pytest
import typer
from typer.testing import CliRunner

from afmesh.cli.arguments.command import REMARKS
from afmesh.cli.arguments.foreign import FOREIGN
from afmesh.cli.main import app
from afmesh.runtime.config import FrontConfig, ModelConfig, bearer_header, to_environment

COMMANDS = typer.main.get_command(app).commands


def parse(line, command="serve"):
    """What differs from the defaults, and the remarks."""
    context = COMMANDS[command].make_context(command, shlex.split(line))
    values = {flag.name: (context.params[flag.name], flag.default) for flag in COMMANDS[command].params}
    changed = {name: value for name, (value, default) in values.items() if value not in (default, ())}
    return {name: list(own) if isinstance(own, tuple) else own for name, own in changed.items()}, context.meta[REMARKS]


def refusal(line):
    with pytest.raises(typer.BadParameter) as error:
        parse(line)
    return error.value.format_message()


@pytest.mark.parametrize(
    ("flags", "expected"),
    [
        ("--max_model_len 32k --dtype half", {"max_model_len": 32000, "dtype": "float16"}),
        ("--max-model-len=32K --kv_cache_dtype=fp8_e4m3", {"max_model_len": 32768, "kv_cache_dtype": "fp8"}),
        (
            "--max-model-len 32.3k --kv-cache-memory-bytes 2G",
            {"max_model_len": 32300, "kv_cache_memory_bytes": 2 << 30},
        ),
        ("--max-model-len -1 --no-enforce-eager", {}),
        ("--no-enable_prefix_caching -q fp8", {"enable_prefix_caching": False, "quantization": "fp8"}),
        ("--disable-prefix-caching --enable-uvicorn-access-log", {"enable_prefix_caching": False}),
        ("-tp 2 -ep --disable-expert-parallel", {"ffn_tp": 2}),
        ("--tensor-parallel 2 --kv-cache-memory=1k --trust-remote", {"ffn_tp": 2, "kv_cache_memory_bytes": 1000}),
        ("--device_memory_utilization 0.5 --load-format fastsafetensors", {"gpu_memory_utilization": 0.5}),
        ("--language-model-only", {"limit_mm_per_prompt": '{"image": 0}'}),
        ("--max-logprobs 5 --scheduling-policy priority --structured-outputs-config.backend auto", {}),
        (
            "--engine vllm -cc.custom_ops+=+a,-b -cc.custom_ops+ c",
            {"engine": "vllm", "compilation_config": '{"custom_ops": ["+a", "-b", "c"]}'},
        ),
        ("--seed -3 --log-level DEBUG", {"seed": -3, "log_level": "debug"}),
        ("--chat-template --a_b.c", {"chat_template": "--a_b.c"}),
        ("-tp 4", {"ffn_tp": 4}),
        ("-tp=2 -pp 3 --data-parallel-size 4", {"ffn_tp": 2, "ffn_pp": 3, "attention": 4}),
        ("-tp 2 -dp 4 --enable-expert-parallel", {"ffn_ep": 8, "attention": 4}),
        ("-tp 2 --engine vllm --ffn-tp 3", {"tensor_parallel_size": 2, "engine": "vllm", "ffn_tp": 3}),
        ("--hf-overrides.text_config.rope_theta 5", {"hf_overrides": '{"text_config": {"rope_theta": 5}}'}),
        ("--limit-mm-per-prompt.image 2 --limit-mm-per-prompt.video=0", {"limit_mm_per_prompt": '{"image": 2}'}),
        ("--allowed-media-domains a.test b.test", {"allowed_media_domains": "a.test,b.test"}),
        ("--api-key a,b c --api-key=d --api-key -e", {"api_key": ["a,b", "c", "d", "-e"]}),
        ("--served-model-name 'a b' c_d --port 1", {"served_model_name": ["a b", "c_d"], "port": 1}),
    ],
)
def test_flags_mean_what_they_do_in_vllm(flags, expected):
    assert parse(f"org/m_1 {flags}")[0] == expected | {"name": "org/m_1"}


def test_a_flag_without_meaning_gets_a_line():
    flags = "--trust-remote-code --enable-auto-tool-choice --tool-call-parser hermes --reasoning_parser qwen3 -O3"
    values, remarks = parse(f"{flags} --enable-expert-parallel m")
    assert values == {"name": "m"}
    assert [remark.partition(" has no effect")[0] for remark in remarks] == [
        "--trust-remote-code", "--enable-auto-tool-choice", "--tool-call-parser", "--reasoning-parser",
        "--optimization-level", "--enable-expert-parallel",
    ]  # fmt: skip


def test_compilation_settings_reach_only_the_vllm_engine():
    values, [remark] = parse("m -cc.mode 3")
    assert (values["compilation_config"], "has no effect" in remark) == ("", True)
    assert parse("m -cc.mode 3 --engine vllm")[0]["compilation_config"] == '{"mode": 3}'


def test_no_flag_of_afmesh_is_listed_as_foreign():
    assert not FOREIGN.keys() & {flag.opts[0][2:] for flag in COMMANDS["serve"].params}


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        ("--hf-token t --eplb-window-size 5", ["--hf-token cannot be", "HF_TOKEN", "--eplb-config"]),
        ("--speculative-config.method mtp", ["--speculative-config cannot be honoured"]),
        ("--kv-cache-dtype fp8_e5m2", ["'fp8'"]),
        ("--max-model-len 32x", ["--max-model-len"]),
        ("-dp 2 --attention 3", ["--attention 2", "only one"]),
        ("-dp many", ["whole number"]),
        ("--max-num-queued-reqs 9 -dpl 2", ["--max-concurrent-requests", "--registry"]),
        ("--port", ["needs a value"]),
    ],
)
def test_what_cannot_be_honoured_names_what_to_use(flags, words):
    message = refusal(f"m {flags}")
    assert all(word in message for word in words), message


@pytest.mark.parametrize(
    ("flag", "status", "words"),
    [
        ("--max_model_length", 2, "is it --max-model-len?"),
        ("--data-parallel", 2, "is it --data-parallel-"),
        ("--use-v2-block-manager", 2, "leave it out"),
        ("-h", 0, "Usage"),
    ],
)
def test_an_unknown_flag_says_what_to_do(flag, status, words):
    result = CliRunner().invoke(app, ["serve", "m", flag, "4"])
    assert (result.exit_code, words in " ".join(result.output.replace("│", "").split())) == (status, True)


@pytest.mark.parametrize("line", ["--api-key k m", "--api-key=k m", "--api-key k -- m", "--model m --api-key k"])
def test_the_model_may_come_anywhere(line, monkeypatch):
    monkeypatch.setenv("AFMESH_MODEL", "overridden")
    assert parse(line)[0] == {"name": "m", "api_key": ["k"]}


@pytest.mark.parametrize("values", [("a,b;c",), ('["a","b"]',), ("a", "b")])
def test_variables_carry_one_value_or_several(values, monkeypatch):
    names = tuple(f"my {value}" for value in values)
    given = to_environment(FrontConfig(api_key=values), ModelConfig(served_model_name=names))
    assert len(values) > 1 or given["AFMESH_API_KEY"] == values[0]
    for name, value in given.items():
        monkeypatch.setenv(name, value)
    assert parse("m")[0] == {"name": "m", "api_key": list(values), "served_model_name": list(names)}
    assert bearer_header(given["AFMESH_API_KEY"]) == {"Authorization": f"Bearer {values[0]}"}


@pytest.mark.parametrize("key", ["two words", "\n"])
def test_a_key_that_cannot_travel_never_opens_the_api(key):
    result = CliRunner().invoke(app, ["serve", "m"], env={"AFMESH_API_KEY": key})
    assert (result.exit_code, "printable" in result.output) == (2, True)


def test_vllms_flags_are_variables_too(monkeypatch):
    given = {
        "DATA_PARALLEL_SIZE": "2",
        "DTYPE": "half",
        "TRUST_REMOTE_CODE": "1",
        "ENFORCE_EAGER": "1",
        "DEVICE": "cpu",
    }
    for name, value in given.items():
        monkeypatch.setenv(f"AFMESH_{name}", value)
    monkeypatch.setenv("VLLM_API_KEY", "secret")
    values, remarks = parse("m --no-enforce-eager")
    assert values == {"name": "m", "attention": 2, "dtype": "float16"}
    assert [remark.split()[0] for remark in remarks] == ["--trust-remote-code", "--data-parallel-size", "VLLM_API_KEY"]


CONFIG = """# Für später
model: org/m
served-model-name: [1.10, "café au lait", no]
api_key: 0123

port: 1
max-model-len: 8k
tensor-parallel-size: 2
enable-prefix-caching: false
enforce-eager: False
trust-remote-code: true
tokenizer:
limit-mm-per-prompt:
  image: 2
"""


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("newline", ["\n", "\r\n"])
def test_a_config_file_keeps_values_as_they_were_typed(tmp_path, encoding, newline):
    (path := tmp_path / "c.yaml").write_text(CONFIG, encoding, newline=newline)
    assert parse(f"--config {path}")[0] == {
        "config": str(path), "name": "org/m", "served_model_name": ["1.10", "café au lait", "no"], "api_key": ["0123"],
        "port": 1, "max_model_len": 8000, "ffn_tp": 2, "enable_prefix_caching": False,
        "limit_mm_per_prompt": json.dumps({"image": 2}),
    }  # fmt: skip


def test_a_flag_overrides_a_variable_and_that_the_file(tmp_path, monkeypatch):
    (path := tmp_path / "c.yaml").write_text(CONFIG)
    for name, value in {"CONFIG": path, "PORT": 2, "MAX_MODEL_LEN": 64}.items():
        monkeypatch.setenv(f"AFMESH_{name}", str(value))
    values, _ = parse("other --port 3 --api-key a b")
    assert [values[name] for name in ("name", "port", "max_model_len", "api_key")] == ["other", 3, 64, ["a", "b"]]


def test_a_batch_can_share_the_servers_config_file(tmp_path):
    (path := tmp_path / "c.yaml").write_text(CONFIG)
    values, remarks = parse(f"-i in -o out --config {path} --seed 1", "run-batch")
    assert [values[name] for name in ("name", "input_file", "output_file", "seed")] == ["org/m", "in", "out", 1]
    assert not values.keys() & {item.name for item in fields(FrontConfig)} - {"seed"}
    assert "--port has no effect: a batch has a private mesh" in remarks


@pytest.mark.parametrize(
    ("data", "words"),
    [
        (b"port: 1\nmax-model-length: 4", "line 2: 'max-model-length' is not a setting; is it max-model-len?"),
        (b"max_num_seqs: 1\n\nmax-num-seqs: 2", "line 3: max-num-seqs is set twice"),
        (b"port: [1, 2]", "line 1: port takes one value"),
        (b"enforce-eager: maybe", "line 1: --enforce-eager is true or false"),
        (b"port: 1\n\tapi-key: secret", "line 2: not valid YAML"),
        (b"api-key: #secret", "line 1: api-key has no value"),
        ("port:\xa01\nseed: 2".encode(), "no-break space"),
        (b"port=1", "a line `flag: value`"),
        ("served-model-name: café au lait".encode("cp1252"), "not text in UTF-8"),
        (b"#" * (2 << 20), "over the limit"),
    ],
    ids=range(10),
)
def test_a_bad_config_file_names_the_cause(tmp_path, data, words):
    (path := tmp_path / "c.yaml").write_bytes(data)
    message = refusal(f"m --config {path}")
    assert words in message
    assert "secret" not in message
