"""The forward pass, replaced by a pause."""

import time

import torch
from vllm.lora.request import LoRARequest
from vllm.v1.core.sched.output import SchedulerOutput
from vllm.v1.core.single_type_kv_cache_manager import FullAttentionManager
from vllm.v1.kv_cache_interface import AttentionSpec, KVCacheLayerConfig, ManagerConfig
from vllm.v1.outputs import ModelRunnerOutput
from vllm.v1.worker.worker_base import CompilationTimes, WorkerBase

from .device import MEMORY_BYTES

SECONDS_PER_STEP = 0.01
SECONDS_PER_TOKEN = 0.0001
# Any token will do that does not end a reply.
TOKEN = 1000


class Sleeper(WorkerBase):
    def init_device(self) -> None:
        # For each request, how many tokens of its prompt are still to be read.
        self.unread: dict[str, int] = {}
        self.adapters: set[int] = set()

    def execute_model(self, scheduler_output: SchedulerOutput) -> ModelRunnerOutput:
        for name in scheduler_output.finished_req_ids:
            self.unread.pop(name, None)
        for request in scheduler_output.scheduled_new_reqs:
            self.unread[request.req_id] = len(request.prefill_token_ids) - request.num_computed_tokens

        batch = scheduler_output.num_scheduled_tokens
        for name, tokens in batch.items():
            self.unread[name] -= tokens
        if batch:
            time.sleep(SECONDS_PER_STEP + SECONDS_PER_TOKEN * sum(batch.values()))
        sampled = [[TOKEN] if self.unread[name] <= 0 else [] for name in batch]
        return ModelRunnerOutput(req_ids=list(batch), sampled_token_ids=sampled)

    def add_lora(self, lora_request: LoRARequest) -> bool:
        self.adapters.add(lora_request.lora_int_id)
        return True

    def list_loras(self) -> set[int]:
        return self.adapters

    def get_kv_cache_layer_configs(self) -> dict[str, KVCacheLayerConfig]:
        """One small layer is enough for the scheduler to keep its books of blocks."""
        manager = ManagerConfig(FullAttentionManager, FullAttentionManager.Params())
        spec = AttentionSpec(block_size=self.cache_config.block_size, num_kv_heads=1, head_size=32, dtype=torch.float16)
        return {"attention": KVCacheLayerConfig(manager, spec)}

    def get_supported_kv_cache_layouts(self) -> list[str]:
        return ["LBNHC"]

    def get_supported_tasks(self) -> tuple[str, ...]:
        return ("generate",)

    def determine_available_memory(self) -> int:
        return MEMORY_BYTES // 64

    def compile_or_warm_up_model(self) -> CompilationTimes:
        return CompilationTimes(0.0, 0.0)

    def skip(self, *args: object, **kwargs: object) -> None:
        """There are no weights and no tensors to set up or tear down."""

    load_model = skip
    initialize_from_config = skip
    set_kv_cache_layout = skip
    reset_mm_cache = skip
    reset_encoder_cache = skip
    sleep = skip
    wake_up = skip
    shutdown = skip
