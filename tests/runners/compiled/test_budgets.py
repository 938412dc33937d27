"""What a step costs the host, how many graphs there are, and what attention reads."""

import copy
import functools

import pytest
import torch
from recorded import UNCAPTURABLE, Calls, FakeCuda, Graph, Reads, fixed_shapes
from tiny import VOCAB, convert, text
from torch._subclasses.fake_tensor import FakeTensorMode
from transformers import GenerationConfig, MinPLogitsWarper, TopKLogitsWarper, TopPLogitsWarper

from modeling_tidar.drafter.masked_decoder import _Forward
from modeling_tidar.drafter.weights import LoRA
from modeling_tidar.drafting.costs import Costs
from modeling_tidar.drafting.options import Options
from modeling_tidar.drafting.plan import DRAWS_AHEAD, Plan, SamplingParams
from modeling_tidar.drafting.tree import Guess, Tree
from modeling_tidar.engine.engine import Engine
from modeling_tidar.engine.request import Request
from modeling_tidar.engine.row import Prompt
from modeling_tidar.generation.batch import sampler_for
from modeling_tidar.runners.compiled import picks, step
from modeling_tidar.runners.compiled.frame import Frame
from modeling_tidar.runners.compiled.runner import FixedRunner, FixedTuning
from modeling_tidar.runners.compiled.shapes import MOST_SLOTS

pytestmark = pytest.mark.usefixtures("without_native")


@pytest.fixture
def graphs():
    with fixed_shapes() as own:
        yield own


@pytest.fixture
def model(guessers, graphs):
    return copy.deepcopy(guessers("qwen3")).optimize_for_generation()


@pytest.mark.parametrize("rows", [1, 3])
@pytest.mark.parametrize("samples", [False, True])
def test_a_step_sends_one_buffer_and_waits_once(model, graphs, samples, rows):
    engine = Engine(model._runners.new(model._parts, "compiled"))
    config, options = (
        GenerationConfig(max_new_tokens=140, do_sample=samples, top_k=5),
        Options.checked(4, "tree", draft_slots=16),
    )
    for prompt in text(rows, 9).tolist():
        engine.add(
            Request([Prompt(prompt, prompt)], sampler_for(model._parts, prompt, config, torch.Generator()), options)
        )
    counted = written = 0
    for number in range(10):
        known, before = len(graphs), sum(own.sampler.ids.shape[1] for own in engine.requests)
        with Reads() as reads, Calls() as calls:
            engine.step()
        if number > 1 and len(graphs) == known:
            counted += 1
            # Texts and the states of generators are on the host. All else that is read is the device's.
            assert [name for name, own in reads.found if own.is_floating_point()] == ["cpu", "numpy"]
            assert {name for name, _ in reads.found} == {"cpu", "numpy"}
            launched = [name for name in calls.names if name not in ("select", "detach", "alias", "lift_fresh")]
            assert sorted(launched) == ["copy_"] + ["exponential_"] * written * samples
        written = sum(own.sampler.ids.shape[1] for own in engine.requests) - before
    assert counted > 4


def test_looking_for_changed_weights_calls_no_operator(model):
    with Calls() as calls:
        assert model._runners.compiled.tuning.refresh(model)
    assert not calls.found


def test_a_batch_of_64_meets_few_graphs_and_a_second_one_no_new_ones(model, graphs):
    prompts = [text(1, 3 + index % 9)[0].tolist() for index in range(64)]
    config, counts = GenerationConfig(max_new_tokens=40, eos_token_id=17), [len(graphs)]
    for _ in range(2):
        model.generate_batch(prompts, config, drafting="tree", draft_slots=16)
        counts.append(len(graphs))
    assert 0 < counts[1] - counts[0] <= 2 * 8 and counts[2] == counts[1]  # A shape has two graphs.


@torch.no_grad()
def test_attention_reads_no_further_than_the_longest_row_needs(model):
    runner, tree = model._runners.new(model._parts, "compiled"), Tree([Guess(3)], [-1], [0])
    row = runner.open()
    runner.cache.reserve(4096)
    runner.cache.whole[:, :, :, MOST_SLOTS + 512 :] = torch.nan
    assert runner.run(Plan().add(row, tree, [1, 2], params=SamplingParams()))[0].is_finite


@torch.no_grad()
def test_the_costs_leave_capturing_out(guessers, graphs, monkeypatch):
    monkeypatch.setattr("modeling_tidar.runners.measure.time.perf_counter", lambda: 1000.0 * len(graphs))
    model = copy.deepcopy(guessers("qwen3")).optimize_for_generation()
    costs = model._runners.costs(model._parts, "compiled")
    assert costs.slots == [1, 16, 64, 256, 1024] and not any(costs.seconds)


def test_auto_fills_a_shape_and_takes_no_slot_of_the_next(model, monkeypatch):
    steps, run = [], FixedRunner.run
    monkeypatch.setattr(FixedRunner, "run", lambda runner, plan: steps.append(plan) or run(runner, plan))
    monkeypatch.setattr(model._runners, "costs", lambda *_: Costs([1, 16, 64], [1.0, 1.05, 3.0]))
    model.generate(text(1, 1), max_new_tokens=60, do_sample=True, temperature=2.0)
    assert max(len(plan.tokens) + 4 * len(plan.anchors) for plan in steps) == 16


