"""A relay on loopback that makes a server seem far away. It delays bytes, and loses none."""

import asyncio
import math
import sys
from asyncio import StreamReader, StreamWriter


async def _carry(source: StreamReader, target: StreamWriter, delay: float, rate: float) -> None:
    later = asyncio.get_running_loop().call_later
    try:
        while data := await source.read(int(min(1 << 16, rate / 8 / 50))):
            if rate < math.inf:
                await asyncio.sleep(len(data) * 8 / rate)
            later(delay, target.write, data)
    finally:
        later(delay, target.close)


async def relay(server_port: int, round_trip: float, rate: float = math.inf) -> None:
    """Prints the port at which it listens. `rate` is in bits a second, each way."""

    async def connect(from_client: StreamReader, to_client: StreamWriter) -> None:
        from_server, to_server = await asyncio.open_connection("127.0.0.1", server_port)
        await asyncio.gather(
            _carry(from_client, to_server, round_trip / 2, rate),
            _carry(from_server, to_client, round_trip / 2, rate),
            return_exceptions=True,  # either end may be killed
        )

    listener = await asyncio.start_server(connect, "127.0.0.1", 0)
    print(listener.sockets[0].getsockname()[1], flush=True)
    await listener.serve_forever()


if __name__ == "__main__":
    asyncio.run(relay(int(sys.argv[1]), *map(float, sys.argv[2:])))
