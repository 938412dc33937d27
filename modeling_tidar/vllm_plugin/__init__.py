"""Drafts inside vLLM. Only vLLM imports this, through the entry point `vllm.general_plugins`."""

import logging


def register() -> None:
    try:
        from vllm.v1.worker.gpu.spec_decode.speculator_config import register_speculative_method
    except ImportError:
        logging.getLogger(__name__).warning('This vLLM takes no speculative method "tidar". That needs vLLM 0.36.')
    else:
        register_speculative_method("tidar", f"{__name__}.method.TiDARMethod")
