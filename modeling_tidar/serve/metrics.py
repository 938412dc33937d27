"""What `/metrics` reports."""

from collections.abc import Callable

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, ProcessCollector
from prometheus_client.core import CounterMetricFamily

from ..chat.answer import Answer
from ..chat.service import Service

_TOKENS = {
    "prompt": "Tokens of prompts.",
    "cached": "Tokens of prompts that came from the cache.",
    "generated": "Tokens of answers.",
    "accepted": "Guesses that were accepted.",
    "rejected": "Guesses that were checked and rejected.",
}


class Metrics:
    """Counts answers, or choices, as they end. `open_choices` returns how many are running or waiting."""

    def __init__(self, service: Service, open_choices: Callable[[], int]) -> None:
        self.registry = registry = CollectorRegistry()
        self._service, self._generated, self._steps = service, 0, 0
        self._ended = Counter("tidar_choices", "Choices that have ended.", ["reason"], registry=registry)
        self._tokens = {
            name: Counter(f"tidar_{name}_tokens", help, registry=registry) for name, help in _TOKENS.items()
        }
        self._wait = Histogram("tidar_first_token_seconds", "The time to a choice's first token.", registry=registry)
        gauges: dict[str, tuple[str, Callable[[], float]]] = {
            "tokens_per_forward": ("Tokens a forward, for each choice.", lambda: self._generated / max(1, self._steps)),
            "running_choices": ("Choices that have a row.", lambda: service.running),
            "waiting_choices": ("Choices that wait for a row.", lambda: max(0, open_choices() - service.running)),
            "cache_bytes": ("Memory of the cached prefixes.", lambda: service.prefixes.size),
        }
        for name, (help, read) in gauges.items():
            Gauge(f"tidar_{name}", help, registry=registry).set_function(read)
        ProcessCollector(registry=registry)
        registry.register(self)

    def collect(self) -> list[CounterMetricFamily]:
        return [CounterMetricFamily("tidar_forwards", "Forwards of the model.", self._service.forwards)]

    def count(self, answer: Answer, reason: str) -> None:
        self._ended.labels(reason).inc()
        if not answer.steps:
            return
        generated, rejected = len(answer.tokens), answer.guesses - answer.accepted
        counts = len(answer.prompt), answer.cached, generated, answer.accepted, rejected
        for counter, count in zip(self._tokens.values(), counts, strict=True):
            counter.inc(max(0, count))  # A cancelled answer may be in the middle of a step.
        self._generated, self._steps = self._generated + generated, self._steps + answer.steps
        self._wait.observe(answer.seconds_to_first_token)
