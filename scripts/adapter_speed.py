"""Times an unmerged LoRA against the merged model, and `GRPOTrainer`'s rollouts against the stock model's.

The two sides of each comparison take turns: at each prompt, and at each step of training. Needs PEFT and TRL.
"""

import argparse
import json
import multiprocessing
import tempfile
import time
import warnings
from collections.abc import Callable
from multiprocessing.connection import Connection
from typing import Any

import torch
from datasets import Dataset
from peft import LoraConfig, PeftModel, get_peft_model
from transformers import AutoModelForCausalLM, AutoTokenizer, PrinterCallback, TrainerCallback
from trl import GRPOConfig, GRPOTrainer

from modeling_tidar import TiDARForCausalLM
from modeling_tidar.bench.machine import describe_machine
from modeling_tidar.bench.prompts import default_prompts
from modeling_tidar.data.prompts import encode_prompt

PRECISIONS = ("float32", "bfloat16", "int8", "int4")
# The spread of `lora_B`'s random values. It changes the text, and leaves it fluent.
_UP_SPREAD = 0.01


def lora_config() -> LoraConfig:
    return LoraConfig(task_type="CAUSAL_LM", target_modules="all-linear", r=16, lora_alpha=32)


def clock_of(args: argparse.Namespace) -> Callable[[], float]:
    return time.process_time if args.cpu_time else time.perf_counter


def save_random_lora(name: str, folder: str) -> Any:
    """Returns the stock model, in float32, with the LoRA that it has saved."""
    torch.manual_seed(0)
    stock = get_peft_model(AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32), lora_config())
    for key, weight in stock.named_parameters():
        if "lora_B" in key:
            torch.nn.init.normal_(weight, std=_UP_SPREAD)
    stock.save_pretrained(folder)
    return stock.eval()


def load_with_lora(name: str, folder: str, precision: str, merges: bool) -> Any:
    dtype = torch.float32 if precision == "float32" else torch.bfloat16
    model: Any = PeftModel.from_pretrained(TiDARForCausalLM.from_backbone(name, drafter="bundled", dtype=dtype), folder)
    if merges:
        model = model.merge_and_unload()
    model.optimize_for_generation(precision if precision.startswith("int") else None)
    return model


def compare_loras(args: argparse.Namespace, folder: str) -> None:
    tokenizer, clock = AutoTokenizer.from_pretrained(args.lora_model), clock_of(args)
    prompts = [torch.tensor([encode_prompt(tokenizer, text)]) for _, text in default_prompts()[::2][: args.prompts]]
    options = {"max_new_tokens": args.max_new_tokens, "do_sample": False}
    stock = save_random_lora(args.lora_model, folder)
    print(f"\n{args.lora_model}, a rank-16 LoRA, {len(prompts)} prompts, up to {args.max_new_tokens} new tokens\n")
    print("| precision | merged, tokens/s | unmerged, tokens/s | ratio | answers with PEFT's tokens |")
    print("| --- | --- | --- | --- | --- |")
    for precision in args.precisions:
        models = {merges: load_with_lora(args.lora_model, folder, precision, merges) for merges in (True, False)}
        seconds, tokens, same = dict.fromkeys(models, 0.0), dict.fromkeys(models, 0), 0
        for index, prompt in enumerate(prompts):
            inputs = {"input_ids": prompt, "attention_mask": torch.ones_like(prompt)} | options
            answers = {}
            for merges in sorted(models, reverse=index % 2 == 1):
                start = clock()
                answers[merges] = models[merges].generate(**inputs, runner="native")
                seconds[merges] += clock() - start
                tokens[merges] += answers[merges].shape[1] - prompt.shape[1]
            if precision == "float32":
                same += torch.equal(answers[False], stock.generate(**inputs))
        merged, unmerged = (tokens[merges] / seconds[merges] for merges in (True, False))
        matches = f"{same} of {len(prompts)}" if precision == "float32" else ""
        print(f"| {precision} | {merged:.1f} | {unmerged:.1f} | {unmerged / merged:.2f} | {matches} |", flush=True)


class Rollouts(TrainerCallback):
    """Times a model's `generate`. Each step waits for its turn, and reports its rollouts' seconds and tokens."""

    def __init__(self, model: Any, end: int, turns: Connection, clock: Callable[[], float]) -> None:
        self._generate, self._end, self._turns, self._clock = model.generate, end, turns, clock
        self._report = 0.0, 0
        model.generate = self.generate

    def generate(self, **inputs: Any) -> torch.Tensor:
        start = self._clock()
        output = self._generate(**inputs)
        seconds = self._clock() - start
        has_ended = (output[:, inputs["input_ids"].shape[1] :] == self._end).cumsum(1) > 0
        self._report = seconds, int((~has_ended).sum() + has_ended[:, -1].sum())
        return output

    def on_train_begin(self, *_: Any, **__: Any) -> None:
        self._turns.send("ready")

    def on_step_begin(self, *_: Any, **__: Any) -> None:
        self._turns.recv()

    def on_step_end(self, *_: Any, **__: Any) -> None:
        self._turns.send(self._report)


