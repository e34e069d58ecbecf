"""A relay on loopback that makes a server seem far away. It delays bytes, and loses none."""

import asyncio
import sys
from asyncio import StreamReader, StreamWriter


async def _carry(source: StreamReader, target: StreamWriter, delay: float) -> None:
    later = asyncio.get_running_loop().call_later
    try:
        while data := await source.read(1 << 16):
            later(delay, target.write, data)
    finally:
        later(delay, target.close)


async def relay(server_port: int, round_trip: float) -> None:
    """Prints the port at which it listens."""

    async def connect(from_client: StreamReader, to_client: StreamWriter) -> None:
        from_server, to_server = await asyncio.open_connection("127.0.0.1", server_port)
        await asyncio.gather(
            _carry(from_client, to_server, round_trip / 2),
            _carry(from_server, to_client, round_trip / 2),
            return_exceptions=True,  # either end may be killed
        )

    listener = await asyncio.start_server(connect, "127.0.0.1", 0)
    print(listener.sockets[0].getsockname()[1], flush=True)
    await listener.serve_forever()


if __name__ == "__main__":
    asyncio.run(relay(int(sys.argv[1]), float(sys.argv[2])))
