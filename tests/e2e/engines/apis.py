"""Holds conversations on each API through the official clients, and prints a line of JSON for each turn.

Turns alternate between the gateways. Usage: apis.py MODEL API,API... GATEWAY_URL...
"""

import json
import sys
import time
import uuid
from collections.abc import Callable, Iterator
from dataclasses import asdict, dataclass, field
from functools import partial
from typing import Any

from anthropic import Anthropic
from openai import OpenAI

CONVERSATIONS = 3
TURNS = 4
MAX_TOKENS = 16
TENANT = {"x-usher-tenant": "search"}
TOOL = {"name": "look_up", "description": "Finds a fact.", "parameters": {"type": "object", "properties": {}}}


@dataclass
class Turn:
    """What the client saw. Cached tokens are a part of the prompt's."""

    api: str
    turn: int
    request_id: str = field(default_factory=lambda: uuid.uuid4().hex)
    ttft_ms: float = 0.0
    prompt_tokens: int = 0
    cached_tokens: int = 0
    output_tokens: int = 0
    sent: float = field(default_factory=time.monotonic)

    def headers(self) -> dict[str, str]:
        return {"x-request-id": self.request_id, **TENANT}

    def saw_output(self) -> None:
        self.ttft_ms = self.ttft_ms or (time.monotonic() - self.sent) * 1000


@dataclass
class Gateway:
    model: str
    openai: OpenAI
    anthropic: Anthropic


def question() -> str:
    return f"{uuid.uuid4()}: " + "Tell me more about this. " * 200


def chat(gateways: list[Gateway], api: str = "chat", **extra: Any) -> Iterator[Turn]:
    messages: list[Any] = []
    for number, gateway in enumerate(gateways):
        messages.append({"role": "user", "content": question()})
        turn, text = Turn(api, number), ""
        for chunk in gateway.openai.chat.completions.create(
            model=gateway.model,
            messages=messages,
            max_tokens=MAX_TOKENS,
            stream=True,
            stream_options={"include_usage": True},
            extra_headers=turn.headers(),
            **extra,
        ):
            turn.saw_output()
            text += "".join(choice.delta.content or "" for choice in chunk.choices)
            if chunk.usage:
                turn.prompt_tokens, turn.output_tokens = chunk.usage.prompt_tokens, chunk.usage.completion_tokens
            if chunk.usage and chunk.usage.prompt_tokens_details:
                turn.cached_tokens = chunk.usage.prompt_tokens_details.cached_tokens or 0
        messages.append({"role": "assistant", "content": text})
        yield turn


def messages(gateways: list[Gateway], has_billing_line: bool = True) -> Iterator[Turn]:
    history: list[Any] = []
    for number, gateway in enumerate(gateways):
        history.append({"role": "user", "content": question()})
        billing = f"x-anthropic-billing-header: cch={uuid.uuid4().hex[:5]};" if has_billing_line else "Hello."
        turn = Turn("messages", number)
        with gateway.anthropic.messages.stream(
            model=gateway.model,
            system=[{"type": "text", "text": billing}, {"type": "text", "text": "Be brief."}],
            messages=history,
            max_tokens=MAX_TOKENS,
            extra_headers=turn.headers(),
        ) as stream:
            for _ in stream.text_stream:
                turn.saw_output()
            usage, text = stream.get_final_message().usage, stream.get_final_text()
        turn.cached_tokens, turn.output_tokens = usage.cache_read_input_tokens or 0, usage.output_tokens
        turn.prompt_tokens = usage.input_tokens + turn.cached_tokens + (usage.cache_creation_input_tokens or 0)
        history.append({"role": "assistant", "content": text})
        yield turn


def responses(gateways: list[Gateway]) -> Iterator[Turn]:
    previous = None
    for number, gateway in enumerate(gateways):
        if previous and gateway.openai.responses.retrieve(previous, extra_headers=TENANT).id != previous:
            sys.exit("another response was retrieved")
        turn = Turn("responses", number)
        for event in gateway.openai.responses.create(
            model=gateway.model,
            input=question(),
            previous_response_id=previous,
            max_output_tokens=MAX_TOKENS,
            stream=True,
            extra_headers=turn.headers(),
        ):
            if event.type == "response.output_text.delta":
                turn.saw_output()
            elif (response := getattr(event, "response", None)) and (usage := response.usage):
                previous, turn.cached_tokens = response.id, usage.input_tokens_details.cached_tokens
                turn.prompt_tokens, turn.output_tokens = usage.input_tokens, usage.output_tokens
        yield turn


def main(model: str, names: str, *urls: str) -> None:
    gateways = [
        Gateway(
            model,
            OpenAI(base_url=f"{url}/v1", api_key="unused", max_retries=0),
            Anthropic(base_url=url, api_key="unused", max_retries=0),
        )
        for url in urls
    ]
    tools = partial(chat, api="tools", tools=[{"type": "function", "function": TOOL}])
    apis: dict[str, Callable[[list[Gateway]], Iterator[Turn]]] = {
        "chat": chat,
        "tools": tools,
        "messages": messages,
        "plain_messages": partial(messages, has_billing_line=False),
        "responses": responses,
    }
    for api in [apis[name] for name in names.split(",")] * CONVERSATIONS:
        for turn in api((gateways * TURNS)[:TURNS]):
            print(json.dumps(asdict(turn)))


if __name__ == "__main__":
    main(*sys.argv[1:])