class QuickTrainer(GRPOTrainer):
    """Learns from one answer of each step. The weights still change, and the part that is not timed is short."""

    def compute_loss(self, model: Any, inputs: dict[str, Any], *args: Any, **kwargs: Any) -> Any:
        best = inputs["advantages"].argmax()[None]
        rows = {name: value for name, value in inputs.items() if isinstance(value, torch.Tensor) and value.ndim}
        return super().compute_loss(model, inputs | {name: rows[name][best] for name in rows}, *args, **kwargs)


def repetition(completion_ids: list[list[int]], **_: Any) -> list[float | None]:
    """A reward that differs between answers, so that each step changes the weights."""
    return [-float(len(set(ids))) for ids in completion_ids]


def train(args: argparse.Namespace, folder: str, is_stock: bool, turns: Connection) -> None:
    """Trains without a LoRA and then with one. Given a name, `GRPOTrainer` too loads the model in float32."""
    warnings.filterwarnings("ignore", "The trainer tagged")
    tokenizer = AutoTokenizer.from_pretrained(args.grpo_model)
    rows = [{"prompt": [{"role": "user", "content": text}]} for _, text in default_prompts()]
    model: Any
    for lora in (None, lora_config()):
        if is_stock:
            model = AutoModelForCausalLM.from_pretrained(args.grpo_model, dtype=torch.float32)
        else:
            model = TiDARForCausalLM.from_backbone(
                args.grpo_model, drafter="bundled", dtype=torch.float32, freeze_backbone=False
            )
        settings = {"max_steps": args.steps, "max_completion_length": args.max_new_tokens}
        trainer = QuickTrainer(
            model,
            repetition,
            GRPOConfig(folder, use_cpu=True, save_strategy="no", disable_tqdm=True, **settings),
            train_dataset=Dataset.from_list(rows),
            processing_class=tokenizer,
            peft_config=lora,
            callbacks=[Rollouts(model, tokenizer.eos_token_id, turns, clock_of(args))],
        )
        trainer.remove_callback(PrinterCallback)
        trainer.train()


def compare_rollouts(args: argparse.Namespace, folder: str) -> None:
    """Each side has a process of its own, since trainers share global state."""
    context, sides = multiprocessing.get_context("spawn"), []
    for is_stock in (True, False):
        ours, theirs = context.Pipe()
        context.Process(target=train, args=(args, folder, is_stock, theirs), daemon=True).start()
        theirs.close()
        sides.append(ours)
    print(f"\n{args.grpo_model}, {args.steps} steps of GRPO, 8 answers each, up to {args.max_new_tokens} new tokens\n")
    print("| training | stock, s | TiDAR, s | of that, its first call | ratio | tokens of stock | tokens of TiDAR |")
    print("| --- | --- | --- | --- | --- | --- | --- |")
    for training in ("all weights", "a rank-16 LoRA"):
        for side in sides:
            side.recv()
        reports: list[list[tuple[float, int]]] = [[], []]
        for _ in range(args.steps):
            for side, steps in zip(sides, reports, strict=True):
                side.send("go")
                steps.append(side.recv())
        (stock, stock_tokens), (tidar, tidar_tokens) = (map(sum, zip(*steps, strict=True)) for steps in reports)
        times = f"{stock:.1f} | {tidar:.1f} | {reports[1][0][0]:.1f} | {tidar / stock:.2f}"
        print(f"| {training} | {times} | {stock_tokens} | {tidar_tokens} |", flush=True)
    for process in multiprocessing.active_children():
        process.join()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", choices=("lora", "grpo"))
    parser.add_argument("--lora-model", default="HuggingFaceTB/SmolLM2-360M-Instruct")
    parser.add_argument("--grpo-model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--precisions", nargs="+", choices=PRECISIONS, default=PRECISIONS[:3])
    parser.add_argument("--prompts", type=int, default=12)
    parser.add_argument("--steps", type=int, default=10)
    parser.add_argument("--max-new-tokens", type=int, default=48)
    parser.add_argument("--cpu-time", action="store_true", help="for a busy machine, with OMP_NUM_THREADS=1")
    args = parser.parse_args()
    print(json.dumps(describe_machine()))
    with tempfile.TemporaryDirectory() as folder:
        if args.only != "grpo":
            compare_loras(args, folder)
        if args.only != "lora":
            compare_rollouts(args, folder)


if __name__ == "__main__":
    main()
