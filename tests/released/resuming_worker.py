"""The shop on this tree, with `resume`. In the session "refunds", each lookup needs approval."""

import anyio

from runtime import Agent, Limits, Tool, open_runtime
from tests.released import shop, worker


class Worker(worker.Worker):
    @staticmethod
    def open_runtime(model, url):
        checked = Agent(model, tools=[Tool(shop.find_order, approval=True)])

        def agent_for(key):
            return checked if key.conversation == "refunds" else shop.agent(model)

        limits = Limits(shutdown_grace=0)
        return open_runtime(agent_for, storage=url, resume=True, limits=limits)

    async def wait_until_the_release_has_left(self):
        # Only a heartbeat tells, and there is no event for it.
        while not self.rt._services.peers.know_format_2:  # noqa: ASYNC110
            await anyio.sleep(0.05)

    async def approve_all(self, name, number):
        turn = await self.scope.session(name).turn(number)
        calls = await turn.pending()
        for call in calls:
            await turn.approve(call.id)
        return len(calls)

    async def reply(self, name, number):
        return (await (await self.scope.session(name).turn(number)).result()).text


if __name__ == "__main__":
    worker.main(Worker)
