"""The forward pass, replaced by a pause."""

import time

import torch
from vllm.lora.request import LoRARequest
from vllm.v1.core.sched.output import SchedulerOutput
from vllm.v1.core.single_type_kv_cache_manager import FullAttentionManager
from vllm.v1.kv_cache_interface import AttentionSpec, KVCacheLayerConfig, ManagerConfig
from vllm.v1.outputs import ModelRunnerOutput
from vllm.v1.worker.worker_base import CompilationTimes, WorkerBase

from . import costs
from .device import MEMORY_BYTES


class Sleeper(WorkerBase):
    def init_device(self) -> None:
        # For each request, how many tokens it began with, and how many have been computed.
        self.prompts: dict[str, int] = {}
        self.computed: dict[str, int] = {}
        self.last_end = 0.0
        self.adapters: set[int] = set()

    def execute_model(self, scheduler_output: SchedulerOutput) -> ModelRunnerOutput:
        for name in scheduler_output.finished_req_ids:
            self.prompts.pop(name, None)
            self.computed.pop(name, None)
        for request in scheduler_output.scheduled_new_reqs:
            self.prompts[request.req_id] = len(request.prefill_token_ids)
            self.computed[request.req_id] = request.num_computed_tokens

        batch = scheduler_output.num_scheduled_tokens
        if batch:
            milliseconds = costs.STEP + sum(self.compute(name, tokens) for name, tokens in batch.items())
            self.pause(milliseconds / 1000, follows_on=len(batch) > len(scheduler_output.scheduled_new_reqs))
        sampled = [[costs.TOKEN] if self.computed[name] >= self.prompts[name] else [] for name in batch]
        return ModelRunnerOutput(req_ids=list(batch), sampled_token_ids=sampled)

    def compute(self, name: str, tokens: int) -> float:
        context = self.computed[name]
        self.computed[name] += tokens
        if context >= self.prompts[name]:
            return costs.decode(context)
        return costs.prefill(tokens, context)

    def pause(self, seconds: float, follows_on: bool) -> None:
        """On a GPU the scheduler works while the last step runs, so a step that follows on counts from that one's end."""
        now = time.monotonic()
        self.last_end = max(now, (self.last_end if follows_on else now) + seconds)
        time.sleep(self.last_end - now)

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
