"""Loads `adaptgrit serve` with many clients, some of which leave or send nonsense, and checks every answer.

DATA holds self_instruct/chat.jsonl. The answers to compare with come from `adaptgrit.load`, one at a time.
"""

import argparse
import asyncio
import random
import re
import subprocess
import sys
import time
from collections import Counter, defaultdict
from dataclasses import dataclass, field
from pathlib import Path

import httpx
import numpy as np
import openai
import psutil

import adaptgrit
from adaptgrit.utils.sizes import MIB
from benchmarks.harness import isolated, judge, print_header, print_row, read_rows

_NUM_PROMPTS, _REPLY_TOKENS, _LONGEST_PROMPT = 24, 32, 200
_BAD_BODIES = (b'{"messages": [', b"[]", b'{"messages": [{"role": "user", "content": "a"}], "n": 3}', b" " * 5 * MIB)
# What a client does, and how often.
_ACTIONS = {"stream": 4, "chat": 2, "embed": 2, "leave": 1, "bad body": 1}


def expected_answers(model: str, prompts: list[str]) -> list[tuple[str, str, np.ndarray]]:
    loaded = adaptgrit.load(model, dtype="fp32")
    return [
        (text, loaded.generate(text, max_new_tokens=_REPLY_TOKENS), loaded.encode_document(text)) for text in prompts
    ]


@dataclass
class Load:
    url: str
    cases: list[tuple[str, str, np.ndarray]]
    counts: Counter[str] = field(default_factory=Counter)
    seconds: dict[str, list[float]] = field(default_factory=lambda: defaultdict(list))

    async def run(self, num_clients: int, seconds: float, server: psutil.Process) -> list[float]:
        """Return the server's resident MiB, sampled every second."""
        start, resident = time.monotonic(), []
        async with openai.AsyncOpenAI(base_url=self.url, api_key="-", max_retries=0) as client:
            clients = asyncio.gather(
                *(self._client(client, random.Random(n), start + seconds) for n in range(num_clients))
            )
            while not clients.done():
                resident.append(server.memory_info().rss / MIB)
                await asyncio.wait([clients], timeout=1)
            clients.result()
        self.seconds["all"] = [time.monotonic() - start]
        return resident

    async def _client(self, client: openai.AsyncOpenAI, generator: random.Random, deadline: float) -> None:
        while (start := time.monotonic()) < deadline:
            (action,) = generator.choices(list(_ACTIONS), list(_ACTIONS.values()))
            is_right = await self._act(action, client, generator, start)
            self.seconds[action].append(time.monotonic() - start)
            self.counts["wrong"] += not is_right

    async def _act(self, action: str, client: openai.AsyncOpenAI, generator: random.Random, start: float) -> bool:
        text, reply, vector = generator.choice(self.cases)
        request = {"model": "model", "messages": [{"role": "user", "content": text}], "max_tokens": _REPLY_TOKENS}
        if action == "bad body":
            async with httpx.AsyncClient(timeout=None, verify=False) as plain:
                response = await plain.post(f"{self.url}/chat/completions", content=generator.choice(_BAD_BODIES))
            return response.status_code in (400, 413)
        if action == "embed":
            return np.allclose(
                (await client.embeddings.create(model="model", input=text)).data[0].embedding, vector, atol=1e-4
            )
        if action == "leave":
            waiting = asyncio.ensure_future(client.chat.completions.create(**request | {"max_tokens": 1000}))
            await asyncio.wait([waiting], timeout=generator.uniform(0, 2))
            waiting.cancel()
            return True
        if action == "chat":
            whole = await client.chat.completions.create(**request)
            self.counts["tokens"] += whole.usage.completion_tokens
            return whole.choices[0].message.content == reply
        pieces = []
        async for chunk in await client.chat.completions.create(
            **request, stream=True, stream_options={"include_usage": True}
        ):
            if chunk.usage:
                self.counts["tokens"] += chunk.usage.completion_tokens
            elif piece := chunk.choices[0].delta.content:
                self.seconds["first token"] += [] if pieces else [time.monotonic() - start]
                pieces.append(piece)
        return "".join(pieces) == reply

    def row(self) -> list[object]:
        times = (
            "{:.2f} ({:.2f})".format(*np.percentile(self.seconds[name], [50, 95]))
            for name in ("first token", "stream", "embed")
        )
        num_requests = sum(len(self.seconds[action]) for action in _ACTIONS)
        return [num_requests, self.counts["wrong"], f"{self.counts['tokens'] / self.seconds['all'][0]:.1f}", *times]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", metavar="MODEL")
    parser.add_argument("data", type=Path, metavar="DATA")
    parser.add_argument("--clients", type=int, default=32)
    parser.add_argument("--minutes", type=float, default=10)
    arguments = parser.parse_args()
    texts = (row["messages"][0]["content"] for row in read_rows(arguments.data / "self_instruct" / "chat.jsonl"))
    cases = isolated(
        expected_answers, arguments.model, [text for text in texts if len(text) <= _LONGEST_PROMPT][:_NUM_PROMPTS]
    )
    command = [
        sys.executable,
        "-m",
        "adaptgrit",
        "serve",
        arguments.model,
        "--port",
        "0",
        "--dtype=fp32",
        "--served_model_name",
        "model",
    ]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as server:
        try:
            assert server.stderr
            url = next(found[0] for line in server.stderr if (found := re.search(r"http://\S+/v1", line)))
            print_header(
                "Clients",
                "Requests",
                "Wrong",
                "Reply tokens a second",
                "First token, s",
                "Whole reply, s",
                "Embedding, s",
            )
            loads = {1: Load(url, cases), arguments.clients: Load(url, cases)}
            for num_clients, load in loads.items():
                seconds = 60 * arguments.minutes / (10 if num_clients == 1 else 1)
                resident = asyncio.run(load.run(num_clients, seconds, psutil.Process(server.pid)))
                print_row([num_clients, *load.row()])
            left = httpx.get(url.removesuffix("v1") + "health").json()
        finally:
            server.terminate()
        log = server.stderr.read()
    fifths = [round(np.median(part)) for part in np.array_split(resident, 5)]
    judge(
        {
            "No answer is wrong": not any(load.counts["wrong"] for load in loads.values()),
            f"Resident MiB by fifths of the run, {fifths}, grow under 2% after the first": fifths[-1]
            < 1.02 * fifths[1],
            f"Nothing is left in the scheduler: {left}": not (
                left["running"] or left["waiting"] or left["cached_tokens"]
            ),
            "The server logged no traceback, and ended with status 0": "Traceback" not in log
            and server.returncode == 0,
        }
    )


if __name__ == "__main__":
    main()
