"""TiDAR for Transformers. Importing this package registers it with the Auto classes."""

from transformers import AutoConfig, AutoModel, AutoModelForCausalLM, AutoModelForImageTextToText

from .configuration_tidar import TiDARConfig
from .internals import warn_of_lost_overrides
from .modeling_tidar import TiDARForCausalLM

__all__ = ["TiDARConfig", "TiDARForCausalLM"]

warn_of_lost_overrides()
AutoConfig.register(TiDARConfig.model_type, TiDARConfig, exist_ok=True)
AutoModel.register(TiDARConfig, TiDARForCausalLM, exist_ok=True)
AutoModelForCausalLM.register(TiDARConfig, TiDARForCausalLM, exist_ok=True)
AutoModelForImageTextToText.register(TiDARConfig, TiDARForCausalLM, exist_ok=True)