def test_a_step_that_fits_no_graph_says_so(graphs):
    model, prompt = convert(block_size=17).optimize_for_generation(), text(1, 5)
    tree = Tree([Guess(1)], [-1], [0] * 16)
    runner = model._runners.new(model._parts, "compiled")
    with pytest.warns(UserWarning, match="fit no CUDA graph"), torch.no_grad():
        runner.run(Plan().add(runner.open(), tree))
    assert torch.equal(model.generate(prompt, max_new_tokens=9), model.backbone.generate(prompt, max_new_tokens=9))


@torch.no_grad()
def test_updates_on_another_device_than_their_layers_are_copied_once():
    running = _Forward(updates=[LoRA(torch.ones(2, 3), torch.ones(4, 2), [4])])
    hidden = torch.empty(5, 3, device="meta")
    moved = running.update(0, hidden)
    assert moved.down.is_meta and moved(hidden)[0].shape == (5, 4) and running.update(0, hidden) is moved


def test_the_stand_in_fails_for_a_read_or_a_tensor_that_has_moved():
    weights = [torch.ones(3)]
    graph = Graph(lambda: weights[0] * 2)
    weights[0].add_(1)
    assert graph().tolist() == [4, 4, 4]
    weights[0].data = torch.ones(3)
    with pytest.raises(AssertionError):
        graph()
    with pytest.raises(AssertionError):
        Graph(lambda: weights[0] * weights[0].sum().item())


@pytest.mark.filterwarnings("ignore:Accessing the data pointer")
@pytest.mark.parametrize("ranked", [None, 0, VOCAB])
@pytest.mark.parametrize("settings", [{"freeze_backbone": True, "head_reach": 2}, {"freeze_backbone": True}, {}])
@torch.no_grad()
def test_the_whole_step_traces_on_fake_cuda_tensors(settings, ranked):
    model, frame = convert(**settings).bfloat16(), Frame(4, 16, torch.zeros(1, 64, dtype=torch.bfloat16))

    def on_cuda(tensor):
        return torch.empty(tensor.shape, dtype=tensor.dtype, device="cuda")

    with FakeTensorMode():
        for module in model.modules():
            for own, kind in ((module._parameters, torch.nn.Parameter), (module._buffers, torch.clone)):
                own.update({name: kind(on_cuda(tensor)) for name, tensor in own.items() if tensor is not None})
        tuning = FixedTuning(model._parts)
        whole = torch.empty(4, 4, 1, MOST_SLOTS + 512, 32, dtype=torch.bfloat16, device="cuda")
        rings = torch.empty(4, DRAWS_AHEAD, VOCAB, device="cuda")
        frame._device, frame.states = on_cuda(frame._device), on_cuda(frame.states)
        view, state = tuning.new_view()
        with FakeCuda(), Calls() as calls:
            step.forward(model._parts, functools.partial(tuning.decode, view, state), frame, whole, 512, True)
            step.conclude(model._parts, frame, rings, ranked, True)
    assert calls.names.count("attention_in_place") == 2 and not UNCAPTURABLE & set(calls.names)


def test_the_rough_top_of_a_large_vocabulary_has_the_best_token_and_most_of_the_next():
    scores = torch.randn(50, 20480)
    values, ids = picks.roughly_top(scores, 8)
    assert torch.equal(scores.gather(1, ids), values) and torch.equal(ids[:, 0], scores.argmax(1))
    assert (ids[..., None] == scores.topk(8).indices[:, None]).sum() > 0.98 * ids.numel()


@pytest.mark.parametrize("settings", [{"top_k": 40, "top_p": 0.6}, {"top_p": 0.5, "min_p": 0.3}, {"top_k": 100}, {}])
def test_picks_from_a_large_vocabulary_with_ties_are_those_of_the_stock_warpers(settings):
    logits, rings = torch.randn(1, 16, 3000).mul(8).round().div(4), torch.empty(1, DRAWS_AHEAD, 3000).exponential_()
    params, frame = SamplingParams(draws=True, temperature=2.0, **settings), Frame(1, 16, logits)
    frame.clear()
    frame.set_sampling(0, params, 0, 0)
    frame.send([])
    found = picks.pick(logits, frame.inputs(), torch.arange(16)[None], rings, picks.ranked_for([params], 3000))
    scores, sort = logits[0] / 2, torch.sort
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(torch, "sort", functools.partial(sort, stable=True))  # As it is on a GPU.
        for name, warper in (("top_k", TopKLogitsWarper), ("top_p", TopPLogitsWarper), ("min_p", MinPLogitsWarper)):
            scores = warper(settings[name])(None, scores) if name in settings else scores
    assert torch.equal(found[0], (scores.softmax(1) / rings[0]).argmax(1))
