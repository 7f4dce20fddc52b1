"""What vLLM is told about the hardware."""

from typing import TYPE_CHECKING

from vllm.platforms.interface import Platform, PlatformEnum

# vLLM loads this module while it is still importing its own configuration.
if TYPE_CHECKING:
    from vllm.config import VllmConfig

MEMORY_BYTES = 8 << 30


class NoDevice(Platform):
    _enum = PlatformEnum.OOT
    device_name = "cpu"
    device_type = "cpu"
    dispatch_key = "CPU"
    dist_backend = "gloo"

    @classmethod
    def check_and_update_config(cls, vllm_config: "VllmConfig") -> None:
        worker = "transfer.Sender" if vllm_config.kv_transfer_config else "worker.Sleeper"
        vllm_config.parallel_config.worker_cls = f"no_gpu.{worker}"
        # The worker answers each step before it is given the next.
        vllm_config.scheduler_config.async_scheduling = False

    @classmethod
    def get_device_name(cls, device_id: int = 0) -> str:
        return "no device"

    @classmethod
    def get_device_total_memory(cls, device_id: int = 0) -> int:
        return MEMORY_BYTES

    @classmethod
    def import_kernels(cls) -> None:
        """The wheel's kernels all need CUDA."""

    @classmethod
    def is_pin_memory_available(cls) -> bool:
        return False

    @classmethod
    def get_attn_backend_cls(cls, *args: object, **kwargs: object) -> str:
        return "no_gpu.transfer.NoAttention"

    @classmethod
    def discover_numa_topology(cls) -> list[list[int]]:
        return []

    @classmethod
    def set_device(cls, device: object) -> None:
        """There is only the CPU."""
