"""Prompts with spans of embeddings, against stock vision-language models whose towers are tiny and random."""

import copy
import dataclasses
import functools
from typing import NamedTuple

import pytest
import torch
from tiny import ROLLS_BACK, VOCAB, convert, stock_model
from transformers import (
    AutoConfig,
    AutoModelForCausalLM,
    AutoModelForImageTextToText,
    LogitsProcessorList,
    MaxLengthCriteria,
    StoppingCriteriaList,
    SuppressTokensLogitsProcessor,
)

from modeling_tidar import TiDARForCausalLM
from modeling_tidar.draft_models.payoff import Payoff
from modeling_tidar.drafting.costs import Costs
from modeling_tidar.drafting.options import Options
from modeling_tidar.drafting.plan import Limits
from modeling_tidar.engine.engine import Engine
from modeling_tidar.engine.prefix_cache.privacy import Privacy
from modeling_tidar.engine.request import Request
from modeling_tidar.engine.row import Prompt, Row
from modeling_tidar.engine.sampler import Sampler
from modeling_tidar.engine.scheduler import Policy
from modeling_tidar.engine.spans import Span
from modeling_tidar.runners.native.runner import NativeRunner

COSTS = Costs([1, 64], [1.0, 2.0], 0.1, 1e-4, 1e-5)
NEW_TOKENS = 8
IMAGE, PAD = 23, 2
# An image has more tokens than the sliding window.
IMAGE_TOKENS, WINDOW = 9, 6
TEXT = {"vocab_size": VOCAB, "hidden_size": 64, "intermediate_size": 96, "num_hidden_layers": 2, "head_dim": 32}
TEXT |= {"num_attention_heads": 2, "num_key_value_heads": 1, "max_position_embeddings": 160, "initializer_range": 0.1}
TEXT |= {"bos_token_id": None, "eos_token_id": None, "pad_token_id": PAD}
GEMMA = TEXT | {"sliding_window": WINDOW, "layer_types": ["sliding_attention", "full_attention"] * 2}
GEMMA |= {"num_hidden_layers": 4}
TOWER = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2, "patch_size": 2}


class Gemma3:
    """Its placeholder is outside the vocabulary, and an image sees itself in all layers."""

    placeholder, sees_itself, types = VOCAB, True, "token_type_ids"

    def config(self):
        sizes = {"text_config": GEMMA, "vision_config": TOWER | {"image_size": 6}, "mm_tokens_per_image": IMAGE_TOKENS}
        return AutoConfig.for_model("gemma3", **sizes, image_token_index=self.placeholder)

    def images(self, count):
        return {"pixel_values": torch.randn(count, 3, 6, 6)}


class Gemma4:
    """An image sees itself only in the sliding layers, and each layer reads the ids of tokens."""

    placeholder, sees_itself, types = IMAGE, True, "mm_token_type_ids"

    def config(self):
        text = GEMMA | {"global_head_dim": 16, "use_bidirectional_attention": "vision"}
        text |= {"hidden_size_per_layer_input": 12, "vocab_size_per_layer_input": VOCAB}
        tower = TOWER | {"head_dim": 8, "num_key_value_heads": 2, "pooling_kernel_size": 2}
        tower |= {"position_embedding_size": 8}
        return AutoConfig.for_model("gemma4", text_config=text, vision_config=tower, image_token_id=IMAGE)

    def images(self, count):
        places = torch.cartesian_prod(torch.arange(6), torch.arange(6)).repeat(count, 1, 1)
        return {"pixel_values": torch.rand(count, 36, 12), "image_position_ids": places}


class Qwen35:
    """Its positions have three axes, and it has recurrent layers."""

    placeholder, sees_itself, types = IMAGE, False, "mm_token_type_ids"

    def config(self):
        rope = {"rope_type": "default", "rope_theta": 20.0, "partial_rotary_factor": 0.5, "mrope_section": [3, 3, 2]}
        text = TEXT | {"layer_types": ["linear_attention", "full_attention"], "rope_parameters": rope}
        text |= {"linear_key_head_dim": 8, "linear_value_head_dim": 8}
        text |= {"linear_num_key_heads": 2, "linear_num_value_heads": 2}
        tower = {"hidden_size": 16, "intermediate_size": 16, "depth": 1, "num_heads": 2, "patch_size": 2}
        tower |= {"temporal_patch_size": 1, "spatial_merge_size": 2, "out_hidden_size": 64}
        return AutoConfig.for_model("qwen3_5", text_config=text, vision_config=tower, image_token_id=IMAGE)

    def images(self, count):
        return {"pixel_values": torch.randn(count * 36, 12), "image_grid_thw": torch.tensor([[1, 6, 6]] * count)}


