"""An actor that collects notes, and has a model sum them up on a schedule.

The report is due at 09:00 on working days in Berlin. So that there is something to see now, a
short interval asks for it too.
"""

from dataclasses import dataclass
from functools import partial

import anyio

from runtime import Actor, Agent, open_runtime
from runtime.testing import ScriptedModel


@dataclass(frozen=True)
class Note:
    text: str


class Report:
    pass


class Reporter(Actor[Note | Report, None]):
    def __init__(self, chat, reported):
        self.chat = chat
        self.reported = reported
        self.notes = []

    async def on_start(self):
        self.ref.cron("0 9 * * MON-FRI", Report(), timezone="Europe/Berlin")

    async def receive(self, message):
        match message:
            case Note(text):
                self.notes.append(text)
            case Report() if self.notes:
                reply = await self.chat.send("\n".join(self.notes))
                self.notes.clear()
                print(reply.text)
                self.reported.set()


async def main():
    model = ScriptedModel(lambda prompt: f"Report: {' '.join(prompt.messages[-1].text.split())}")
    agent = Agent(model, system="Sum up these notes.")
    async with open_runtime(agent, storage="memory://") as rt:
        chat = rt.scope(tenant="acme", user="reporter").session("reports")
        reported = anyio.Event()
        reporter = await rt.actors.spawn(partial(Reporter, chat, reported))
        await reporter.tell(Note("The release is out."))
        await reporter.tell(Note("Two tickets are open."))
        reporter.every(0.2, Report())
        await reported.wait()


if __name__ == "__main__":
    anyio.run(main)
