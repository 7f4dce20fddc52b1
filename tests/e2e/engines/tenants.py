"""Uses a key through the official clients, which are left to retry as they do by default.

Usage: tenants.py MODEL GATEWAY_URL KEY COUNT. It sends so many requests through each client at once, and prints a line
of JSON for each: its status, and how many times the client had tried before.
"""

import json
import sys
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import anthropic
import openai

MODEL, URL, KEY, COUNT = sys.argv[1:]
QUESTION: Any = {"model": MODEL, "max_tokens": 40, "messages": [{"role": "user", "content": "Why tides? " * 100}]}


def by_openai() -> int:
    client = openai.OpenAI(base_url=f"{URL}/v1", api_key=KEY)
    response = client.chat.completions.with_raw_response.create(**QUESTION, stream=True)
    assert list(response.parse())
    return int(response.retries_taken)


def by_anthropic() -> int:
    response = anthropic.Anthropic(base_url=URL, api_key=KEY).messages.with_raw_response.create(**QUESTION)
    return int(response.retries_taken)


def outcomes(send: Callable[[], int]) -> list[dict[str, int]]:
    try:
        return [{"status": 200, "retries": send()} for _ in range(int(COUNT))]
    except (openai.AuthenticationError, anthropic.AuthenticationError) as error:
        return [{"status": error.status_code, "retries": 0}]


with ThreadPoolExecutor() as pool:
    for lines in pool.map(outcomes, [by_openai, by_anthropic]):
        print(*map(json.dumps, lines), sep="\n")