FAMILIES = {"gemma3": Gemma3(), "gemma4": Gemma4(), "qwen3_5": Qwen35()}
CASES = [(family, runner) for family in FAMILIES for runner in ("plain", "native")] + [("gemma3", "compiled")]


class Example(NamedTuple):
    """A prompt, with the tokens that the stock model writes after it, and their logits."""

    prompt: Prompt
    tokens: list[int]
    logits: torch.Tensor


def example_of(family, stock, texts):
    """`texts` are the lengths of the texts before, between and after the images."""
    ids, starts = torch.randint(3, IMAGE, (texts[0],)).tolist(), []
    for length in texts[1:]:
        starts.append(len(ids))
        ids += [family.placeholder] * IMAGE_TOKENS + torch.randint(3, IMAGE, (length,)).tolist()
    batch = torch.tensor([ids])
    types = (batch == family.placeholder).long()
    images = family.images(len(starts))
    inputs = {"input_ids": batch, "attention_mask": torch.ones_like(batch), family.types: types, **images}
    options = {"return_dict_in_generate": True, "output_logits": True, "suppress_tokens": [IMAGE]}
    output = stock.generate(**inputs, max_new_tokens=NEW_TOKENS, do_sample=False, **options)
    features = stock.model.get_image_features(**images, return_dict=True).pooler_output
    spans = [
        Span(start, IMAGE_TOKENS, embeds.numpy().tobytes(), embeds.clone, family.sees_itself)
        for start, embeds in zip(starts, features, strict=True)
    ]
    positions = None
    if "image_grid_thw" in images:
        positions = stock.model.get_rope_index(batch, types, images["image_grid_thw"])[0][:, 0]
    prompt = Prompt(ids, ids, spans=tuple(spans), positions=positions)
    return Example(prompt, output.sequences[0, len(ids) :].tolist(), torch.cat(output.logits))


@functools.cache
@torch.no_grad()
def prepared(name):
    """Returns a model with the stock model's language model as its backbone, and some examples."""
    if name == "qwen3_5" and not ROLLS_BACK:
        pytest.skip("needs a newer Transformers")
    torch.manual_seed(0)
    family = FAMILIES[name]
    stock = AutoModelForImageTextToText.from_config(family.config()).eval()
    for weight in stock.parameters():
        if weight.ndim == 2 and not weight.any():  # Gemma 3's projector starts at zero.
            weight.normal_(std=0.2)
    backbone = AutoModelForCausalLM.from_config(copy.deepcopy(stock.config.text_config)).eval()
    backbone.model.load_state_dict(stock.model.language_model.state_dict())
    backbone.lm_head.load_state_dict(stock.lm_head.state_dict())
    model = TiDARForCausalLM.from_backbone(backbone, block_size=4)
    return model, [example_of(family, stock, texts) for texts in ((3, 2, 12), (0, 1), (8, 4))]


@pytest.fixture(params=CASES, ids="-".join)
def case(request):
    """Gives a function that makes an engine, and the examples."""
    name, runner = request.param
    model, examples = prepared(name)
    with torch.compiler.set_stance("force_eager"):
        if runner == "compiled":
            model = copy.deepcopy(model).optimize_for_generation()

        def new_engine(**policy):
            return Engine(model.runtime.runner(runner), COSTS, Policy(**policy))

        yield new_engine, examples


def request_for(prompts, drafting="linear"):
    width = max(len(prompt.tokens) for prompt in prompts)
    processors = LogitsProcessorList([SuppressTokensLogitsProcessor([IMAGE])])
    criteria = StoppingCriteriaList([MaxLengthCriteria(width + NEW_TOKENS)])
    sampler = Sampler(torch.zeros(len(prompts), width, dtype=torch.long), processors, criteria, False, logits=[])
    return Request(prompts, sampler, Options.checked(4, drafting))


