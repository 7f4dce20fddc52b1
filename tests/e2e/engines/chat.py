"""Holds several conversations through the official OpenAI client, and prints a line of JSON for each turn.

Usage: chat.py BASE_URL MODEL
"""

import json
import sys
from concurrent.futures import ThreadPoolExecutor

from openai import OpenAI
from openai.types import CompletionUsage
from openai.types.chat import ChatCompletionMessageParam

COUNTRIES = ["France", "Japan", "Italy", "Egypt"]
FOLLOW_UPS = ["Name one thing to see there.", "Name one thing to eat there."]
MAX_TOKENS = 12


def ask(
    client: OpenAI, model: str, messages: list[ChatCompletionMessageParam], streamed: bool
) -> tuple[str, CompletionUsage | None]:
    if not streamed:
        reply = client.chat.completions.create(model=model, messages=messages, max_tokens=MAX_TOKENS, temperature=0)
        return reply.choices[0].message.content or "", reply.usage
    chunks = list(
        client.chat.completions.create(
            model=model,
            messages=messages,
            max_tokens=MAX_TOKENS,
            temperature=0,
            stream=True,
            stream_options={"include_usage": True},
        )
    )
    return "".join(choice.delta.content or "" for chunk in chunks for choice in chunk.choices), chunks[-1].usage


def converse(client: OpenAI, model: str, country: str) -> list[dict[str, object]]:
    brief = f"{country} is our subject. " + f"You are a guide who gives short, true answers about {country}. " * 12
    messages: list[ChatCompletionMessageParam] = [{"role": "system", "content": brief}]
    turns: list[dict[str, object]] = []
    for number, question in enumerate([f"What is the capital of {country}?", *FOLLOW_UPS]):
        messages.append({"role": "user", "content": question})
        text, usage = ask(client, model, messages, streamed=number % 2 == 0)
        messages.append({"role": "assistant", "content": text})
        if usage is None or usage.prompt_tokens_details is None:
            sys.exit("a reply came without its token counts")
        counts = {"prompt_tokens": usage.prompt_tokens, "cached_tokens": usage.prompt_tokens_details.cached_tokens}
        turns.append({"country": country, "turn": number, "text": text, **counts})
    return turns


def main(base_url: str, model: str) -> None:
    client = OpenAI(base_url=base_url, api_key="unused", max_retries=0)
    with ThreadPoolExecutor(len(COUNTRIES)) as threads:
        for turns in threads.map(lambda country: converse(client, model, country), COUNTRIES):
            print(*map(json.dumps, turns), sep="\n")


if __name__ == "__main__":
    main(*sys.argv[1:])
