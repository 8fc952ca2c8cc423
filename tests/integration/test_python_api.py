"""`afmesh.local.LLM`."""

import json
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest

from afmesh.local import LLM, SamplingParams
from afmesh.runtime.errors import StartupError
from support.checkpoints import reference
from support.scripts import run_to_its_end

GREEDY = SamplingParams(max_tokens=6, temperature=0, ignore_eos=True, logprobs=2)
ON_CPU = {"attention_device": "cpu", "ffn_device": "cpu"}


def test_generate_and_chat(model, capfd):
    oracle, before = reference(model), set(psutil.Process().children())
    messages = [{"role": "user", "content": "Hello"}]
    with ThreadPoolExecutor(1) as pool:  # the mesh must outlive the thread that made it
        llm = pool.submit(LLM, model, colocated=True, max_model_len=200, **ON_CPU).result()
    with llm:
        outputs = llm.generate(["A mixture", [7, 8]], GREEDY) + llm.chat(messages, GREEDY, use_tqdm=False)
        chat = oracle.tokenizer.apply_chat_template(messages, add_generation_prompt=True)["input_ids"]
        for output, prompt in zip(outputs, [oracle.tokenizer.encode("A mixture"), [7, 8], chat], strict=True):
            (choice,) = output.outputs
            assert (output.prompt_token_ids, choice.token_ids) == (prompt, oracle.greedy(prompt, 6))
            assert [max(own, key=own.get) for own in choice.logprobs] == choice.token_ids
        assert "2/2" in capfd.readouterr().err

        many = llm.generate([[5 + i] for i in range(20)], SamplingParams(n=100, max_tokens=1))  # past the window
        assert [(output.prompt_token_ids, len(output.outputs)) for output in many] == [
            ([5 + i], 100) for i in range(20)
        ]
        shaped = SamplingParams(structured_outputs={"json": {"enum": [[1]]}})
        assert json.loads(llm.generate("a", shaped)[0].outputs[0].text) == [1]
        words = [f"word {index}" for index in range(400)]  # more grammars than may wait
        chosen = llm.generate(words, [SamplingParams(structured_outputs={"choice": [word]}) for word in words])
        assert [output.outputs[0].text for output in chosen] == words
        tools = [{"type": "function", "function": {"name": "now"}}]
        called = llm.chat(messages, SamplingParams(max_tokens=None), tools=tools, tool_choice=tools[0])[0].outputs[0]
        assert (called.tool_calls[0]["function"], called.finish_reason) == (
            {"name": "now", "arguments": "{}"},
            "tool_calls",
        )
        allowed = {"type": "allowed_tools", "allowed_tools": {"mode": "required", "tools": tools}}
        others = [{"type": "function", "function": {"name": name}} for name in "abc"]
        called = llm.chat(messages, SamplingParams(max_tokens=None), tools=others + tools, tool_choice=allowed)[0]
        assert {call["function"]["name"] for call in called.outputs[0].tool_calls} == {"now"}

        ids = llm.get_tokenizer().apply_chat_template(messages, continue_final_message=True)["input_ids"]
        assert llm.chat(messages, continue_final_message=True)[0].prompt_token_ids == ids
        narrow = SamplingParams(max_tokens=2, allowed_token_ids=[9], prompt_logprobs=0, truncate_prompt_tokens=2)
        first, second = llm.generate([{"prompt_token_ids": [6, 7, 8]}, {"prompt": "a"}], narrow, priority=[1, 0])
        assert (first.prompt_token_ids, first.outputs[0].token_ids, second.prompt) == ([7, 8], [9, 9], "a")
        assert first.prompt_logprobs == [
            None,
            {8: pytest.approx(oracle.logits([7]).log_softmax(-1)[0, 8].item(), abs=1e-3)},
        ]
        salted = [llm.generate({"prompt_token_ids": [9] * 40, "cache_salt": salt})[0] for salt in "aab"]
        assert [output.num_cached_tokens for output in salted] == [0, 32, 0]
        with pytest.raises(ValueError, match="multi_modal_data"):
            llm.generate({"prompt": "a", "multi_modal_data": {}})
        with pytest.raises(ValueError, match="prompt 1: the maximum context length is 200"):
            llm.generate([[5], [5] * 300])
        for name, value in {
            "max_tokens": -1,
            "seed": 2**63,
            "temperature": "a",
            "structured_outputs": {"x": 1},
        }.items():
            with pytest.raises(ValueError, match=f"^prompt 1: {name}: "):
                llm.generate(["a", "b"], [SamplingParams(), SamplingParams(**{name: value})])
        for wrong in ([-1], [5, "a"], None):
            with pytest.raises(ValueError, match=r"^prompt 1: "):
                llm.generate([[5], wrong])
        with pytest.raises(ValueError, match=r"^prompt 0: priority: "):
            llm.generate("a", priority=[0.5])
        with pytest.raises(ValueError, match=r"^prompt 0: 'function' is missing"):
            llm.chat([{"role": "assistant", "tool_calls": [{}]}])
        with pytest.raises(ValueError, match=r"^the tools .*'function' is missing"):
            llm.chat(messages, tools=[{"name": "a"}])
    assert set(psutil.Process().children()) <= before
    with pytest.raises(RuntimeError, match="closed"):
        llm.generate("a")


def test_a_mesh_that_cannot_start_says_why(model):
    with pytest.raises(TypeError, match="data_parallel_size"):
        LLM(model, data_parallel_size=2)
    with pytest.raises(StartupError, match="the model has 1024 positions"):
        LLM(model, max_model_len=5000, hf_overrides={"rope_scaling": None}, log_level="critical", log_format="json")
    with pytest.raises(StartupError, match="--dtype"):
        LLM(model, dtype="int3")


@pytest.mark.parametrize("kill", [False, True], ids=["ends", "is killed"])
def test_a_script_leaves_nothing_behind(model, tmp_path, kill):
    assert f"tokens {reference(model).greedy([5, 6, 7], 8)}" in run_to_its_end(tmp_path, model, ON_CPU, kill)
