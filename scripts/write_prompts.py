"""Has a chat model write prompts, by sampling the user's turn of its own chat template. Prints JSON Lines."""

import argparse
import json

import torch
from tqdm.auto import tqdm
from transformers import AutoTokenizer

from modeling_tidar import TiDARForCausalLM

# Left to itself, a model asks for the same few things. Most prompts get one of these as their start.
OPENINGS = [
    *("", "", "", "What", "How", "Why", "Which", "Who", "When", "Can you", "Could you", "Is it", "I am", "I need"),
    *("I have", "My", "Please", "Write", "Explain", "Describe", "Give", "List", "Compare", "Suggest", "Create"),
    *("Tell me", "Help me", "Summarize", "Rewrite", "Translate", "Imagine", "You are", "Here is", "Given", "Plan"),
    "In",
]
BATCH_SIZE, LONGEST = 64, 72


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("count", type=int, help="how many different prompts to write")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args()
    torch.manual_seed(args.seed)
    tokenizer = AutoTokenizer.from_pretrained(args.model, padding_side="left")
    model = TiDARForCausalLM.from_backbone(args.model).optimize_for_generation()
    turn = str(tokenizer.apply_chat_template([{"role": "user", "content": "PROMPT"}], tokenize=False))
    before_prompt = turn.rpartition("PROMPT")[0]
    written: set[str] = set()
    with tqdm(total=args.count, unit="prompt") as bar:
        while len(written) < args.count:
            openings = [OPENINGS[index] for index in torch.randint(len(OPENINGS), (BATCH_SIZE,))]
            starts = [before_prompt + opening for opening in openings]
            inputs = tokenizer(starts, add_special_tokens=False, padding=True, return_tensors="pt")
            rows = model.generate(**inputs, max_new_tokens=LONGEST, do_sample=True, top_k=100, drafting="off")
            for opening, row in zip(openings, rows[:, inputs["input_ids"].shape[1] :], strict=True):
                prompt = (opening + str(tokenizer.decode(row, skip_special_tokens=True))).strip()
                is_whole = tokenizer.eos_token_id in row and len(prompt.split()) > 3
                if is_whole and prompt not in written and len(written) < args.count:
                    written.add(prompt)
                    print(json.dumps({"prompt": prompt, "category": "chat"}), flush=True)
                    bar.update()


if __name__ == "__main__":
    main()
