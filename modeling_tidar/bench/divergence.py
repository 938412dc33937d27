"""How far each precision's probabilities are from those of the stock model in float32."""

import torch
from torch import Tensor
from tqdm.auto import tqdm
from transformers import LogitsProcessorList

from ..data.batches import left_padded
from .engines import generate_answers
from .lineup import Entry, Lineup
from .measure import Table


def compare(logits: Tensor, reference: Tensor) -> Tensor:
    """Returns (2, tokens): KL(reference || logits) in nats, and whether both have the same likeliest token."""
    found, expected = (side.cpu().double().log_softmax(-1) for side in (logits, reference))
    divergences = (expected.exp() * (expected - found)).sum(-1)
    return torch.stack([divergences, (found.argmax(-1) == expected.argmax(-1)).double()])


@torch.no_grad()
def divergences(lineup: Lineup) -> Table:
    """Compares TiDAR in each precision, and llama.cpp on each file, at each token of the greedy float32 answers."""
    greedy = {"do_sample": False, "num_beams": 1, "beta": 1.0, "runner": lineup.drafting.get("runner")}

    def logits(entry: Entry, prompt: list[int], answer: list[int]) -> Tensor:
        """Makes an engine decode `answer`, and returns the (tokens, vocabulary) logits that it gave on the way."""
        if entry.way == "llama.cpp":
            return torch.from_numpy(lineup.llama_process.call(lineup.llama(entry.precision).logits, prompt, answer))

        def force(ids: Tensor, scores: Tensor) -> Tensor:
            forced = torch.full_like(scores, -torch.inf)
            forced[:, answer[min(ids.shape[1] - len(prompt), len(answer) - 1)]] = 0
            return forced

        model = lineup.model(entry.precision)
        inputs = left_padded([prompt], model.device) | greedy | {"logits_processor": LogitsProcessorList([force])}
        output = model.generate(**inputs, max_new_tokens=len(answer), output_logits=True, return_dict_in_generate=True)
        return torch.cat(output.logits)

    exact, entries, parts = lineup.model("float32"), lineup.entries(["tidar", "llama.cpp"]), []
    for prompt in tqdm(lineup.prompts, desc="Comparing with float32", unit="prompt"):
        answer = generate_answers(exact, greedy, [prompt], lineup.max_new_tokens).tokens[0]
        ids = torch.tensor([prompt + answer[:-1]], device=exact.device)
        reference = exact.backbone(ids, use_cache=False).logits[0, len(prompt) - 1 :]
        parts.append(torch.stack([compare(logits(entry, prompt, answer), reference) for entry in entries]))
    return {
        entry.name: {
            "description": entry.description,
            "mean_kl": float(divergence.mean()),
            "kl_99th_percentile": float(divergence.quantile(0.99)),
            "same_top_token": float(is_same.mean()),
            "tokens": len(divergence),
        }
        for entry, (divergence, is_same) in zip(entries, torch.cat(parts, dim=-1), strict=True)
    }
