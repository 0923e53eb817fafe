"""vLLM's connector for hidden states, without its CUDA streams. Only a vLLM on a CPU imports it."""

import os
from typing import Any

import torch
from safetensors.torch import save_file
from vllm.distributed.kv_transfer.kv_connector.v1.example_hidden_states_connector import (
    ExampleHiddenStatesConnector,
    extract_from_kv_cache,
)


class _Copied:
    def query(self) -> bool:
        return True


class CpuHiddenStatesConnector(ExampleHiddenStatesConnector):  # type: ignore[misc]
    def _submit_async_write(self, pending: Any) -> None:
        if not self._is_tp_rank_zero:
            return
        size, count = self._block_size, len(pending.token_ids)
        slots = (torch.tensor(pending.block_ids)[:, None] * size + torch.arange(size)).flatten()
        states = extract_from_kv_cache(self._kv_cache, slots, count).contiguous()
        try:
            save_file({"hidden_states": states, "token_ids": pending.token_ids}, pending.filename)
        finally:
            os.close(self._lock_fds.pop(pending.req_id))
        self._req_copy_events[pending.req_id] = _Copied()