def finish(engine, *requests):
    for request in requests:
        engine.add(request)
    while engine.step():
        pass


def logits_of(request, row=0):
    assert request.error is None
    return torch.stack(request.sampler.logits)[:, row]


def assert_as_stock(request, example, row=0):
    torch.testing.assert_close(logits_of(request, row), example.logits, atol=1e-4, rtol=1e-4)
    assert request.sampler.ids[row, -NEW_TOKENS:].tolist() == example.tokens


def counted(prompt):
    """Returns a prompt whose spans note their starts in a list whenever they are embedded, and that list."""
    calls = []

    def embed(span):
        calls.append(span.start)
        return span.embed()

    spans = [dataclasses.replace(span, embed=functools.partial(embed, span)) for span in prompt.spans]
    return dataclasses.replace(prompt, spans=tuple(spans)), calls


@pytest.mark.parametrize(("drafting", "max_prefill"), [("off", None), ("linear", None), ("quadratic", 5), ("auto", 16)])
def test_requests_that_share_steps_get_stock_logits(case, drafting, max_prefill):
    new_engine, examples = case
    prompts, calls = zip(*(counted(example.prompt) for example in examples), strict=True)
    requests = [request_for([prompt], drafting) for prompt in prompts]
    finish(new_engine(max_prefill=max_prefill), *requests)
    for request, example, starts in zip(requests, examples, calls, strict=True):
        assert_as_stock(request, example)
        assert starts == [span.start for span in example.prompt.spans]


def test_rows_that_advance_together_keep_their_images_whole(case):
    new_engine, examples = case
    request = request_for([example.prompt for example in examples])
    finish(new_engine(max_prefill=6), request)
    for row, example in enumerate(examples):
        assert_as_stock(request, example, row)


def test_a_request_goes_on_after_preemptions(case):
    new_engine, (example, *_) = case
    engine, request = new_engine(max_prefill=7), request_for([example.prompt])
    engine.add(request)
    engine.step()
    engine.scheduler.preempt(request)
    while len(request.rows[0].output_tokens) < 2:
        engine.step()
    engine.scheduler.preempt(request)
    finish(engine)
    assert_as_stock(request, example)


@pytest.mark.parametrize(("length", "embedded"), [(13, [14]), (30, [])])
def test_a_copied_row_embeds_only_the_images_after_its_prefix(case, length, embedded):
    new_engine, (example, *_) = case
    engine, shared = new_engine(max_prefill=length), dataclasses.replace(example.prompt, privacy=Privacy())
    engine.add(first := request_for([shared]))
    engine.scheduler.admit()
    first.rows[0].stops = {length}  # A hybrid would finish a prompt that is this near its end.
    engine.step()
    prompt, calls = counted(shared)
    request = request_for([prompt])
    finish(engine, request)
    assert_as_stock(request, example)
    assert calls == embedded and request.cached == [length]


def test_a_runners_own_chunks_keep_an_image_whole(case, monkeypatch):
    new_engine, examples = case
    monkeypatch.setattr("modeling_tidar.runners.native.runner._CHUNK", 4)
    monkeypatch.setattr("modeling_tidar.runners.compiled.passes._CHUNK", 4)
    requests = [request_for([example.prompt]) for example in examples]
    finish(new_engine(max_prefill=20), *requests)
    for request, example in zip(requests, examples, strict=True):
        assert_as_stock(request, example)


@pytest.mark.parametrize("name", FAMILIES)
def test_the_native_runner_gives_the_same_bits_for_any_layout_and_chunks(name, monkeypatch):
    model, examples = prepared(name)

    def logits(drafting, max_prefill, chunk):
        monkeypatch.setattr("modeling_tidar.runners.native.runner._CHUNK", chunk)
        requests = [request_for([example.prompt], drafting) for example in examples]
        finish(Engine(model.runtime.runner("native"), COSTS, Policy(max_prefill=max_prefill)), *requests)
        return torch.stack(list(map(logits_of, requests)))

    expected = logits("off", None, 240)
    for settings in (("tree", None, 5), ("quadratic", 1, 240), ("linear", 13, 3)):
        assert torch.equal(logits(*settings), expected)


