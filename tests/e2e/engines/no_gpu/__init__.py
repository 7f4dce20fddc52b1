"""A vLLM platform plugin whose device computes nothing, so that the official wheel runs without a GPU.

The HTTP server, tokeniser, scheduler, prefix cache, LoRA accounting and metrics remain vLLM's own. The plugin relies on
vLLM's internal classes, and so on the version that install.sh pins.
"""


def platform() -> str:
    """The entry point. It only names the class, since vLLM calls it before it can be imported."""
    return "no_gpu.device.NoDevice"
