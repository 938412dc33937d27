"""`TiDARForCausalLM`, as the package exports it."""

from .. import modeling_tidar
from .runners import TunedRunners


class TiDARForCausalLM(modeling_tidar.TiDARForCausalLM):
    """A causal LM that drafts by diffusion and checks its guesses autoregressively, in one forward.

    It adds the native and the compiled runner to the class that checkpoints carry.
    """

    _runners_type = TunedRunners

    @classmethod
    def is_remote_code(cls) -> bool:
        return cls.__module__ != __name__ and super().is_remote_code()

    @property
    def _runners(self) -> TunedRunners:
        return super()._runners  # type: ignore[return-value]
