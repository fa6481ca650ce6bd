"""The `TurnContext` that a run gives to its body: model calls, and steps that are committed."""

from collections import deque

from runtime.errors import ErrorKind, ModelError
from runtime.memory.composer import Composer
from runtime.sessions import endings
from runtime.sessions.log import TurnLog
from runtime.sessions.request import TurnRequest
from runtime.sessions.services import Services
from runtime.storage.group_commit import Receipt
from runtime.storage.writes import AddStep
from runtime.values.fallback import Fallback
from runtime.values.messages import NO_USAGE, PromptMessage
from runtime.values.model import Completion, Model
from runtime.values.records import Claim, SessionRecord, StoredTurn, TurnRecord, now


class RunningTurn:
    """`earlier` is the turn as stored, if an earlier attempt got past its question."""

    def __init__(
        self,
        services: Services,
        session: SessionRecord,
        record: TurnRecord,
        claim: Claim,
        request: TurnRequest,
        earlier: StoredTurn | None,
        composer: Composer,
        log: TurnLog,
    ) -> None:
        self.key = session.key
        self.number = record.number
        self.context = request.context
        self.threads = services.resources.threads
        self.messages = [row.content for row in earlier.messages] if earlier else [request.question]
        # It goes into the next step's commit, or else into the turn's last.
        self.unstored_usage = NO_USAGE
        self._services = services
        self._caller = services.caller_for(session.key, session.id, request.priority)
        self._claim = claim
        self._composer = composer
        self._log = log
        self._attempt = record.attempt
        self._size = record.size
        self._submitted: deque[tuple[PromptMessage, Receipt[TurnRecord | None]]] = deque()
        self._is_certain = True

    async def ask(self, model: Model | Fallback) -> Completion:
        log, composer = self._log, self._composer
        log.begin(self._attempt, self._size)
        while True:
            prompt = composer.compose(self.messages)
            try:
                completion = await self._caller.ask(model, prompt, log)
            except ModelError as error:
                if error.kind is not ErrorKind.CONTEXT_LENGTH or log.shown or not composer.shrink():
                    raise
            else:
                self.unstored_usage += completion.usage
                return completion

    async def commit(self, message: PromptMessage) -> None:
        step = AddStep(self.key, self._claim, message, self.unstored_usage, now())
        receipt = self._services.submit(step)
        self._submitted.append((message, receipt))
        self.unstored_usage = NO_USAGE
        # The text is now this step's, and a cancellation must not store it again.
        self._log.seal()
        await receipt.settled()
        self._take_settled_steps()
        if receipt.result() is None:
            raise endings.interrupted()

    async def settle(self) -> tuple[PromptMessage, ...] | None:
        """Wait for the steps that a stop left on their way. Return the turn's messages.

        Return None if a commit failed, since it may have landed all the same.
        """
        if self._submitted:
            await self._submitted[-1][1].settled()
            self._take_settled_steps()
        return tuple(self.messages) if self._is_certain else None

    def _take_settled_steps(self) -> None:
        """Tools that finish together wake in any order, but readers must get the stored one."""
        while self._submitted and self._submitted[0][1].is_settled:
            message, receipt = self._submitted.popleft()
            if (record := receipt.outcome.result) is None:
                self._is_certain = False
                continue
            self.messages.append(message)
            self._size = record.size
            if message.tool_calls:
                self._log.add_calls(message.tool_calls)
            else:
                self._log.add_message(record.attempt, record.size - 1, message)
