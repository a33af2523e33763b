"""Pods that only take time: python pods.py one-at-a-time|all-at-once ADDRESS=SECONDS..."""

import asyncio
import sys
import time

import httptools
import uvloop

from slicewise.api import names

REPLY = b"HTTP/1.1 200 OK\r\nContent-Length: 2\r\n\r\n{}"


async def listen(address, seconds, queues):
    loop, free_at = asyncio.get_running_loop(), 0

    class Pod(asyncio.Protocol):
        def connection_made(self, transport):
            self.transport, self.parser = transport, httptools.HttpRequestParser(self)

        def data_received(self, data):
            self.parser.feed_data(data)

        def on_message_complete(self):
            nonlocal free_at
            now = time.monotonic()
            free_at = (max(now, free_at) if queues else now) + seconds
            loop.call_later(free_at - now, lambda: self.transport.is_closing() or self.transport.write(REPLY))

    server = await loop.create_server(Pod, address, names.MODEL_PORT)
    await server.serve_forever()


async def main(mode, *pods):
    pairs = (each.split("=") for each in pods)
    await asyncio.gather(*(listen(address, float(seconds), mode == "one-at-a-time") for address, seconds in pairs))


uvloop.run(main(*sys.argv[1:]))
