"""vLLM's own Python, with `stand_ins.py` for its compiled operators. `.ci/vllm` prepares that and runs these."""

import importlib.util
import json
import socket
import subprocess
import sys
import time
from collections import Counter
from pathlib import Path

import pytest
import reference
import torch
from tiny import fit, make_tokenizer, stock_model, text
from transformers import AutoModelForCausalLM, AutoTokenizer

from modeling_tidar import TiDARForCausalLM
from modeling_tidar.cli import main

pytestmark = pytest.mark.skipif(importlib.util.find_spec("vllm") is None, reason="needs vLLM")
ENGINE = {"dtype": "float32", "enforce_eager": True, "block_size": 32, "max_model_len": 128, "max_num_seqs": 8}
ENGINE |= {"kv_cache_memory_bytes": 2**26, "gpu_memory_utilization": 0.1, "max_num_batched_tokens": 128}
ENGINE |= {"compilation_config": {"custom_ops": ["none"]}, "speculative_config": {"method": "tidar"}}


def export(folder, family, sizes=(), **settings):
    """Fine-tunes a whole tiny model, with a drafter whose updates matter, and exports it for vLLM."""
    torch.manual_seed(0)
    model = TiDARForCausalLM.from_backbone(stock_model(family, **dict(sizes)), block_size=4, drafter_rank=8, **settings)
    rows = text(256, 32)
    fit(model, lambda: rows[torch.randint(256, (8,))], 30).save_pretrained(folder / "tuned")
    make_tokenizer().save_pretrained(folder / "tuned")
    assert main(["export", str(folder / "tuned"), str(folder / "stock"), "--vllm"]) == 0
    return model


def run(folder, calls, graphs=False, **engine):
    engine = ENGINE | {"model": str(folder / "stock"), "disable_log_stats": False} | engine
    (job := folder / "job.json").write_text(json.dumps({"engine": engine, "calls": calls, "graphs": graphs}))
    subprocess.run([sys.executable, Path(__file__).with_name("offline.py"), job], check=True, timeout=900)
    return json.loads(job.read_text())


def greedy(model, prompts, count):
    answers = (model.backbone.generate(torch.tensor([own]), max_new_tokens=count, do_sample=False) for own in prompts)
    return [answer[0, -count:].tolist() for answer in answers]


@torch.no_grad()
def guesses(model, prefix):
    """The chain after `prefix`, whose last token is the root."""
    prefix, head = torch.tensor(prefix), model.drafter.head
    root, masks = model.backbone.base_model(prefix[None])[0][0, -1], reference.block_states(model, prefix)
    chain, state = [model.get_output_embeddings()(root).argmax()], root if model.config.head_reach else masks[0]
    for mask in [*masks[1:], *[torch.zeros_like(root)] * model.config.head_reach]:
        state = mask if head is None else head(mask, state, model.get_input_embeddings()(chain[-1]))
        chain.append(model.get_output_embeddings()(state).argmax())
    return list(map(int, chain))


def expected_counts(model, prompts, count):
    """Returns the verifications that answers of `count` tokens take, and the guesses that they accept."""
    passes = accepted = 0
    for prompt, answer in zip(prompts, greedy(model, prompts, count + 8), strict=True):
        done = 1
        while done < count:
            right = [a == b for a, b in zip(guesses(model, prompt + answer[:done]), answer[done:], strict=False)]
            passes, accepted = passes + 1, accepted + (taken := [*right, False].index(False))
            done += taken + 1
    return passes, accepted


@pytest.mark.parametrize(
    ("family", "settings", "how"),
    [
        ("llama", {"previous_token_head": True}, {"graphs": True}),
        ("llama", {"previous_token_head": True, "head_reach": 2}, {"tensor_parallel_size": 2}),
        ("qwen3", {"sizes": {"num_attention_heads": 4, "num_key_value_heads": 2}}, {"tensor_parallel_size": 2}),
        ("qwen2", {"previous_token_head": True, "head_reach": 1}, {}),
        ("mistral", {"sizes": {"sliding_window": None}}, {}),
        ("phi3", {}, {}),
        ("gpt2", {}, {}),
    ],
)
def test_the_text_is_stock_and_the_guesses_are_the_drafters(tmp_path, family, settings, how):
    model = export(tmp_path, family, **settings)
    prompts = [text(1, length)[0].tolist() for length in (3, 8, 17, 29, 33)]
    (result,) = run(tmp_path, [(prompts, {"temperature": 0, "max_tokens": 30})], **how)
    assert result["tokens"] == greedy(model, prompts, 30)
    passes, accepted = expected_counts(model, prompts, 30)
    assert (result["spec_decode_num_drafts"], result["spec_decode_num_accepted_tokens"]) == (passes, accepted)
    assert passes < accepted < result["spec_decode_num_draft_tokens"]


