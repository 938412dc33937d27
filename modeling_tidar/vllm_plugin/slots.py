"""The inputs of the drafting pass, at fixed addresses.

A request has a slot for its root, and then a block of masks. The root must not see the masks, and they see each other.
So attention takes each slot as a request of its own, with one query: the root's text ends with itself, and a mask's
with the last mask. Every backend can do that, and capture it.
"""

from typing import Any

import torch
from torch import Tensor
from vllm.v1.kv_cache_interface import KVCacheConfig
from vllm.v1.worker.gpu.attn_utils import build_attn_metadata, build_slot_mappings_by_layer
from vllm.v1.worker.gpu.block_table import BlockTables, make_slot_mappings


class Slots:
    """Has room for `requests` requests of `size` slots each.

    Attributes:
        roots: Each request's root.
        positions: (requests, size)
    """

    def __init__(self, requests: int, size: int, device: torch.device) -> None:
        self.size = size
        self.roots = torch.zeros(requests, dtype=torch.int64, device=device)
        self.positions = torch.zeros(requests, size, dtype=torch.int64, device=device)
        self.is_padding = torch.zeros(requests, size, dtype=torch.bool, device=device)
        self._lengths = torch.zeros(requests, size, dtype=torch.int32, device=device)
        self._longest = torch.zeros(requests, size, dtype=torch.int32, device="cpu")
        self._starts_on_host = torch.arange(requests * size + 1, dtype=torch.int32, device="cpu")
        self._starts = self._starts_on_host.to(device)
        self._seen = torch.tensor([1] + [size] * (size - 1), device=device)

    def set_cache(self, config: KVCacheConfig, tables: BlockTables, groups: list[list[Any]]) -> None:
        self._config, self._tables, self._groups = config, tables, groups
        self._blocks = [table.new_zeros(*self.positions.shape, table.shape[1]) for table in tables.input_block_tables]
        self._slot_mappings = make_slot_mappings(len(self._blocks), self.positions.numel(), self.positions.device)

    def fill(self, owners: Tensor, positions: Tensor, most_cached: Tensor, padded: int, limit: int) -> None:
        """Sets the first requests, and makes the rest up to `padded` idle.

        Args:
            owners: Each request's place in vLLM's state, or -1 if it must not write to the cache.
            positions: Those of the roots.
            most_cached: On the host, the most that each of `positions` can be.
            padded: The requests of the pass.
            limit: The most tokens of a text.
        """
        count = len(owners)
        wanted = positions[:, None] + self._starts[: self.size]
        self.positions[:count] = wanted.clamp(max=limit - 1)
        self._lengths[:count] = torch.where(owners[:, None] < 0, 1, positions[:, None] + self._seen).clamp(max=limit)
        self._longest[:count] = (most_cached[:, None] + self.size).clamp(max=limit)
        for blocks, table in zip(self._blocks, self._tables.input_block_tables, strict=True):
            blocks[:count] = table[:count, None]
        for buffer in (self.positions, self._lengths, self._longest, *self._blocks):
            buffer[count:padded] = 0
        self.is_padding[:count], self.is_padding[count:padded] = False, True
        owners = torch.where(wanted < limit, owners[:, None], -1).flatten()
        starts = self._starts[: len(owners) + 1]
        self._tables.compute_slot_mappings(
            owners, starts, self.positions.flatten(), len(owners), out=self._slot_mappings
        )

    def attention(self, requests: int, longest: int | None, for_capture: bool = False) -> tuple[Any, Any]:
        """Returns the attention's metadata, and where each layer writes. A graph needs one `longest` text for all."""
        count = requests * self.size
        bounds, mappings = self._longest.flatten()[:count], self._slot_mappings[:, :count]
        metadata = build_attn_metadata(
            self._groups,
            num_reqs=count,
            num_tokens=count,
            query_start_loc_gpu=self._starts[: count + 1],
            query_start_loc_cpu=self._starts_on_host[: count + 1],
            max_query_len=1,
            seq_lens=self._lengths.flatten(),
            max_seq_len=longest or int(bounds.max()),
            block_tables=[blocks[:requests].flatten(0, 1) for blocks in self._blocks],
            slot_mappings=mappings,
            kv_cache_config=self._config,
            seq_lens_cpu_upper_bound=bounds,
            positions=self.positions.flatten()[:count],
            is_prefilling=torch.zeros(count, dtype=torch.bool, device="cpu"),
            for_cudagraph_capture=for_capture,
        )
        return metadata, build_slot_mappings_by_layer(mappings, self._config)
