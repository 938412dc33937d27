"""Compares TiDAR with the stock vision-language model on 12 drawn pictures, taking turns on each.

    python scripts/image_benchmark.py

It prints whether the tokens are stock's, the time to the first token, and the speed of decoding after it.
"""

import argparse
import random
import statistics
import time
from dataclasses import dataclass
from typing import Any

import torch
from PIL import Image, ImageDraw, ImageFont
from torch import Tensor
from transformers import AutoModelForImageTextToText, AutoProcessor
from transformers.generation.streamers import BaseStreamer

from modeling_tidar import TiDARForCausalLM

SIDE = 512
COLORS = ("red", "green", "blue", "orange", "purple", "brown", "black", "teal")
NOTICES = (
    "The library is closed\non Monday for repairs.\nBooks may be returned\nat the side door.",
    "Soup of the day: leek\nBread and butter: 2.50\nApple pie: 4.00\nCoffee: 3.00",
    "Trains to the airport\nleave from platform 4\nevery twenty minutes,\nuntil midnight.",
)


def draw_shapes(draw: ImageDraw.ImageDraw, rng: random.Random, _: int) -> None:
    for color in rng.sample(COLORS, 4):
        circle = rng.randrange(90, SIDE - 90), rng.randrange(90, SIDE - 90), rng.randrange(40, 90)
        draw.regular_polygon(circle, rng.choice((3, 4, 6, 60)), fill=color)


def draw_chart(draw: ImageDraw.ImageDraw, rng: random.Random, number: int) -> None:
    font = ImageFont.load_default(24)
    draw.text((150, 20), ("Sales by year", "Rain by year", "Visitors by year")[number], "black", font)
    for index in range(5):
        left = 40 + 90 * index
        value = rng.randrange(10, 90)
        draw.rectangle((left, 450 - 4 * value, left + 65, 450), COLORS[number])
        draw.text((left + 18, 420 - 4 * value), str(value), "black", font)
        draw.text((left + 5, 460), str(2019 + index), "black", font)


def draw_notice(draw: ImageDraw.ImageDraw, _: random.Random, number: int) -> None:
    draw.multiline_text((40, 130), NOTICES[number], "black", ImageFont.load_default(38), spacing=20)


def draw_landscape(draw: ImageDraw.ImageDraw, rng: random.Random, number: int) -> None:
    draw.rectangle((0, 0, SIDE, 340), ("skyblue", "navy", "pink")[number])
    draw.rectangle((0, 340, SIDE, SIDE), "green")
    draw.circle((rng.randrange(60, 450), 70), 45, "yellow")
    left = rng.randrange(30, 120)
    draw.rectangle((left, 260, left + 170, 400), rng.choice(("white", "red", "tan")))
    draw.polygon([(left - 15, 260), (left + 85, 170), (left + 185, 260)], "brown")
    draw.rectangle((left + 65, 325, left + 105, 400), "black")
    draw.rectangle((400, 290, 425, 410), "brown")
    draw.circle((412, 250), 65, "darkgreen")


def pictures() -> list[tuple[Image.Image, str]]:
    """Returns three pictures of each kind, with a question for each."""
    kinds = [
        (draw_shapes, "Describe this image in detail."),
        (draw_chart, "Describe this chart in detail."),
        (draw_notice, "Describe this notice, and explain what it says."),
        (draw_landscape, "Describe this scene in detail."),
    ]
    rng = random.Random(0)
    drawn = []
    for number in range(3):
        for paint, question in kinds:
            image = Image.new("RGB", (SIDE, SIDE), "white")
            paint(ImageDraw.Draw(image), rng, number)
            drawn.append((image, question))
    return drawn


class Clock(BaseStreamer):
    """Notes when the prompt and each token come."""

    def __init__(self) -> None:
        self.times: list[float] = []

    def put(self, value: Tensor) -> None:
        self.times.append(time.perf_counter())

    def end(self) -> None:
        pass


@dataclass
class Answer:
    tokens: list[int]
    seconds_to_first: float
    seconds_after_first: float


def answer(model: Any, inputs: Any, max_new_tokens: int) -> Answer:
    clock = Clock()
    start = time.perf_counter()
    output = model.generate(**inputs, max_new_tokens=max_new_tokens, do_sample=False, streamer=clock)
    tokens = output[0, inputs["input_ids"].shape[1] :].tolist()
    return Answer(tokens, clock.times[1] - start, clock.times[-1] - clock.times[1])


def print_table(answers: dict[str, list[Answer]], second_questions: dict[str, list[Answer]]) -> None:
    def speed(name: str) -> float:
        return sum(len(one.tokens) - 1 for one in answers[name]) / sum(one.seconds_after_first for one in answers[name])

    print("| | stock's tokens | first token, s | of a second question, s | tokens/s after it | speedup |")
    print("| --- | --- | --- | --- | --- | --- |")
    for name, own in answers.items():
        same = sum(one.tokens == stock.tokens for one, stock in zip(own, answers["stock"], strict=True))
        first = statistics.median(one.seconds_to_first for one in own)
        again = statistics.median(one.seconds_to_first for one in second_questions[name])
        cells = f"{same} of {len(own)}", f"{first:.2f}", f"{again:.2f}", f"{speed(name):.0f}"
        print(f"| {name} | {' | '.join(cells)} | {speed(name) / speed('stock'):.1f} |")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolVLM-256M-Instruct")
    parser.add_argument("--drafter", default="auto")
    parser.add_argument("--weights", nargs="*", default=["int8"], help="quantized weights that are measured too")
    parser.add_argument("--max-new-tokens", type=int, default=96)
    parser.add_argument("--pictures", type=int, default=12)
    arguments = parser.parse_args()

    processor = AutoProcessor.from_pretrained(arguments.model, do_image_splitting=False)
    stock = AutoModelForImageTextToText.from_pretrained(arguments.model, dtype=torch.float32)
    models: dict[str, Any] = {"stock": stock}
    for weights in (None, *arguments.weights):
        models[f"TiDAR, {weights or 'float32'}"] = TiDARForCausalLM.from_backbone(
            arguments.model, drafter=arguments.drafter, weights=weights, dtype=torch.float32
        )

    def inputs_for(image: Image.Image, question: str) -> Any:
        chat = [{"role": "user", "content": [{"type": "image", "image": image}, {"type": "text", "text": question}]}]
        return processor.apply_chat_template(
            chat, add_generation_prompt=True, tokenize=True, return_dict=True, return_tensors="pt"
        )

    for model in models.values():
        answer(model, inputs_for(Image.new("RGB", (SIDE, SIDE), "gray"), "What is this?"), 8)
    answers: dict[str, list[Answer]] = {name: [] for name in models}
    second_questions: dict[str, list[Answer]] = {name: [] for name in models}
    for index, (image, question) in enumerate(pictures()[: arguments.pictures]):
        for name in list(models)[:: -1 if index % 2 else 1]:
            answers[name].append(answer(models[name], inputs_for(image, question), arguments.max_new_tokens))
            second_questions[name].append(answer(models[name], inputs_for(image, "Which colors are there?"), 1))
    print_table(answers, second_questions)


if __name__ == "__main__":
    main()
