"""Prepares the runners of a draft model's own network."""

import contextlib
import functools

import torch

from ..draft_models.base import Network, PreparedNetwork, plain_products
from ..drafting.costs import Costs
from ..runners.eval_mode import in_eval_mode
from ..runners.interface import Runner
from ..runners.measure import measure_costs
from ..runners.native.preparation import NativeRunners
from ..runners.native.products import NativeProducts


class DraftRunners:
    """What has been prepared for one draft model. Threads may share it.

    Attributes:
        native: Makes its native runners.
    """

    def __init__(self) -> None:
        self.native = NativeRunners(only_guesses=True)
        self._products = NativeProducts()
        self._costs: dict[tuple[object, ...], Costs] = {}

    def new(self, network: Network) -> PreparedNetwork:
        """Returns a runner without rows, with its costs. The first call quantizes and measures."""
        runner = self._runner(network)
        device = network.parts.backbone.device
        key = runner.name, network.weights, device, torch.get_num_threads()
        if key not in self._costs:
            with in_eval_mode(network.parts.whole):
                self._costs[key] = measure_costs(functools.partial(self._runner, network), device, 4, 2.0)
        if runner.name != "native":
            return PreparedNetwork(runner, self._costs[key], plain_products)
        return PreparedNetwork(runner, self._costs[key], self._products.for_thread(network.weights and "int8"))

    def _runner(self, network: Network) -> Runner:
        if network.is_tuned:
            with contextlib.suppress(NotImplementedError):
                return self.native.new(network.parts, network.weights)
        return network.reference_runner(network.parts)
