"""The same for SGLang, which lets a plugin replace any function by its name. No KV cache moves between servers."""

import os
import sys
import time
from collections.abc import Callable
from importlib.machinery import ModuleSpec
from importlib.util import module_from_spec
from typing import Any

from . import costs


class StillTransferEngine:
    """In place of Mooncake's, which needs RDMA or a GPU. Every call succeeds."""

    def __getattr__(self, name: str) -> Callable[..., int]:
        # The ranks of a host are told apart by their ports, on which nothing has to listen.
        return lambda *_: 1024 + os.getpid() % 60000 if name == "get_rpc_port" else 0


def install() -> None:
    """The entry point, in each of SGLang's processes."""
    from sglang.srt.plugins.hook_registry import HookRegistry, HookType

    def hook(name: str, function: Callable[..., Any], kind: Any = HookType.REPLACE) -> None:
        HookRegistry.register(f"sglang.srt.{name}", function, kind)

    for name in ["mooncake", "mooncake.engine"]:
        sys.modules[name] = module_from_spec(ModuleSpec(name, None))
        vars(sys.modules[name])["TransferEngine"] = StillTransferEngine

    hook("model_executor.model_runner.ModelRunner.forward", sleep)
    hook("model_executor.model_runner.ModelRunner.sample", same_token)
    hook("managers.data_parallel_controller.DataParallelController.event_loop", hand_out_requests)
    # These three need a GPU's kernel, a NUMA node for each rank, and CUDA's pinned memory.
    hook("models.llama.get_rope", lambda *_, **__: None)
    hook("utils.numa_utils.init_threads_binding", lambda **_: "0")
    hook(
        "disaggregation.mooncake.conn.MooncakeKVSender.__init__",
        lambda _result, sender, *_, **__: setattr(sender, "supports_host_tensor_indices", False),
        HookType.AFTER,
    )


def sleep(runner: Any, batch: Any, *_: object, **__: object) -> Any:
    import torch
    from sglang.srt.layers.logits_processor import LogitsProcessorOutput
    from sglang.srt.model_executor.model_runner import ModelRunnerOutput

    if batch.forward_mode.is_extend():
        work = sum(map(costs.prefill, batch.extend_seq_lens_cpu, batch.extend_prefix_lens_cpu))
    else:
        work = sum(map(costs.decode, batch.seq_lens.tolist()))
    time.sleep((costs.STEP + work) / 1000)
    scores = torch.zeros(()).expand(batch.batch_size, runner.model_config.vocab_size)
    return ModelRunnerOutput(LogitsProcessorOutput(next_token_logits=scores), can_run_graph=False)


def same_token(_runner: Any, _logits: Any, batch: Any) -> Any:
    import torch

    return torch.tensor([costs.TOKEN] * batch.batch_size, dtype=torch.int64)


def hand_out_requests(controller: Any) -> None:
    """Blocks between requests, where SGLang's own loop would spin on a core."""
    from sglang.srt.managers.io_struct import sock_recv

    for request in iter(lambda: sock_recv(controller.recv_from_tokenizer), None):
        controller._request_dispatcher(request)
