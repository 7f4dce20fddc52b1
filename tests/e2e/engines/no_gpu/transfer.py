"""The sleeper with a KV cache in memory, which vLLM's own connector moves between servers.

Each slot holds the id of its token. A server that is told that tokens are cached can thus check that they are the right ones.
"""

from types import SimpleNamespace

import torch
from vllm.distributed import parallel_state
from vllm.distributed.kv_transfer import ensure_kv_transfer_initialized, get_kv_transfer_group
from vllm.v1.attention.backend import AttentionBackend
from vllm.v1.core.sched.output import NewRequestData, SchedulerOutput
from vllm.v1.kv_cache_interface import KVCacheConfig
from vllm.v1.outputs import ModelRunnerOutput
from vllm.v1.worker.gpu.kv_connector import ActiveKVConnector
from vllm.v1.worker.utils import allocate_kv_cache
from vllm.v1.worker.worker_base import WorkerBase

from .worker import Sleeper


class NoAttention(AttentionBackend):
    @staticmethod
    def get_name() -> str:
        return "CUSTOM"


class Sender(Sleeper):
    set_kv_cache_layout = WorkerBase.set_kv_cache_layout

    def initialize_from_config(self, config: KVCacheConfig) -> None:  # type: ignore[override]
        # A group of one, without the sockets of torch.distributed.
        alone = SimpleNamespace(rank_in_group=0, world_size=1, broadcast_object=lambda value, src: value)
        parallel_state._TP = parallel_state._PP = alone
        ensure_kv_transfer_initialized(self.vllm_config, config)
        caches = allocate_kv_cache(config, torch.device("cpu"), self.cache_config.get_resolved_kv_cache_layout())
        self.slots = caches["attention"].view(torch.int32)[:, 0, :, 0]
        self.connector = ActiveKVConnector(self.vllm_config, caches)
        self.connector._polls = False

    def get_kv_connector_handshake_metadata(self) -> dict[tuple[int, int], object]:
        return {(0, 0): get_kv_transfer_group().get_handshake_metadata()}

    def execute_model(self, scheduler_output: SchedulerOutput) -> ModelRunnerOutput:
        self.connector.pre_forward(scheduler_output)
        for request in scheduler_output.scheduled_new_reqs:
            self.check_and_fill(request)
        output = super().execute_model(scheduler_output)
        self.connector.finish_forward()
        output.kv_connector_output = self.connector.post_forward(scheduler_output.finished_req_ids)
        return output

    def check_and_fill(self, request: NewRequestData) -> None:
        """Prints the prompt's tokens, how many are taken to be cached, and how many of those really are."""
        size, cached = self.cache_config.block_size, request.num_computed_tokens
        tokens = torch.tensor(request.prefill_token_ids, dtype=torch.int32)
        places = torch.arange(min(len(tokens), len(request.block_ids[0]) * size))
        blocks, offsets = torch.tensor(request.block_ids[0])[places // size], places % size
        right = int((self.slots[blocks[:cached], offsets[:cached]] == tokens[:cached]).sum())
        print(f"KV_CHECK {len(tokens)} {cached} {right}", flush=True)
        self.slots[blocks[cached:], offsets[cached:]] = tokens[places[cached:]]
