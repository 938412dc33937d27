"""Runs vLLM on the job in the JSON file that it is given, and replaces the job by the result."""

import json
import sys
from pathlib import Path
from types import SimpleNamespace

from vllm import LLM, SamplingParams
from vllm.config import CUDAGraphMode


class Graphs:
    """Stands in for CUDA graphs of 2 and 8 requests. A replay sees only what the capture was given."""

    def __init__(self, size):
        self.size, self.forwards = size, {}

    def capture(self, prepare, _):
        for requests in (8, 2):
            self.forwards[requests * self.size] = forward = prepare(SimpleNamespace(num_tokens=requests * self.size))
            forward(CUDAGraphMode.FULL)

    def dispatch(self, requests, slots, size, num_active_loras):
        return SimpleNamespace(cg_mode=CUDAGraphMode.FULL, num_tokens=min(own for own in self.forwards if own >= slots))

    def run_fullgraph(self, shape):
        self.forwards[shape.num_tokens](CUDAGraphMode.FULL)


def use_graphs(worker):
    speculator = worker.model_runner.speculator
    speculator._graphs = Graphs(speculator.num_query_per_req)
    speculator.capture()


def main(path):
    job = json.loads(path.read_text())
    llm = LLM(**job["engine"])
    if job["graphs"]:
        llm.collective_rpc(use_graphs)
    answers = []
    for prompts, sampling in job["calls"]:
        prompts = [{"prompt_token_ids": own} for own in prompts]
        outputs = llm.generate(prompts, SamplingParams(ignore_eos=True, **sampling))
        counts = {own.name.removeprefix("vllm:"): getattr(own, "value", None) for own in llm.get_metrics()}
        answers.append(counts | {"tokens": [list(one.token_ids) for own in outputs for one in own.outputs]})
    path.write_text(json.dumps(answers))


if __name__ == "__main__":
    main(Path(sys.argv[1]))
