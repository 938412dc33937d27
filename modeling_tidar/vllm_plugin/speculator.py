"""The drafting pass, which follows each of vLLM's verifying passes.

It reads a request's root and a block that hangs on it. So its first guess is the model's own next token.
"""

import copy
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from vllm.config import CUDAGraphMode, VllmConfig
from vllm.forward_context import BatchDescriptor, set_forward_context
from vllm.v1.attention.backend import AttentionCGSupport
from vllm.v1.worker.gpu.attn_utils import init_attn_backend
from vllm.v1.worker.gpu.cudagraph_utils import CudaGraphManager
from vllm.v1.worker.gpu.spec_decode.speculator import DraftModelSpeculator

from ..model.drafter import PreviousTokenHead
from .method import check_setup, drafter_of, logger
from .slots import Slots
from .view import check_loras_ran, view_with_loras


class TiDARSpeculator(DraftModelSpeculator):
    """Its `model` is a view of the target, and shares the target's layers of attention and their cache."""

    _has_run = False

    def __init__(self, vllm_config: VllmConfig, device: torch.device) -> None:
        check_setup(vllm_config)
        super().__init__(vllm_config, device)
        self.num_query_per_req = size = self.speculative_config.speculator_config.num_lookahead_tokens
        self._slots = Slots(min(self.max_num_reqs, self.max_num_tokens // size), size, device)
        self._steps = torch.arange(self.num_speculative_steps, dtype=torch.int32, device=device)

    def load_draft_model(self, target_model: nn.Module, target_attn_layer_names: set[str]) -> nn.Module:
        saved = drafter_of(self.speculative_config).read()
        weights = saved.named_weights()
        self._masks = weights["mask_embeddings.weight"].to(self.device, self.dtype)
        self._head: PreviousTokenHead | None = None
        if saved.config.previous_token_head:
            self._head = PreviousTokenHead(len(weights["head.out"]), self._masks.shape[1], saved.config)
            self._head.load_state_dict({name: weights[f"head.{name}"] for name in ("mix", "out")})
            self._head.to(self.device, self.dtype)
        return view_with_loras(target_model, weights, (torch.arange(self._slots.size) > 0)[:, None].to(self._masks))

    def set_attn(
        self, state: Any, cache: Any, tables: Any, buffers: Any, groups: Any, kernel_block_sizes: list[int]
    ) -> None:
        config = self.attn_vllm_config
        config.scheduler_config = copy.copy(config.scheduler_config)
        config.scheduler_config.max_num_seqs = self._slots.positions.numel()
        self.attn_groups, self.attn_cg_support, _ = init_attn_backend(
            cache, config, self.device, kernel_block_sizes=kernel_block_sizes
        )
        self._slots.set_cache(cache, tables, self.attn_groups)

    def init_cudagraph_manager(self, cudagraph_mode: CUDAGraphMode) -> None:
        can = self.attn_cg_support.min_cg_support != AttentionCGSupport.NEVER
        captures = can and cudagraph_mode.decode_mode() == CUDAGraphMode.FULL
        if cudagraph_mode != CUDAGraphMode.NONE and not captures:
            logger.warning("The drafting pass needs full CUDA graphs, and so runs without any.")
        mode = CUDAGraphMode.FULL_DECODE_ONLY if captures else CUDAGraphMode.NONE
        self._graphs = CudaGraphManager(self.vllm_config, self.device, mode, {self._slots.size: len(self._slots.roots)})

    def capture(self) -> None:
        def prepare(shape: Any) -> Callable[[CUDAGraphMode], None]:
            requests = shape.num_tokens // self._slots.size
            nobody = self.idx_mapping.fill_(-1)[:requests]
            zeros = torch.zeros_like(nobody)
            self._slots.fill(nobody, zeros, zeros.cpu(), requests, self.max_model_len)
            attention = self._slots.attention(requests, self.max_model_len, for_capture=True)
            return lambda _: self._draft(requests, *attention)

        self._graphs.capture(prepare, "Capturing TiDAR's drafting pass")

    @torch.inference_mode()
    def propose(
        self,
        input_batch: Any,
        attn_metadata: Any,
        slot_mappings: Any,
        last_hidden_states: Tensor,
        aux_hidden_states: Any,
        num_sampled: Tensor,
        num_rejected: Tensor,
        last_sampled: Tensor,
        next_prefill_tokens: Tensor,
        temperature: Tensor,
        seeds: Tensor,
        dummy_run: bool = False,
        skip_attn_for_dummy_run: bool = False,
        is_profile: bool = False,
        num_speculative_tokens: int | None = None,
        **_: Any,
    ) -> Tensor:
        slots = self._slots
        count = min(input_batch.num_reqs, len(slots.roots))
        drafts = self.draft_tokens[: input_batch.num_reqs]
        if num_speculative_tokens == 0:
            return drafts
        self.temperature.copy_(temperature)
        self.seeds.copy_(seeds)
        self.idx_mapping.fill_(-1)
        if not dummy_run:
            owners = input_batch.idx_mapping[:count]
            slots.roots[:count] = last_sampled.flatten()[owners]
            # A request that is still reading its prompt has no root yet.
            self.idx_mapping[:count] = torch.where(num_sampled[:count] > 0, owners, -1)
        if skip_attn_for_dummy_run:
            self._draft(count, None, None)
            return drafts
        shape = self._graphs.dispatch(count, count * slots.size, slots.size, num_active_loras=0)
        replays = shape.cg_mode == CUDAGraphMode.FULL and not is_profile
        padded = shape.num_tokens // slots.size if replays else count
        positions = input_batch.seq_lens[:count] - num_rejected[:count]
        most_cached = input_batch.seq_lens_cpu_upper_bound[:count]
        slots.fill(self.idx_mapping[:count], positions, most_cached, padded, self.max_model_len)
        # For a graph too: this fills the buffers that it reads.
        attention = slots.attention(padded, self.max_model_len if replays else None)
        if replays:
            self._graphs.run_fullgraph(shape)
        else:
            self._draft(count, *attention)
        return drafts

    @torch.inference_mode()
    def _draft(self, requests: int, metadata: Any, mappings: Any) -> None:
        slots, count = self._slots, requests * self._slots.size
        roots = self.model.embed_input_ids(slots.roots[:requests])
        embeds = torch.cat([roots[:, None], self._masks.expand(requests, -1, -1)], 1).flatten(0, 1)
        with set_forward_context(
            metadata,
            self.vllm_config,
            num_tokens=count,
            slot_mapping=mappings,
            batch_descriptor=BatchDescriptor(num_tokens=count),
            is_padding=slots.is_padding[:requests].flatten(),
            skip_compiled=True,  # The compiled code has no LoRAs.
        ):
            states = self.model(input_ids=None, positions=slots.positions[:requests].flatten(), inputs_embeds=embeds)
        if not self._has_run:
            check_loras_ran(self.model)
            self._has_run = True
        self._guess(*states.unflatten(0, (requests, -1)).unbind(1))

    def _guess(self, root: Tensor, *masks: Tensor) -> None:
        """Writes a chain of guesses, from the hidden states. The first mask is for the same token as the root."""
        head, requests = self._head, len(root)
        owners, positions = self.idx_mapping[:requests], self._slots.positions[:requests, 0]
        state, before = root, root if head is not None and head.reach else masks[0]
        for step, number in enumerate(self._steps):
            if step:
                state = masks[step] if step < len(masks) else torch.zeros_like(root)
            if step and head is not None:
                state = before = head(state, before, self.model.embed_input_ids(self.draft_tokens[:requests, step - 1]))
            self.draft_tokens[:requests, step] = self.sample_draft(
                state, positions + step, owners, self.temperature, self.seeds, number, self.draft_logits
            )
