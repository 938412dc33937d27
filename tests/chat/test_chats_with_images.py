"""A chat with images has the tokens that the processor gives it, and the stock model's answer."""

import os
import re
import shutil
from pathlib import Path

import pytest
import torch
from pictured import FIVE, PLACEHOLDER, picture
from pictured_chats import file_of, processor_for, save_pictured, stock_inputs, stock_logprobs
from scripted import byte_tokenizer
from transformers import Qwen3VLProcessor
from transformers.utils import is_torchvision_available

from modeling_tidar import TiDARForCausalLM
from modeling_tidar.chat.answer import Answer
from modeling_tidar.chat.format import ChatFormat
from modeling_tidar.chat.images import ImageReader, positions_up_to
from modeling_tidar.chat.sampling import Sampling
from modeling_tidar.chat.service import Service
from modeling_tidar.checkpoints.tokenizer_files import read_tokenizer
from modeling_tidar.cli import main
from modeling_tidar.data.images import ImageFile
from modeling_tidar.data.parts import image_mark, image_numbers
from modeling_tidar.generation.images import image_prompt


class Pictured:
    def __init__(self, folder, kind="idefics3"):
        self.folder = folder
        self.stock, self.processor = save_pictured(folder, kind)
        model = TiDARForCausalLM.from_backbone(folder, drafter=None)
        self.service = Service(model, read_tokenizer(str(folder), {}), max_rows=1, cache_bytes=0)
        self.template = self.service.rules.chat.template
        self.reader = ImageReader(model, self.template)

    def chat(self, *turns):
        """Takes turns as `stock_inputs` does, and returns them as the reader does."""
        files, marked = [], []
        for role, *parts in turns:
            marked.append({"role": role, "content": ""})
            for part in parts:
                marked[-1]["content"] += part if isinstance(part, str) else image_mark(len(files))
                files += [] if isinstance(part, str) else [ImageFile(part, "it")]
        return self.template, marked, None, files

    def write(self, prompt, count):
        """Returns the tokens of an answer, and their log-probabilities."""
        sampling = Sampling(count, 0.0, logprobs=0, ignores_end=True)
        given = {"spans": prompt.spans, "positions": prompt.positions, "streams": False}
        answer = Answer(self.service.rules, prompt.tokens, sampling, **given)
        self.service.submit([answer])
        while not (deltas := self.service.step()):
            pass
        ((_, delta),) = deltas
        assert delta.error is None
        return answer.tokens, [logprob.value for logprob in delta.logprobs]


@pytest.fixture(scope="module")
def pictured(tmp_path_factory):
    torch.manual_seed(0)
    return Pictured(tmp_path_factory.mktemp("pictured"))


@pytest.mark.parametrize("kind", FIVE)
def test_a_chat_has_the_processors_tokens_and_the_stock_answer(kind, tmp_path, monkeypatch):
    if kind == "qwen3_5" and not is_torchvision_available():
        # Only its processor for video needs that package.
        monkeypatch.setattr(Qwen3VLProcessor, "get_attributes", classmethod(lambda _: ["image_processor", "tokenizer"]))
    own = Pictured(tmp_path, kind)
    wide, tall = file_of(picture(32, 16)), file_of(picture(16, 40), "JPEG")
    turns = ("system", "Look."), ("user", "a\n", wide, tall, "\nb"), ("assistant", "c"), ("user", wide)
    inputs = stock_inputs(own.processor, *turns)
    chat = own.chat(*turns)
    prompt = own.reader.prompt(*chat)
    assert prompt.tokens == inputs["input_ids"][0].tolist()
    assert own.reader.count_tokens(*chat) == len(prompt.tokens)
    assert prompt.tokens.count(PLACEHOLDER) <= own.reader.least_tokens(chat[-1]) <= sum(map(len, prompt.images))
    if kind == "qwen3_5":
        assert torch.equal(prompt.positions, image_prompt(own.service.model, inputs).positions)
    tokens, logprobs = own.write(prompt, 6)
    assert logprobs == pytest.approx(stock_logprobs(own.stock, inputs, tokens), abs=1e-3)


def test_text_goes_on_from_the_largest_position():
    assert positions_up_to(4, torch.tensor([[0, 1], [0, 3]])).tolist() == [[0, 1, 4, 5], [0, 3, 4, 5]]


@pytest.mark.parametrize("role", ["user", "assistant", "tool"])
def test_a_placeholder_in_a_text_stays_text(pictured, role):
    image, text = file_of(), "<image> or <end>"
    plain = pictured.reader.prompt(*pictured.chat((role, "a"), ("user", image, "b")))
    spelled = pictured.reader.prompt(*pictured.chat((role, text), ("user", image, "b")))
    assert len(spelled.tokens) - len(plain.tokens) == len(text) - 1
    assert [span.start - len(text) + 1 for span in spelled.spans] == [span.start for span in plain.spans]
    assert text in pictured.template.tokenizer.decode(spelled.tokens)


