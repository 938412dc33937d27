"""What a step with CUDA graphs costs the host, how many graphs there are, and what a failed capture leaves."""

import copy

import numpy as np
import pytest
import torch
from recorded import UNCAPTURABLE, Calls, FakeCuda, Reads, recorded_graphs
from tiny import convert, text
from torch._subclasses.fake_tensor import FakeTensorMode
from transformers import GenerationConfig

from modeling_tidar.drafting.costs import Costs
from modeling_tidar.drafting.options import NO_GUESSES, Options
from modeling_tidar.drafting.plan import Plan
from modeling_tidar.drafting.tree import Guess, Tree
from modeling_tidar.engine.request import Request
from modeling_tidar.engine.row import Prompt
from modeling_tidar.generation.batch import sampler_for
from modeling_tidar.model.drafter import LoRA
from modeling_tidar.model.masked_decoder import _Forward
from modeling_tidar.runners.compiled.decoder import CompiledDecoder
from modeling_tidar.runners.compiled.forward import forward
from modeling_tidar.runners.compiled.graphs import Graphs
from modeling_tidar.runners.compiled.passes import Segment, shape_of, share_passes
from modeling_tidar.runners.compiled.runner import CompiledRunner

pytestmark = [pytest.mark.usefixtures("without_native"), pytest.mark.filterwarnings("error:.*CUDA graph")]
ROOT = Tree([Guess(3)], [-1], [])


@pytest.fixture
def gpu():
    with recorded_graphs() as stand_in:
        yield stand_in


@pytest.fixture
def model(guessers, gpu):
    return copy.deepcopy(guessers("qwen3")).optimize_for_generation()


@pytest.mark.parametrize("samples", [False, True])
def test_a_step_replays_a_graph_and_reads_as_often_for_four_rows_as_for_one(model, gpu, samples, monkeypatch):
    config = GenerationConfig(max_new_tokens=99, do_sample=samples, top_k=5, repetition_penalty=1.2)
    run, reads = CompiledRunner.run, []

    def counted(runner, plan):
        known = gpu.captures
        with Reads() as found, Calls() as calls:
            outputs = run(runner, plan)
        if gpu.captures == known:
            assert "paged_attention" not in calls.names and all(output.picks for output in outputs)
            # The states of generators are bytes on the host.
            reads.append([name for name, tensor in found.found if tensor.dtype != torch.uint8])
        return outputs

    monkeypatch.setattr(CompiledRunner, "run", counted)
    for rows in (1, 4):
        engine = model.runtime.engine(NO_GUESSES, "compiled")
        for prompt in text(rows, 9).tolist():
            sampler = sampler_for(model.parts, prompt, config, torch.Generator())
            engine.add(Request([Prompt(prompt, prompt)], sampler, Options.checked(4, "tree", draft_slots=16)))
        for _ in range(8):
            engine.step()
    # The picks, which rows are finite, and the likely tokens with their shares. Only the first has to wait for long.
    assert len(reads) > 8 and all(names == ["tolist"] * len(names) and len(names) <= 4 for names in reads)


def test_looking_for_changed_weights_calls_no_operator(model):
    with Calls() as calls:
        assert model.runtime.compiled._watch.has_same_weights(model.parts)
    assert not calls.found


def test_a_batch_of_64_meets_few_graphs_and_a_later_one_no_new_ones(model, gpu):
    prompts = [text(1, 3 + index % 9)[0].tolist() for index in range(64)]
    config, counts = GenerationConfig(max_new_tokens=20, eos_token_id=17), [gpu.captures]
    for _ in range(3):
        model.generate_batch(prompts, config, drafting="tree", draft_slots=16)
        counts.append(gpu.captures)
    assert 0 < counts[1] - counts[0] <= 16 and counts[3] == counts[2]  # The first makes the cache grow.


def test_decoding_rows_are_padded_neither_to_a_prompt_nor_all_to_a_long_text():
    def segment(length, prompt=0):
        return Segment(Plan().add(0, ROOT, [1] * prompt).rows[0], np.zeros(length), np.zeros(prompt + 1))

    segments = [segment(8200), segment(0, 200), *(segment(80) for _ in range(16)), segment(0, 10)]
    shapes = [shape_of(group, True) for group in share_passes(segments, True)]
    assert shapes == [(16, 1, 512), (1, 2, 16384), (1, 16, 512), (1, 256, 512)]


def test_the_costs_leave_capturing_out(guessers, gpu, monkeypatch):
    monkeypatch.setattr("modeling_tidar.runners.measure.time.perf_counter", lambda: 1000.0 * gpu.captures)
    model = copy.deepcopy(guessers("qwen3")).optimize_for_generation()
    costs = model.runtime.costs("compiled")
    assert costs.slots == [1, 16, 64, 256, 1024] and not any(costs.seconds) and gpu.captures > 4


def test_auto_fills_a_shape_and_takes_no_slot_of_the_next(model, monkeypatch):
    steps, run = [], CompiledRunner.run
    monkeypatch.setattr(CompiledRunner, "run", lambda runner, plan: steps.append(plan) or run(runner, plan))
    monkeypatch.setattr(model.runtime, "costs", lambda *_: Costs([1, 16, 64], [1.0, 1.05, 3.0]))
    model.generate(text(1, 1), max_new_tokens=60, do_sample=True, temperature=2.0)
    assert max(plan.rows[0].slots(4) for plan in steps) == 16


