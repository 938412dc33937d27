"""TiDAR for Transformers. Importing this package registers it with the Auto classes."""

from transformers import AutoConfig, AutoModel, AutoModelForCausalLM

from .configuration_tidar import TiDARConfig
from .hub.runners import Runners
from .modeling_tidar import TiDARForCausalLM
from .native.preparation import NativeRunners

__all__ = ["TiDARConfig", "TiDARForCausalLM"]

Runners.make_native = NativeRunners

AutoConfig.register(TiDARConfig.model_type, TiDARConfig, exist_ok=True)
AutoModel.register(TiDARConfig, TiDARForCausalLM, exist_ok=True)
AutoModelForCausalLM.register(TiDARConfig, TiDARForCausalLM, exist_ok=True)
