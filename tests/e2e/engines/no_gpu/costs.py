"""What a forward pass costs, in milliseconds, and what it gives."""

import os

# For a step; for a prompt token, and for each token before it; for a decoding sequence, and for each token of its context.
STEP, PER_TOKEN, PER_PAIR, PER_SEQUENCE, PER_CONTEXT = map(
    float, os.environ.get("NO_GPU_COSTS", "10,0.1,0,0.1,0").split(",")
)
# Any token will do that does not end a reply.
TOKEN = 1000


def prefill(tokens: int, context: int) -> float:
    return tokens * (PER_TOKEN + PER_PAIR * (context + tokens / 2))


def decode(context: int) -> float:
    return PER_SEQUENCE + PER_CONTEXT * context