def test_a_chat_without_images_has_the_processors_tokens_too(pictured):
    turns = ("system", "Be brief."), ("user", "Why?"), ("assistant", "So."), ("user", "And?")
    template, marked, *_ = pictured.chat(*turns)
    prompt = template.prompt(*pictured.service.rules.chat.conversations.fitted(template, marked, None))
    assert prompt == stock_inputs(pictured.processor, *turns)["input_ids"][0].tolist()


def test_a_template_in_the_processors_own_file_is_found(pictured, tmp_path):
    pictured.stock.config.save_pretrained(tmp_path)
    byte_tokenizer("{{ messages }}").save_pretrained(tmp_path)
    (tmp_path / "chat_template.json").write_text('{"chat_template": "the processor\'s"}')
    assert read_tokenizer(str(tmp_path), {}).chat_template == "the processor's"


def test_a_processor_that_numbers_its_images_is_refused(pictured, monkeypatch):
    kind = type(pictured.processor)
    if not hasattr(kind, "replace_image_token"):
        pytest.skip("needs a newer Transformers")
    usual = kind.replace_image_token

    def numbered(self, inputs, image_idx, **options):
        return f"{image_idx}{usual(self, inputs, image_idx, **options)}"

    monkeypatch.setattr(kind, "replace_image_token", numbered)
    with pytest.raises(ValueError, match="other tokens in a chat than alone"):
        ImageReader(pictured.service.model, pictured.template).prompt(*pictured.chat(("user", file_of())))


def test_an_owners_image_is_decoded_once_while_there_is_room(pictured, monkeypatch):
    decoded, decode = [], ImageFile.decode
    monkeypatch.setattr(ImageFile, "decode", lambda file: decoded.append(file) or decode(file))
    first, second = file_of(), file_of()

    def is_decoded(image, owner):
        decoded.clear()
        pictured.reader.prompt(*pictured.chat(("user", image)), owner)
        return bool(decoded)

    assert [is_decoded(first, owner) for owner in "aaba"] == [True, False, True, False]
    assert pictured.service.model.runtime.image_cache.nbytes == 0
    monkeypatch.setattr("modeling_tidar.generation.image_cache._MAX_ENTRIES", 1)
    assert [is_decoded(image, "a") for image in (second, second, first)] == [True, False, True]


def fitted_with_results(source, image_token):
    """Returns the prompt and the order of the images, for a chat in which two tools give one each."""
    tokenizer = byte_tokenizer(source)
    tokenizer.add_tokens([image_token], special_tokens=True)
    chat = ChatFormat(tokenizer, [tokenizer.eos_token_id])
    calls = [{"id": f"call_{i}", "type": "function", "function": {"name": "look", "arguments": {}}} for i in (0, 1)]
    turns = [{"role": "user", "content": f"Word0{image_mark(0)}"}]
    turns.append({"role": "assistant", "content": "", "tool_calls": calls})
    turns += [
        {"role": "tool", "tool_call_id": f"call_{i}", "content": f"Word{i + 1}{image_mark(i + 1)}"} for i in (1, 0)
    ]
    tools = [{"type": "function", "function": {"name": "look", "description": f"Gives {image_token} twice."}}]
    turns, tools = chat.conversations.fitted(chat.template, turns, tools, image_token)
    text = chat.template.render(turns, tools, opens=True)
    assert text.count(image_token) == 3 and all(f"Word{i}" in text for i in range(3))
    assert image_numbers(turns) == [0, 1, 2] and "'type': 'image'" not in text
    return text


@pytest.mark.parametrize("takes_them", [True, False])
def test_the_images_of_results_follow_them_where_a_template_takes_none(takes_them):
    source = (
        "{% for m in messages %}<|turn|>{{ m.role }}:{% if m.content is string or m.role not in ROLES %}{{ m.content }}"
        "{% else %}{% for part in m.content %}{{ part.text or '<|image|>' }}{% endfor %}{% endif %}{% endfor %}"
    ).replace("ROLES", str(["user", "tool"] if takes_them else ["user"]))
    kept = "tool:Word1<|image|><|turn|>tool:Word2<|image|>"
    moved = "tool:Word1(The image follows.)<|turn|>tool:Word2(The image follows.)<|turn|>user:<|image|><|image|>"
    assert fitted_with_results(source, "<|image|>").endswith(kept if takes_them else moved)


