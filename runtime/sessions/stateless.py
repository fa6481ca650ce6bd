"""A model call for `Scope.complete`. It is admitted like a turn, and stores nothing."""

from collections.abc import Sequence

import anyio

from runtime.agent.agent import AnyAgent, Handler
from runtime.agent.caller import ReplySink
from runtime.agent.output import TypedOutput, typed_output
from runtime.concurrency.cancellation import contain_cancellation
from runtime.errors import ClosedError, InvalidInputError, TurnCancelledError
from runtime.memory.attachments import keep_newest
from runtime.memory.prompt import arrange
from runtime.memory.speakers import label_speakers
from runtime.metering.observers import Watch, within
from runtime.sessions.observed import log_for
from runtime.sessions.services import Services
from runtime.values.attachments import Blobs
from runtime.values.charges import Purpose
from runtime.values.keys import SessionKey
from runtime.values.limits import Priority
from runtime.values.messages import PromptMessage, Reply, TurnStatus
from runtime.values.model import Completion, Prompt
from runtime.values.observing import Outcome

# The conversation in the key that an agent factory is given for such a call.
STATELESS = "(stateless)"


class StatelessRun:
    def __init__(
        self,
        services: Services,
        key: SessionKey,
        system: Sequence[str],
        messages: Sequence[PromptMessage],
        agent: AnyAgent | None,
        priority: Priority,
        output: TypedOutput | None,
        blobs: Blobs,
        watch: Watch[Outcome] | None,
    ) -> None:
        self.key = key
        self.log = log_for(services, watch)
        self._watch = watch
        self._services = services
        self._system = system
        self._messages = label_speakers(keep_newest(messages, services.limits))
        self._blobs = blobs
        self._agent = agent
        self._output = output
        self._priority = priority
        self._scope = anyio.CancelScope()
        self._status = TurnStatus.INTERRUPTED

    def stop(self, status: TurnStatus) -> None:
        self._status = status
        self._scope.cancel()

    async def run(self) -> None:
        outcome: Reply | Exception = ClosedError("The runtime closed before the reply was whole.")
        try:
            with within(self._watch), self._scope, contain_cancellation():
                outcome = await self._answer()
                self._status = TurnStatus.COMPLETED
            if self._status is TurnStatus.CANCELLED:
                outcome = TurnCancelledError("The call was cancelled.")
        except Exception as error:
            self._status, outcome = TurnStatus.FAILED, error
        finally:
            self.log.finish(1, self._status, outcome)

    async def _answer(self) -> Reply:
        agent = self._agent or await self._services.agent_for(self.key)
        if isinstance(agent, Handler):
            raise InvalidInputError(
                "A Handler answers only in a session, where its steps can be recorded. Name a "
                "session, or give `complete` an `agent=Agent(model)`."
            )
        output = self._output or typed_output(agent.output)
        system = (agent.system, *self._system, output.instructions if output else None)
        caller = self._services.caller_for(self.key, None, self._priority, Purpose.COMPLETE)

        async def ask(more: Sequence[PromptMessage], sink: ReplySink) -> Completion:
            messages = arrange(system, [*self._messages, *more])
            schema = output.schema if output else None
            prompt = Prompt(messages, attachments=self._blobs, output=schema)
            return await caller.ask(agent.model, prompt, sink)

        self.log.begin(1, 1)
        completion = await (output.ask(ask, self.log) if output else ask((), self.log))
        reply = Reply(completion.message.text, completion.finish_reason, completion.usage)
        if isinstance(typed := output.read(reply) if output else reply, Exception):
            raise typed
        return typed

    async def wait_for_more(self) -> None:
        await self.log.wait_for_more()

    async def wait_for_end(self) -> None:
        await self.log.wait_for_end()
