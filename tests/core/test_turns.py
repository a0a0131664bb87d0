"""Long pieces of work that are ready together still leave the event loop its turns."""

import asyncio

import zmq

from kvd.rpc.channel import Channel
from kvd.rpc.waiting import Turns


async def most_in_one_turn(done, count):
    most = 0
    while len(done) < count:
        before = len(done)
        await asyncio.sleep(0)
        most = max(most, len(done) - before)
    return most


def test_long_messages_are_handled_one_in_a_turn():
    async def play():
        with zmq.Context() as context, context.socket(zmq.PUSH) as sender:
            receiver = context.socket(zmq.PULL)
            receiver.bind("inproc://test")
            sender.connect("inproc://test")
            for _ in range(12):
                sender.send(bytes(1 << 20))
            handled = []
            channel = Channel(receiver, handled.append)
            try:
                return await most_in_one_turn(handled, 12)
            finally:
                channel.close()

    assert asyncio.run(play()) <= 2  # the descriptor's callback, and one that was scheduled


def test_long_lookups_that_wake_together_take_turns():
    async def play():
        turns = Turns()
        done = []

        async def lookup():
            await turns.take(100_000)
            done.append(None)

        lookups = asyncio.gather(*[lookup() for _ in range(31)])
        most = await most_in_one_turn(done, 31)
        await lookups
        return most

    assert asyncio.run(play()) == 1
