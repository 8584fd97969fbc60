import asyncio

from pipeline import events
from pipeline.events import Control, DriverChannel, Evaluated


def test_the_coordinator_waits_for_a_driver_that_works_but_does_not_catch_up():
    async def scenario():
        channel = DriverChannel(asyncio.get_running_loop())
        channel.emit(Evaluated(0, {}, []))
        assert await channel.control() == Control()

        channel._caught_up_at -= events._MOST_LAG_S
        channel.receive(0)
        waiting = asyncio.create_task(channel.control())
        await asyncio.sleep(0)
        assert not waiting.done()
        channel.receive(0).answer.set_result(Control(save=True))
        assert (await waiting).save

    asyncio.run(scenario())
