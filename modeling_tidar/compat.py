"""What differs between the versions of Transformers that we support."""

import inspect

from transformers import LlamaModel

# The name of the cache, as an argument and in outputs: `past_key_values` in 5.17, `cache` in 5.27.
CACHE = "cache" if "cache" in inspect.signature(LlamaModel.forward).parameters else "past_key_values"