@pytest.mark.parametrize("is_copy", [True, False], ids=["4-bit copy", "small model"])
@pytest.mark.parametrize("name", ["gemma3", "qwen3_5"])
def test_a_draft_model_reads_no_placeholder_and_a_copy_takes_the_models_positions(name, is_copy, monkeypatch, tmp_path):
    model, (example, *_) = prepared(name)
    stock_model().save_pretrained(tmp_path)
    model = TiDARForCausalLM.from_backbone(model.backbone, drafter="self" if is_copy else tmp_path)
    request = request_for([example.prompt], "tree")
    engine = model.runtime.engine(request.options, "native")
    parts, run = [], NativeRunner.run

    def note(runner, plan):
        parts.extend(plan.rows if runner is not engine.runner else ())
        return run(runner, plan)

    model.runtime.prepare()
    monkeypatch.setattr(Payoff, "pays", lambda *_: True)
    monkeypatch.setattr(NativeRunner, "run", note)
    finish(engine, request)
    assert_as_stock(request, example)
    # An image of 3 by 3 tokens takes 3 positions on three axes.
    assert {part.shift for part in parts} == {-12 if is_copy and name == "qwen3_5" else 0}
    if not is_copy:
        text = [token for token in example.prompt.tokens if token != FAMILIES[name].placeholder]
        assert parts[0].tokens[: len(text)] == text


def out_of_memory():
    raise MemoryError("The tower has no room.")


@pytest.mark.parametrize(("embed", "message"), [(out_of_memory, "no room"), (lambda: torch.zeros(9, 63), "64 wide")])
@pytest.mark.parametrize("others", [0, 1])
def test_a_span_that_cannot_be_embedded_fails_its_request_alone(embed, message, others):
    model, (example, other, _) = prepared("gemma3")
    first, second = example.prompt.spans
    bad = request_for([dataclasses.replace(example.prompt, spans=(first, dataclasses.replace(second, embed=embed)))])
    good = [request_for([other.prompt]) for _ in range(others)]
    engine = Engine(model.runtime.runner("native"), COSTS, Policy())
    for request in (bad, *good):
        engine.add(request)
    assert bad in engine.step()
    finish(engine)
    assert message in str(bad.error)
    assert not engine.running
    for request in good:
        assert_as_stock(request, other)


def span_at(start, length, sees_itself=False):
    return Span(start, length, b"key", out_of_memory, sees_itself)


@pytest.mark.parametrize(
    ("fields", "axes", "message"),
    [
        ({"spans": (span_at(2, 3),)}, 1, "within it"),
        ({"spans": (span_at(-1, 2),)}, 1, "within it"),
        ({"spans": (span_at(1, 0),)}, 1, "not be empty"),
        ({"spans": (span_at(0, 2), span_at(1, 2))}, 1, "one after the other"),
        ({"spans": (span_at(2, 2, True),)}, 1, "must follow"),
        ({"tokens": [1, VOCAB, VOCAB, 4], "spans": (span_at(1, 1),)}, 1, "outside the vocabulary"),
        ({"positions": torch.zeros(3, 4).long()}, 1, "several axes"),
        ({"positions": torch.zeros(3, 5).long()}, 3, r"must be \(3, 4\)"),
        ({"positions": torch.zeros(3, 4)}, 3, "int64"),
        ({"positions": torch.full((3, 4), -1)}, 3, "position outside"),
        ({"positions": torch.full((3, 4), 160)}, 3, "position outside"),
    ],
)
def test_a_bad_prompt_is_refused(fields, axes, message):
    limits = dataclasses.replace(Limits.of(convert().parts, pads=True), axes=axes)
    with pytest.raises(ValueError, match=message):
        Prompt(**{"text": [], "tokens": [1, 2, 3, 4]} | fields).check(limits)


def test_proposers_get_the_text_without_placeholders():
    ids = [5, IMAGE, IMAGE, 6, 7, IMAGE, 8]
    positions = torch.tensor([[0, 1, 1, 2, 3, 4, 5]] * 3)
    row = Row(0, Prompt(ids, ids, spans=(span_at(1, 2), span_at(5, 1)), positions=positions))
    start = row.start(Options.checked(4, "tree"), Limits.of(convert().parts, pads=True))
    assert start.text == [5, 6, 7, 8]
    assert [start.text_within(length) for length in range(8)] == [0, 1, 1, 1, 2, 3, 3, 4]
    assert start.shift == -1