@pytest.mark.parametrize("fault", ["spoils the capture", "raises"])
@pytest.mark.parametrize("when", ["optimizing", "generating"])
def test_a_failed_capture_leaves_the_gpu_usable_and_generation_goes_on(guessers, gpu, monkeypatch, fault, when):
    def faulty(*arguments):
        if gpu.open_pools and fault == "raises":
            raise torch.OutOfMemoryError("CUDA out of memory")
        hidden = forward(*arguments)
        hidden.sum().item()
        return hidden

    model, prompt = copy.deepcopy(guessers("qwen3")), text(3, 9)
    if when == "generating":
        model.optimize_for_generation()
    options = {"max_new_tokens": 12, "return_dict_in_generate": True, "drafting": "tree"}
    with monkeypatch.context() as patch, pytest.warns(UserWarning, match="could not be captured as a CUDA graph"):
        patch.setattr("modeling_tidar.runners.compiled.runner.forward", faulty)
        found = (model if when == "generating" else model.optimize_for_generation()).generate(prompt, **options)
    assert gpu.is_usable and bool(gpu.released_pools) == (fault != "raises")
    assert found.draft_stats.runner == "compiled"
    assert torch.equal(found.sequences, model.backbone.generate(prompt, max_new_tokens=12))
    known, prompt = gpu.captures, text(5, 9)  # A new shape gets its graph.
    assert torch.equal(model.generate(prompt, **options).sequences, model.backbone.generate(prompt, max_new_tokens=12))
    assert gpu.captures > known


def test_an_interrupt_within_a_capture_leaves_the_gpu_usable(gpu):
    def interrupted(inputs):
        if gpu.open_pools:
            raise KeyboardInterrupt
        return inputs * 2

    with pytest.raises(KeyboardInterrupt):
        Graphs(torch.device("cpu")).run("key", 0, interrupted, torch.ones(2))
    assert gpu.is_usable


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
def test_a_failed_capture_on_cuda_leaves_the_stream_and_the_generator_usable():
    graphs, stream = Graphs(torch.device("cuda", 0)), torch.cuda.current_stream()
    torch.manual_seed(0)
    with pytest.warns(UserWarning, match="could not be captured"):
        assert graphs.run("reads", 0, lambda ones: ones * ones.sum().item(), torch.ones(2)).tolist() == [2, 2]
    after = torch.rand(3, device="cuda")
    torch.manual_seed(0)
    assert torch.cuda.current_stream() == stream and torch.equal(after, torch.rand(3, device="cuda"))
    assert graphs.run("doubles", 0, lambda ones: 2 * ones, torch.ones(2)).tolist() == [2, 2]


def test_a_float32_drafter_is_cast_in_no_step_and_its_changes_are_seen(guessers, gpu):
    model = copy.deepcopy(guessers("qwen2")).bfloat16()
    model.drafter.float()
    model.optimize_for_generation()
    for scale in (1, -40):
        model.drafter.updates()[0].up.data.mul_(scale)
        states = []
        for name in ("compiled", "plain"):
            runner = model.runtime.runner(name)
            with torch.no_grad(), Calls() as calls:  # This shape is new at first, so the step's own code runs.
                states.append(runner.run(Plan().add(runner.open(), Tree([Guess(3)], [-1], [0] * 5)))[0].mask_states)
            read = {args[0].data_ptr() for _, args, *_ in calls.found if args and isinstance(args[0], torch.Tensor)}
            assert name == "plain" or not read & {weight.data_ptr() for weight in model.drafter.updates.parameters()}
        torch.testing.assert_close(*states, atol=0.15, rtol=0.02)


@torch.no_grad()
def test_loras_on_another_device_than_their_layers_are_copied_once():
    running = _Forward(loras=[LoRA(torch.ones(2, 3), torch.ones(4, 2), [4])])
    hidden = torch.empty(5, 3, device="meta")
    moved = running.lora(0, hidden)
    assert moved.down.is_meta and moved(hidden)[0].shape == (5, 4) and running.lora(0, hidden) is moved


def test_the_stand_in_fails_for_a_tensor_that_has_moved(gpu):
    weight, graphs = torch.ones(3), Graphs(torch.device("cpu"))
    assert graphs.run("key", 0, weight.mul, torch.ones(3)).tolist() == [1, 1, 1]
    weight.add_(1)
    assert graphs.run("key", 0, None, torch.full((3,), 2.0)).tolist() == [4, 4, 4]
    weight.data = torch.ones(3)
    with pytest.raises(AssertionError):
        graphs.run("key", 0, None, torch.ones(3))


@pytest.mark.filterwarnings("ignore:Accessing the data pointer")
@pytest.mark.parametrize("settings", [{"freeze_backbone": True}, {}])
@torch.no_grad()
def test_a_pass_traces_on_fake_cuda_tensors(settings):
    model, parts = convert(**settings).bfloat16(), Plan().add(0, Tree([Guess(3)], [-1], [0])).rows

    def on_cuda(tensor):
        return torch.empty(tensor.shape, dtype=tensor.dtype, device="cuda")

    with FakeTensorMode():
        for module in model.modules():
            for tensors, kind in ((module._parameters, torch.nn.Parameter), (module._buffers, torch.clone)):
                tensors.update({name: kind(on_cuda(tensor)) for name, tensor in tensors.items() if tensor is not None})
        decoder = CompiledDecoder(model.parts)
        buffers = [torch.empty(1024, 2, 1, 32, dtype=torch.bfloat16, device="cuda") for _ in range(2)]
        packed = torch.empty(4, 6 * 16 + 512, dtype=torch.long, device="cuda")
        with FakeCuda(), Calls() as calls:
            decoder.load()
            hidden = forward(model.parts, decoder.new_view(), buffers, parts, 16, packed)
    assert hidden.shape == (4, 16, 64) and calls.names.count("paged_attention") == 2
    assert not UNCAPTURABLE & set(calls.names)
