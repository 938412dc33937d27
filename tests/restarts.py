"""A service with a folder of prefixes that can be started again, and whose answers are held to cold ones."""

import torch
from tiny import make_tokenizer

from modeling_tidar.chat.answer import Answer
from modeling_tidar.chat.sampling import Sampling
from modeling_tidar.chat.service import Service
from modeling_tidar.engine.prefix_cache.privacy import Privacy
from modeling_tidar.generation.prefixes.folder import PrefixFolder


def finish(service, answers):
    service.submit(answers)
    ended = 0
    while ended < len(answers):
        for answer, delta in service.step():
            assert delta.error is None, delta.error
            ended += 1
            answer.values = [logprob.top for logprob in delta.logprobs]
    return answers


class Restarts:
    def __init__(self, model, path, **options):
        self.model, self.path, self.max_bytes, self.said = model, path, 1e9, []
        self._options = {"max_rows": 3, "cache_bytes": 1e9} | options

    def _service(self, **options):
        service = Service(self.model, make_tokenizer(), **options)
        service.rules.end_tokens = set()
        return service

    def restart(self):
        self.folder = PrefixFolder(self.path, self.max_bytes, self.said.append)
        self.service = self._service(cache_folder=self.folder, **self._options)
        self._cold = self._service(max_rows=1, cache_bytes=0)

    def write(self, prompts, privacy=None, count=5):
        """Returns the answers, once their log-probabilities have proved to be those of cold ones, to the bit."""

        def answers(service):
            sampling = Sampling(count, 1.0, seed=0, logprobs=3)
            return [
                Answer(service.rules, prompt, sampling, streams=False, privacy=privacy or Privacy())
                for prompt in prompts
            ]

        with torch.no_grad():
            found, expected = finish(self.service, answers(self.service)), finish(self._cold, answers(self._cold))
        for answer, cold in zip(found, expected, strict=True):
            assert cold.cached == 0 and len(cold.values) == count
            assert (answer.tokens, answer.values) == (cold.tokens, cold.values), (len(answer.prompt), answer.cached)
        return found

    def answer(self, prompt, privacy=None):
        """Answers one prompt after a restart."""
        self.restart()
        (answer,) = self.write([prompt], privacy)
        self.folder.wait()
        return answer

    @property
    def files(self):
        return set(self.path.iterdir())

    @property
    def size(self):
        return sum(file.stat().st_size for file in self.files)
