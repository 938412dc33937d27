"""What vLLM's scheduler needs to know of the method "tidar", and what it cannot go with."""

import logging

from vllm.config import SpeculativeConfig, VllmConfig
from vllm.v1.worker.gpu.spec_decode.speculator_config import SpeculatorConfig

from ..checkpoints.downloads import revision_and_subfolder
from ..checkpoints.drafter_files import DRAFTER_SUBFOLDER, DrafterFiles, check_sizes, find_drafter

logger = logging.getLogger(__name__)
# Among the options, `configure` leaves this for the other processes, which then need not read the drafter's config.
_SLOTS = "slots"
_TESTED = ("gpt2", "llama", "mistral", "phi3", "qwen2", "qwen3")


def drafter_of(spec: SpeculativeConfig) -> DrafterFiles:
    location = revision_and_subfolder({"revision": spec.revision, **(spec.speculator_options or {})})
    return find_drafter(spec.model, spec.target_model_config.hf_text_config.to_dict(), **location)


class TiDARMethod(SpeculatorConfig):
    """`model` and `revision` name the drafter, and `speculator_options` may give its `subfolder`."""

    speculator_class = f"{__package__}.speculator.TiDARSpeculator"
    supported_options = frozenset({"speculator_options"})
    parallel_drafting = True

    @classmethod
    def default_model(cls, spec: SpeculativeConfig) -> str:
        return spec.get_subfolder_checkpoint(DRAFTER_SUBFOLDER, required=False) or "bundled"

    @classmethod
    def configure(cls, spec: SpeculativeConfig) -> None:
        super().configure(spec)
        if unknown := sorted({*(spec.speculator_options or ())} - {"subfolder", _SLOTS}):
            raise ValueError(f"The method 'tidar' has no option {unknown[0]!r}. Its only option is 'subfolder'.")
        spec.model = spec.model or cls.default_model(spec)
        backbone = spec.target_model_config.hf_text_config
        drafter = drafter_of(spec).config
        check_sizes(spec.model, drafter, backbone)
        if backbone.model_type not in _TESTED:
            logger.warning("The method 'tidar' is untested for %r. Watch the acceptance rate.", backbone.model_type)
        spec.speculator_options = {**(spec.speculator_options or {}), _SLOTS: 1 + drafter.block_size}
        most = drafter.block_size + drafter.head_reach
        spec.num_speculative_tokens = spec.num_speculative_tokens or most
        if spec.num_speculative_tokens > most:
            raise ValueError(f"num_speculative_tokens is {spec.num_speculative_tokens}. The drafter guesses {most}.")

    @property
    def num_lookahead_tokens(self) -> int:
        """The slots of a request in the drafting pass: its root, and a block."""
        return self.spec_config.speculator_options[_SLOTS]

    def max_num_draft_seqs(self, max_num_batched_tokens: int) -> int:
        return max_num_batched_tokens // self.num_lookahead_tokens


def check_setup(config: VllmConfig) -> None:
    parallel = config.parallel_config
    obstacles = {
        "pipeline parallelism": parallel.pipeline_parallel_size > 1,
        "data parallelism for a mixture of experts": parallel.data_parallel_size > 1,
        "context parallelism": max(parallel.decode_context_parallel_size, parallel.prefill_context_parallel_size) > 1,
        "LoRA adapters": config.lora_config is not None,
        "recurrent layers": config.model_config.is_hybrid or config.model_config.is_attention_free,
        "a multimodal model": config.model_config.is_multimodal_model,
    }
    for name, is_there in obstacles.items():
        if is_there:
            raise ValueError(f"The method 'tidar' cannot go with {name}.")
