"""Times a training step of a frozen drafter, with and without its two savings, in turn. Prints mask slots a second."""

import argparse
import statistics
import time

import torch

from modeling_tidar import TiDARForCausalLM

ROWS, PROMPT, ANSWER, ANCHORS, BLOCK_SIZE = 3, 80, 140, 40, 4


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--backbone", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--dtype", default="bfloat16")
    parser.add_argument("--repeats", type=int, default=5)
    args = parser.parse_args()
    torch.set_flush_denormal(True)
    settings = {"freeze_backbone": True, "block_size": BLOCK_SIZE, "num_anchors": ANCHORS, "dtype": args.dtype}
    model = TiDARForCausalLM.from_backbone(args.backbone, **settings).train()
    model.drafter.float()
    ids = torch.randint(model.config.vocab_size, (ROWS, PROMPT + ANSWER))
    labels = ids.masked_fill(torch.arange(PROMPT + ANSWER) < PROMPT, -100)
    ways = {"gradients through tokens, all logits": False, "gradients through masks, logits at labels": True}
    seconds: dict[str, list[float]] = {way: [] for way in ways}
    for _ in range(1 + args.repeats):
        for way, saves in ways.items():
            model.config.loss_chunk_size = 1024 if saves else None
            start = time.perf_counter()
            # Embeddings that ask for a gradient send tokens and masks through one pass, as a trained backbone does.
            embeds = model.get_input_embeddings()(ids).requires_grad_(not saves)
            model(inputs_embeds=embeds, labels=labels).loss.backward()
            seconds[way].append(time.perf_counter() - start)
    for way, times in seconds.items():
        print(f"{way}: {ROWS * ANCHORS * BLOCK_SIZE / statistics.median(times[1:]):.0f} mask slots a second")


if __name__ == "__main__":
    main()
