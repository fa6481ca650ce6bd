import anyio
import pytest

from runtime.concurrency.wakeup import Wakeup

pytestmark = pytest.mark.anyio


@pytest.mark.parametrize("leaving", [(), (0,), (1,), (0, 1, 2)])
async def test_a_waiter_that_is_cancelled_disturbs_no_other(leaving):
    wakeup, woken = Wakeup(), set()
    scopes = [anyio.CancelScope() for _ in range(4)]

    async def wait(number):
        with scopes[number]:
            await wakeup.wait()
            woken.add(number)

    async with anyio.create_task_group() as tasks:
        for number in range(3):
            tasks.start_soon(wait, number)
            await anyio.wait_all_tasks_blocked()
        for number in leaving:
            scopes[number].cancel()
        tasks.start_soon(wait, 3)
        await anyio.wait_all_tasks_blocked()
        assert not woken
        wakeup.notify()
    assert woken == {0, 1, 2, 3} - set(leaving)


async def test_a_notice_that_nobody_waits_for_is_forgotten():
    wakeup = Wakeup()
    for _ in range(2):
        with anyio.move_on_after(0) as scope:
            await wakeup.wait()
        assert scope.cancelled_caught
        wakeup.notify()