@pytest.mark.parametrize(
    ("name", "image_token"),
    [
        ("Qwen3.5-4B", "<|image_pad|>"),
        ("google-gemma-4-31B-it", "<|image|>"),
        ("mistralai-Ministral-3-14B-Reasoning-2512", "[IMG]"),
    ],
)
def test_released_templates_show_the_images_of_results(name, image_token):
    if "LLAMA_CPP_SOURCE" not in os.environ:
        pytest.skip("needs llama.cpp's source")
    source = Path(os.environ["LLAMA_CPP_SOURCE"], "models", "templates", f"{name}.jinja").read_text()
    assert "You may use these tools" not in fitted_with_results(source, image_token)


def test_generate_shows_the_model_its_images(pictured, tmp_path, capsys, monkeypatch):
    images = file_of(), file_of(picture(16, 40), "WEBP")
    flags = []
    for index, image in enumerate(images):
        (tmp_path / f"ä {index}").write_bytes(image)
        flags += ["--image", str(tmp_path / f"ä {index}")]
    answers, submit = [], Service.submit
    monkeypatch.setattr(Service, "submit", lambda service, given: answers.extend(given) or submit(service, given))
    model = ["--model", str(pictured.folder), "--drafter", "none", "--max-new-tokens", "4"]
    assert main(["generate", "Which?", "--system", "Look.", *model, *flags]) == 0
    inputs = stock_inputs(pictured.processor, ("system", "Look."), ("user", *images, "Which?"))
    assert answers[0].prompt == inputs["input_ids"][0].tolist()
    expected = pictured.stock.generate(**inputs, max_new_tokens=len(answers[0].tokens))
    assert answers[0].tokens == expected[0, len(answers[0].prompt) :].tolist()
    assert main(["generate", "Which?", "--raw", *model, *flags]) == 1
    assert "--image needs a chat template" in capsys.readouterr().err
    assert main(["generate", "Which?", *model, *flags * 20]) == 1
    assert "and the model has 600 positions" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("name", "reason"),
    [
        ("missing.png", "No such file"),
        ("text.png", "text.png is no PNG"),
        ("https://example.invalid/a.png", "opens no address"),
        ("image.png", "This model reads no images"),
    ],
)
def test_generate_says_what_is_wrong_with_an_image(chat_folder, tmp_path, monkeypatch, capsys, name, reason):
    monkeypatch.chdir(tmp_path)
    Path("text.png").write_text("a")
    Path("image.png").write_bytes(file_of())
    assert main(["generate", "a", "--model", str(chat_folder), "--image", name]) == 1
    assert reason in capsys.readouterr().err


def test_an_image_outlasts_a_restart_unless_the_tower_is_another(pictured, tmp_path, capsys):
    other = shutil.copytree(pictured.folder, tmp_path / "other")
    stock = type(pictured.stock).from_pretrained(other)
    next(stock.model.connector.parameters()).data[0, 1] += 1
    stock.save_pretrained(other)
    (tmp_path / "a.png").write_bytes(file_of())
    flags = ["--image", str(tmp_path / "a.png"), "--cache-dir", str(tmp_path / "cache"), "--drafter", "none"]

    def cached_and_length(folder):
        assert main(["generate", "Which? " * 40, "--model", str(folder), "--max-new-tokens", "1", *flags]) == 0
        return map(int, re.search(r"(\d+) of the prompt's (\d+) cached", capsys.readouterr().err).groups())

    cached, length = cached_and_length(pictured.folder)
    assert cached == 0
    assert next(cached_and_length(pictured.folder)) == length - 1
    before_image = stock_inputs(pictured.processor, ("user", file_of()))["input_ids"][0].tolist().index(PLACEHOLDER)
    assert next(cached_and_length(other)) <= before_image


def test_a_saved_checkpoint_in_int8_reads_images(pictured, tmp_path, capsys):
    TiDARForCausalLM.from_backbone(pictured.folder, drafter=None, weights="int8").save_pretrained(tmp_path / "saved")
    (tmp_path / "a.png").write_bytes(file_of())
    flags = ["--model", str(tmp_path / "saved"), "--image", str(tmp_path / "a.png"), "--max-new-tokens", "1"]
    assert main(["generate", "Which?", *flags]) == 0
    assert "1 tokens" in capsys.readouterr().err


def test_a_model_without_its_processor_says_so(pictured, tmp_path):
    pictured.stock.save_pretrained(tmp_path)
    processor_for("idefics3").tokenizer.save_pretrained(tmp_path)
    reader = ImageReader(TiDARForCausalLM.from_backbone(tmp_path, drafter=None), pictured.template)
    with pytest.raises(ValueError, match=r"^The model has no processor"):
        reader.least_tokens([ImageFile(file_of(), "it")])
