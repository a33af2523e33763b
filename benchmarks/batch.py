"""Runs `slicewise batch` on 50,000 texts beside online requests: python -m benchmarks.batch"""

import argparse
import asyncio
import json
import random
import statistics
import tempfile
import time
from contextlib import suppress
from pathlib import Path

import aiohttp
import psutil

from benchmarks.fairness import MODEL, WORDS, Client
from tests.support.paths import SCRIPTS
from tests.support.servers.model_server import server_process, write_handler

OBJECTIVE_SECONDS = 0.2
PERCENTILE = 95
# The online requests would keep the model busy for this share of its time, if each ran by itself.
ONLINE_LOAD = 0.25
ROWS_ALONE = 4000


async def run_batch(url, folder, rows):
    """Returns the rows a second from the first answer on, and the command's peak memory in MiB."""
    generator = random.Random(rows)
    texts = (" ".join(generator.choices(WORDS, k=generator.randint(4, 12))) for _ in range(rows))
    source, output = folder / "rows.jsonl", folder / "answers.jsonl"
    source.write_text("".join(json.dumps({"text": text}) + "\n" for text in texts))
    output.unlink(missing_ok=True)
    flags = ["--model=m", f"--input={source}", f"--output={output}"]
    process = await asyncio.create_subprocess_exec(
        SCRIPTS / "slicewise", "batch", url, *flags, stderr=asyncio.subprocess.DEVNULL
    )
    memory = []
    started = None
    while process.returncode is None:
        if output.exists() and output.stat().st_size:
            started = started or time.monotonic()
            with suppress(psutil.Error):
                memory.append(psutil.Process(process.pid).memory_info().rss / 2**20)
        await asyncio.sleep(0.1)
    seconds = time.monotonic() - started
    with output.open() as lines:
        assert [(each["row"], each["error"]) for each in map(json.loads, lines)] == [(n + 1, None) for n in range(rows)]
    return rows / seconds, max(memory)


async def measure(url, folder, rows):
    async with aiohttp.ClientSession(url) as session:
        client = Client(session)
        one_row = await client.median_seconds(1)
        before, _ = await run_batch(url, folder, ROWS_ALONE)
        batch = asyncio.create_task(run_batch(url, folder, rows))
        outcomes = await client.small_requests(ONLINE_LOAD / one_row, batch, {"slicewise-caller": "online"})
        after, _ = await run_batch(url, folder, ROWS_ALONE)
    rate, memory = batch.result()
    left = (1 - ONLINE_LOAD) * statistics.mean([before, after])
    latency = statistics.quantiles([seconds for _, seconds in outcomes], n=100)[PERCENTILE - 1]
    failed = sum(status != 200 for status, _ in outcomes)
    print(f"Alone, a request takes {1000 * one_row:.0f} ms, and the batch does {before:.0f}, {after:.0f} rows/s.")
    print(f"{len(outcomes)} online requests: {failed} failed, and their p{PERCENTILE} was {1000 * latency:.0f} ms.")
    print(f"Beside them, {rows} rows at {rate:.0f} rows/s: {rate / left:.0%} of what was left.")
    print(f"It took at most {memory:.0f} MiB.")


def compare_memory(folder, rows):
    """A model that answers at once makes a file of ten times the rows affordable."""
    write_handler(folder, "def predict(self, batch):\n    return {'y': torch.ones(len(batch['text']), 32)}")
    with server_process("serve", folder, "--handler=handler.py:Model", "--name=m") as (_, url):
        for count in (rows, 10 * rows):
            _, memory = asyncio.run(run_batch(url, folder, count))
            print(f"With a model that answers at once, {count} rows took at most {memory:.0f} MiB.")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, default=50_000)
    options = parser.parse_args()
    objective = f"--slo-latency={OBJECTIVE_SECONDS}s"
    with server_process("serve", MODEL, "--name=m", objective) as (_, url), tempfile.TemporaryDirectory() as scratch:
        asyncio.run(measure(url, Path(scratch), options.rows))
        compare_memory(Path(scratch), options.rows)


if __name__ == "__main__":
    main()
