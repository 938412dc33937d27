"""Has a backbone write prompts, by sampling the user's turn of its chat template."""

import random
import re

from transformers import ContinuousBatchingConfig, GenerationConfig, PreTrainedTokenizerBase

from ...data.batches import stops_of
from ...data.rendering import MARK
from ...modeling_tidar import TiDARForCausalLM
from ..answers import NO_END, SALT, batch_size_on

# Left to itself, a model asks for the same few things. So most prompts get one of these as their start, with a random
# word of the model's vocabulary for each `{}` and a random number for each `#`.
_OPENINGS = (
    "|What|What is the {}|What are the main {}|What would happen if {}|How|How can I {}|How does {}|Why|Why do {}|Which"
    "|Who|When did|Can you|Could you explain {}|Is it|I am|I am planning a {}|I need|I have a {}|My {}|Please|We are {}"
    "|Write|Write a story about {}|Write a poem about {}|Write an email to|Write a short essay on {}|Draft a {}"
    "|Write a blog post about {}|Compose a|Explain|Explain the {}|Describe the {}|Discuss the {}|Give me|List # {}"
    "|Compare {} and {}|Suggest|Create a plan for {}|Design a {}|Tell me about {}|Help me|Provide|Evaluate the {}"
    '|Summarize this text: "The {}|Rewrite this sentence: "{}|Correct the grammar: "The {}|Translate|Extract the {}'
    '|Classify this review: "The {}|Imagine|Pretend that you are a {}|You are a {}|Act as|Suppose {}|Here is|Given|In'
    "|A shop sells # {}|There are # {}|Anna has #|If # {}|A farmer|It takes # minutes to|Find the|Solve|Calculate the"
    "|Write a Python function that|Write a Python function to {}|Write a program that {}|Implement a function that"
    "|Write a JavaScript function|Write a SQL query|Fix this code:\n```python\ndef {}"
    "|Finish this function:\n\ndef {}_|Finish this function:\n\n```python\ndef get_{}(|What does this code do?\n```"
)
# The most tokens that the model adds to an opening.
_LONGEST = 64


class PromptWriter:
    """Writes prompts of about `room` tokens at most. Without a chat template they are the starts of plain texts."""

    def __init__(self, model: TiDARForCausalLM, tokenizer: PreTrainedTokenizerBase, room: int) -> None:
        self.model, self.tokenizer, self.longest = model, tokenizer, max(1, min(_LONGEST, room // 3))
        texts = tokenizer.batch_decode([[token] for token in range(len(tokenizer))])
        self.words = [text.strip() for text in texts if re.fullmatch(" ?[a-z]{6,}", text)]
        # Where a tokenizer shows it, a word with a space in front is a whole one.
        self.words = [text.strip() for text in texts if re.fullmatch(" [a-z]{6,}", text)] or self.words or ["water"]
        self.before, self.stops = "", stops_of(model) | {tokenizer.eos_token_id} - {None}
        if tokenizer.chat_template:
            chat = [{"role": "user", "content": MARK}]
            turn = str(tokenizer.apply_chat_template(chat, tokenize=False, enable_thinking=False))
            self.before, _, after = turn.rpartition(MARK)
            closing = tokenizer(after.strip(), add_special_tokens=False)["input_ids"][:1]
            self.stops |= tokenizer.added_tokens_decoder.keys() & closing

    def _opening(self, draw: random.Random) -> str:
        def fill(gap: re.Match[str]) -> str:
            return draw.choice(self.words) if gap[0] == "{}" else str(draw.randint(2, 40))

        return re.sub("{}|#", fill, draw.choice(_OPENINGS.split("|"))) or ("" if self.before else "The")

    def write(self, count: int, seed: int) -> list[str]:
        """Returns up to `count` prompts."""
        draw, tokenizer = random.Random(seed), self.tokenizer
        openings = [self._opening(draw) for _ in range(count)]
        starts = tokenizer([self.before + text for text in openings], add_special_tokens=not self.before)["input_ids"]
        sampling = {"do_sample": True, "temperature": 0.8, "top_k": 50, "drafting": "off", "cache_salt": SALT}
        config = GenerationConfig(max_new_tokens=self.longest, eos_token_id=sorted(self.stops) or NO_END, **sampling)
        batching = ContinuousBatchingConfig(seed=seed, max_requests_per_batch=batch_size_on(self.model.device))
        results = self.model.generate_batch(starts, config, batching).values()
        self.model.runtime.prefixes.clear()  # Training needs the memory.
        prompts = []
        for opening, start, result in zip(openings, starts, results, strict=True):
            # Decoded alone, the first new token may lose its space.
            tokens = [token for token in result.generated_tokens if token not in self.stops]
            both = [start[-1:], start[-1:] + tokens]
            head, whole = tokenizer.batch_decode(both, skip_special_tokens=True, clean_up_tokenization_spaces=False)
            text = opening + whole.removeprefix(head)
            if len(tokens) == self.longest and (sentences := re.match(r".*[.?!:\n](?=\s)", text, re.DOTALL)):
                text = sentences[0]
            prompts.append(text.strip())
        return list(filter(None, prompts))