def test_preemption_prefix_caching_chunked_prompts_and_the_last_position_keep_the_text(tmp_path):
    model = export(tmp_path, "llama", previous_token_head=True, head_reach=2)
    start = text(1, 34)[0].tolist()
    prompts = [start + text(1, length)[0].tolist() for length in (1, 9, 20, 28, 30)]
    longer = [prompts[0] + greedy(model, prompts[:1], 62)[0]]  # Its cached blocks once held masks.
    calls = [(prompts, {"temperature": 0, "max_tokens": 62}), (longer, {"temperature": 0, "max_tokens": 31})]
    first, second = run(tmp_path, calls, num_gpu_blocks_override=9, max_num_batched_tokens=48)
    assert first["tokens"] == greedy(model, prompts, 62) and second["tokens"] == greedy(model, longer, 31)
    assert first["num_preemptions"] > 0 and second["prefix_cache_hits"] > first["prefix_cache_hits"] > 0


@pytest.mark.parametrize("drafts", ["greedy", "probabilistic"])
def test_sampled_tokens_have_the_stock_distribution(tmp_path, drafts):
    model, prompt = export(tmp_path, "llama", previous_token_head=True), text(1, 6)
    sampling = {"temperature": 2.0, "max_tokens": 4, "n": 200, "seed": 0}
    method = {"method": "tidar", "draft_sample_method": drafts}
    (result,) = run(tmp_path, [(prompt.tolist(), sampling)], speculative_config=method)
    ids = torch.cat([prompt.expand(200, -1), torch.tensor(result["tokens"])], 1)
    logits = (model.backbone(ids).logits[:, 5:-1] / 2).log_softmax(-1).detach()
    # How often the likeliest token came, against how often it should.
    top, chance = logits.argmax(-1), logits.amax(-1).exp()
    assert abs((ids[:, 6:] == top).sum() - chance.sum()) < 3.5 * (chance * (1 - chance)).sum() ** 0.5
    assert result["spec_decode_num_accepted_tokens"] > 0


@pytest.mark.parametrize(
    ("method", "engine", "message"),
    [
        ({"num_speculative_tokens": 9}, {}, "The drafter guesses 4"),
        ({"model": "bundled"}, {}, "made for another backbone"),
        ({"speculator_options": {"folder": "a"}}, {}, "no option 'folder'"),
        ({}, {"enable_lora": True}, "cannot go with LoRA"),
    ],
)
def test_what_cannot_work_is_refused_at_the_start(tmp_path, capfd, method, engine, message):
    export(tmp_path, "llama")
    with pytest.raises(subprocess.CalledProcessError):
        run(tmp_path, [], speculative_config={"method": "tidar"} | method, **engine)
    assert message in "".join(capfd.readouterr())


@pytest.mark.download
def test_vllm_serve_drafts_with_the_bundled_drafter():
    import httpx

    name = "HuggingFaceTB/SmolLM2-135M-Instruct"
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    flags = [f"--{key}={json.dumps(own) if isinstance(own, dict) else own}" for key, own in ENGINE.items()]
    flags = [flag.replace("_", "-", flag.partition("=")[0].count("_")).removesuffix("=True") for flag in flags]
    command = [sys.executable, "-m", "vllm.entrypoints.cli.main", "serve", name, "--host=127.0.0.1", f"--port={port}"]
    stock, words = AutoModelForCausalLM.from_pretrained(name, dtype="float32"), AutoTokenizer.from_pretrained(name)
    questions = ["Write a Python function that reverses a list.", "What is 12 times 14?", "Why is the sea salty?"]
    http = httpx.Client(base_url=f"http://127.0.0.1:{port}", timeout=600, trust_env=False)
    with subprocess.Popen(command + flags) as server, http:
        try:
            while server.poll() is None and not is_up(port):
                time.sleep(1)
            for question in questions:
                chat = [{"role": "user", "content": question}]
                body = {"messages": chat, "temperature": 0, "max_tokens": 48, "return_token_ids": True}
                inputs = words.apply_chat_template(chat, add_generation_prompt=True, return_tensors="pt")
                expected = stock.generate(**inputs, max_new_tokens=48)[0, inputs["input_ids"].shape[1] :].tolist()
                assert http.post("/v1/chat/completions", json=body).json()["choices"][0]["token_ids"] == expected
            counts = Counter()
            for line in http.get("/metrics").text.splitlines():
                if line.startswith("vllm:spec_decode"):
                    counts[line.partition("{")[0].removeprefix("vllm:spec_decode_num_")] += float(line.split()[-1])
        finally:
            server.terminate()
    tokens = 1 + counts["accepted_tokens_total"] / counts["drafts_total"]
    print(f"{tokens:.2f} tokens a verification")
    assert tokens > 3  # Two come from the two passes alone.


def is_up(port):
    with socket.socket() as client:
        return client.connect_ex(("127.0.0.1", port)) == 0
