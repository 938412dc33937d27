"""The native runner shares its process, and its machine, with others."""

import copy
import json
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from processes import run_python
from tiny import text

SCRIPT = """
import gc, json, os, signal, threading, time, weakref, torch, transformers, modeling_tidar
torch.set_num_threads(2)
config = transformers.LlamaConfig(
    vocab_size=64, hidden_size=256, intermediate_size=1024, num_hidden_layers=4, num_attention_heads=4,
    max_position_embeddings=100_000, eos_token_id=None,
)
model = modeling_tidar.TiDARForCausalLM.from_backbone(transformers.LlamaForCausalLM(config))
def answer(length=5, tokens=40):
    ids = torch.ones(1, length).long()
    return model.generate(ids, max_new_tokens=tokens, runner="native", drafting="tree").tolist()
def work_of_other_threads(action):
    time.sleep(0.3)
    before = time.process_time() - time.thread_time()
    action()
    return time.process_time() - time.thread_time() - before
expected, found = answer(), {}

found["idle"] = work_of_other_threads(lambda: time.sleep(0.3))
torch.set_num_threads(1)
found["one thread"] = work_of_other_threads(answer)
torch.set_num_threads(2)
cpus = os.sched_getaffinity(0)
os.sched_setaffinity(0, {min(cpus)})
found["one CPU"] = work_of_other_threads(answer)
os.sched_setaffinity(0, cpus)
found["threads"] = len(os.listdir("/proc/self/task"))
answer()
found["threads"] -= len(os.listdir("/proc/self/task"))

if (child := os.fork()) == 0:
    signal.alarm(30)
    os._exit(answer() != expected)
found["fork"] = os.waitpid(child, 0)[1]

threading.Timer(0.3, os.kill, (os.getpid(), signal.SIGINT)).start()
signal.signal(signal.SIGINT, signal.default_int_handler)
signal.alarm(60)
try:
    answer(99_000)  # This would take minutes.
except KeyboardInterrupt:
    found["interrupted"] = answer() == expected

gc.disable()
weight = weakref.ref(model.backbone.lm_head.weight)
del model
found["freed"] = weight() is None
print(json.dumps(found))
"""


@pytest.mark.skipif(sys.platform != "linux", reason="needs Linux")
def test_it_keeps_to_its_threads_and_survives_a_fork_and_an_interrupt(tmp_path):
    found = json.loads(run_python("-c", SCRIPT, folder=tmp_path).splitlines()[-1])
    assert [name for name in ("idle", "one thread", "one CPU") if found[name] > 0.005] == []
    assert [found[name] for name in ("threads", "fork", "interrupted", "freed")] == [0, 0, True, True]


def test_threads_share_a_model_from_its_first_call(guesser):
    model, prompts = copy.deepcopy(guesser), [text(1, length) for length in (3, 11, 20, 7) * 2]
    with ThreadPoolExecutor(4) as pool:
        found = list(pool.map(lambda prompt: model.generate(prompt, max_new_tokens=60, runner="native"), prompts))
    for prompt, own in zip(prompts, found, strict=True):
        assert torch.equal(own, model.backbone.generate(prompt, max_new_tokens=60))
