"""`slicewise bench` against a server whose capacity and stalls are known: python -m benchmarks.capacity"""

import asyncio
import json
from time import monotonic

from aiohttp import web

from tests.support.http import serving
from tests.support.paths import SCRIPTS


def known_server(per_second, stall):
    """One request at a time, and none in the first `stall` seconds of every five."""
    free = 0

    async def handle(request):
        nonlocal free
        if request.method == "GET":
            return web.json_response({"inputs": [{"name": "x", "datatype": "FP32", "shape": [1]}]})
        start = max(free, monotonic())
        free = start + max(stall - start % 5, 0) + 1 / per_second
        await asyncio.sleep(free - monotonic())
        return web.json_response({"outputs": []})

    return handle


async def measure(per_second, stall):
    async with serving(known_server(per_second, stall)) as url:
        command = [SCRIPTS / "slicewise", "bench", f"{url}/v2/models/m", "--output=json"]
        process = await asyncio.create_subprocess_exec(*command, stdout=-1, stderr=asyncio.subprocess.DEVNULL)
        found = json.loads((await process.communicate())[0])
    true, calm = per_second * (1 - stall / 5), found["trials"][0]["latencyMs"]
    return f"| {true:g} | {1000 * stall:g} | {found['highestRate']:.1f} | {calm['p50']:.0f} | {calm['p99']:.0f} |"


async def main():
    print("| Capacity/s | Stall, ms | Found/s | p50 at the lowest rate, ms | p99, ms |\n|---|---|---|---|---|")
    print(*await asyncio.gather(measure(50, 0), measure(100, 0.25), measure(400, 0.5)), sep="\n")


if __name__ == "__main__":
    asyncio.run(main())
