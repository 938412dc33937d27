"""`Tower`: Transformers' own modules that turn an image into embeddings, loaded when the first one comes."""

import copy
import functools
import json
import threading
import uuid
from collections.abc import Mapping
from typing import Any

import torch
import transformers
from torch import Tensor, nn
from transformers import MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING, AutoConfig, PreTrainedConfig, PreTrainedModel

from ..backbone.adapter import Backbone
from ..backbone.decoder_inputs import decoder_inputs, stopping_at_decoder
from ..backbone.view import View
from ..internals import edits_of
from .digests import digest_of
from .families import FAMILIES, Image
from .products import fastest_products
from .weights import TowerWeights, stored_name

_NOT_SETTINGS = ("_name_or_path", "quantization_config", "auto_map", "text_config", "transformers_version")
_SAMPLES = 16


def tower_settings(config_dict: Mapping[str, Any]) -> dict[str, Any]:
    """Returns what the config of a vision-language model says beside its language model and its audio."""
    settings = {name: copy.deepcopy(value) for name, value in config_dict.items() if name not in _NOT_SETTINGS}
    settings.get("vision_config", {}).pop("_name_or_path", None)
    if "audio_config" in settings:
        settings["audio_config"] = None
    return settings


class Tower:
    """A vision-language model without its language model.

    It is no module of the TiDAR model, so nothing trains, quantizes, shards or moves it. It takes the backbone's dtype
    and device when it runs.

    Attributes:
        settings: What `tower_settings` gives.
        weights: Those of the tower and the projector.
        family: How its processor packs images.
        processor_sources: Where the files of its processor may be: each a `name`, and any `revision` and `subfolder`.
        last_saved_in: The folder of the latest save, which may have them too.
    """

    def __init__(
        self, settings: dict[str, Any], weights: TowerWeights, processor_sources: list[dict[str, str]]
    ) -> None:
        self.settings = settings
        self.weights = weights
        self.family = FAMILIES[settings["model_type"]]
        self.processor_sources = list(processor_sources)
        self.last_saved_in: str | None = None
        self._last_edit: uuid.UUID | None = None  # Stands for weights that are no longer the stored ones.
        self._last_seen: object = None
        self._lock = threading.RLock()
        self._config: PreTrainedConfig | None = None
        self._empty: Any = None  # The stock model on the meta device.
        self._parts: dict[str, nn.Module] = {}
        self._loaded_for: tuple[torch.dtype, torch.device] | None = None

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.settings, self.weights, self.processor_sources)

    @property
    def is_loaded(self) -> bool:
        return bool(self._parts)

    def config(self, backbone: Backbone) -> Any:
        """Returns the config of the whole stock model."""
        if self._config is None:
            settings = copy.deepcopy(self.settings)
            text_config = type(backbone.config).from_dict(backbone.config.to_dict())
            self._config = AutoConfig.for_model(**settings, text_config=text_config)
        return self._config

    def version(self, backbone: Backbone) -> bytes:
        """Returns what changes whenever the same image may get other embeddings. It keeps no weight in memory.

        It is the same in each process, unless the loaded modules were edited.
        """
        settings = json.dumps(self.settings, sort_keys=True, default=str)
        with self._lock:
            self._notice_edits()
            state = self.weights.digest, self._last_edit
        return repr((state, settings, transformers.__version__, backbone.stock.dtype, backbone.device)).encode()

    def _notice_edits(self) -> None:
        if self._parts and (seen := self._glance()) != self._last_seen:
            self._last_edit = uuid.uuid4()
            self._last_seen = seen

    def _glance(self) -> object:
        """Returns each weight's count of edits and a few of its values, which can miss a small edit through `.data`."""
        weights = [weight for part in self._parts.values() for weight in part.parameters()]
        samples = [weight.detach().flatten()[:: weight.numel() // _SAMPLES | 1] for weight in weights]
        return list(map(edits_of, weights)), digest_of([("samples", torch.cat(samples))])

    def why_unfit(self, backbone: Backbone) -> str | None:
        """Returns what is wrong with the weights, if anything. It reads none of them."""
        for key, tensor in self._empty_model(backbone).state_dict().items():
            name = stored_name(key, self.family)
            if name and (reason := self.weights.why_unfit(name, tuple(tensor.shape))):
                return reason
        return None

    def stock_model(self, backbone: Backbone, with_tower: bool = True) -> Any:
        """Returns a new stock vision-language model, made of the backbone's own modules.

        A model that is going to get no pixels can go without the tower, which then stays unloaded.
        """
        empty = self._empty_model(backbone)
        names = {module: name for name, module in empty.named_modules()}
        view = View(empty)
        view.put(names[empty.get_decoder()], backbone.decoder)
        view.put(names[empty.get_output_embeddings()], backbone.output_layer)
        for name in self.family.parts:
            view.put(f"{names[empty.base_model]}.{name}", self._loaded(backbone)[name] if with_tower else nn.Identity())
        config = copy.copy(empty.config)
        config.text_config = backbone.config
        for model in (view.root, view.module(names[empty.base_model])):
            vars(model)["config"] = config
        return view.root

    @torch.no_grad()
    def embed(self, backbone: Backbone, image: Image) -> Tensor:
        """Returns the (tokens, width) embeddings that the stock model would hand its language model for an image."""
        stock = self.stock_model(stopping_at_decoder(backbone))
        ids = torch.full((1, image.num_tokens), stock.config.image_token_id, device=backbone.device)
        positions = torch.arange(image.num_tokens, device=backbone.device)[None]
        inputs = {name: tensor.to(backbone.device) for name, tensor in image.inputs.items()}
        forward = functools.partial(stock, input_ids=ids, position_ids=positions, use_cache=False, **inputs)
        # A caller's autocast would make the embeddings differ from one call to the next.
        with torch.autocast(backbone.device.type, enabled=False), fastest_products(backbone.device):
            return decoder_inputs(forward)["inputs_embeds"][0]

    def _empty_model(self, backbone: Backbone) -> Any:
        with self._lock:
            if self._empty is None:
                self._empty = self._new_empty_model(backbone)
            return self._empty

    def _new_empty_model(self, backbone: Backbone) -> Any:
        config = copy.deepcopy(self.config(backbone))
        model_class: Any = MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING[type(config)]
        with torch.device("meta"):
            return model_class(config).eval().requires_grad_(False)

    def _loaded(self, backbone: Backbone) -> dict[str, nn.Module]:
        """Returns the tower and the projector by name, in the backbone's dtype and on its device."""
        target = backbone.stock.dtype, backbone.device
        with self._lock, torch.inference_mode(False), torch.no_grad():
            if self._loaded_for != target:
                self._notice_edits()
                self._parts = {}
                self._loaded_for = None
                base = self._empty_model(backbone).base_model
                self._parts = {name: self._filled(name, getattr(base, name), *target) for name in self.family.parts}
                self._loaded_for = target
                self._last_seen = self._glance()
            return self._parts

    def _filled(self, name: str, empty: nn.Module, dtype: torch.dtype, device: torch.device) -> nn.Module:
        """Returns a copy of a module on the meta device, with its weights."""
        part = copy.deepcopy(empty)
        for module in part.modules():
            for key, buffer in list(module.named_buffers(recurse=False)):
                setattr(module, key, torch.empty_like(buffer, device="cpu"))
        if isinstance(part, PreTrainedModel):
            part.initialize_weights()  # It computes the buffers that no file holds, such as rotary frequencies.
        names = {key: stored_name(f"{name}.{key}", self.family) or "" for key in part.state_dict()}
        part.load_state_dict({key: self.weights.read(names[key]).to(device, dtype) for key in names}, assign=True)
        return part.to(device)
