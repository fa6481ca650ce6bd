"""What users do. Each call goes to any process that is up, as behind a load balancer."""

from contextlib import suppress
from math import inf

import trio

from runtime import (
    ClosedError,
    ConflictError,
    EndEvent,
    InvalidInputError,
    NotAllowedError,
    OverloadedError,
    RestartEvent,
    SessionBusyError,
    SessionRuntimeError,
    StorageError,
    TextEvent,
    ToolCallEvent,
    ToolResultEvent,
    TurnCancelledError,
)
from runtime.values.messages import TurnStatus
from tests.simulation.records import (
    INSTRUCTIONS,
    Ack,
    Deletion,
    Delivery,
    Verdict,
    label_of,
    owner_of,
    word,
    words,
)

# Each differs from the first in one part of its key.
SESSIONS = {
    "chat-1": ("acme", "u1", "chat-1"),
    "chat-12": ("acme", "u1", "chat-12"),
    "of-u2": ("acme", "u2", "chat-1"),
    "of-rival": ("rival", "u1", "chat-1"),
}


async def connect(world, name):
    """Return some process that is up, and its handle of the session."""
    while not (up := [each for each in world.processes if each.is_up]):  # noqa: ASYNC110
        await trio.sleep(0.5)
    tenant, user, conversation = SESSIONS[name]
    process = world.random.choice(up)
    return process, process.runtime.scope(tenant, user).session(conversation)


def _name_of(key):
    return next(
        n for n, each in SESSIONS.items() if each == (key.tenant, key.user, key.conversation)
    )


async def deliver(world, key, turn):
    """Follow a turn that a process has adopted, as its `on_resume`."""
    world.note("on_resume", key, turn.number)
    with suppress(SessionRuntimeError):
        # It cannot know when the turn was sent, so any deletion may have come after that.
        await Caller(world, _name_of(key), began=0).follow(turn)


async def review(world, key):
    """Someone has been told that a turn waits."""
    world.in_flight += 1
    choice = world.random.choice
    await world.dawdle(0, 0, 0.1, 1, 3.9)
    async with trio.open_nursery() as tasks:
        for _ in range(choice((0, 1, 1, 1, 2, 2))):
            tasks.start_soon(Caller(world, _name_of(key)).act, "decide")
        # A new turn can wait too, so these stop with the faults.
        if not world.calm and (action := choice((None, None, "ask", "ask", "attach", "delete"))):
            tasks.start_soon(Caller(world, _name_of(key)).act, action)
    world.in_flight -= 1


class Screen:
    """What a reader shows, if it does as the events say."""

    def __init__(self):
        self.position = None
        self._kept = self._draft = ""

    @property
    def words(self):
        return words(self._kept + self._draft)

    async def read(self, turn):
        async for event in turn.events(self.position):
            # A run that has lost its storage ends its readers, though the turn may have completed.
            if not isinstance(event, EndEvent):
                self.position = event.position
            self.take(event)

    def take(self, event):
        if isinstance(event, TextEvent):
            self._draft += event.text
        elif isinstance(event, RestartEvent):
            self._draft = ""
        elif isinstance(event, ToolCallEvent | ToolResultEvent):
            text = event.call.arguments if isinstance(event, ToolCallEvent) else event.text
            self._kept, self._draft = self._kept + self._draft + text, ""


class Caller:
    """Does one thing to one session, and records what it is told."""

    def __init__(self, world, name, began=None):
        self._world = world
        self._name = name
        self._began = world.tick() if began is None else began
        # What its questions are sent with, and that is never stored.
        self._sends = world.random.choice((None,) * 6 + ("context",) * 3 + ("agent",))

    async def act(self, action):
        self._world.note(action, self._name)
        with suppress(SessionRuntimeError):
            await getattr(self, action)()

    def _word(self, letter):
        return word(self._name, f"{letter}{self._world.tick()}")

    def _ack(self, text, turn=None, status=None, reply=None, read=None):
        ack = Ack(self._name, self._began, self._world.tick(), text, turn, status, reply, read)
        self._world.records.acks.append(ack)
        self._world.note("ack", ack)

    async def _chat(self):
        return (await connect(self._world, self._name))[1]

    async def _hear(self, result, question, turn=None, read=None):
        """If the turn was merged, `result` gives the outcome of another."""
        records, number = self._world.records, turn and turn.number
        try:
            reply = await result
        except TurnCancelledError:
            # Of a saved question and its turn, only the number says which was cancelled.
            if turn or question not in (*records.saved, *records.merging):
                is_merged = turn and turn.merged_into
                self._ack(
                    question, number, TurnStatus.MERGED if is_merged else TurnStatus.CANCELLED
                )
            return
        # A turn that no model ran was appended, and can still grow.
        if not (question or reply.usage.output_tokens):
            return
        records.deliveries.append(Delivery(question, reply.turn, reply.text, reply.is_repeat))
        if turn and turn.merged_into:
            self._world.note("merged", question)
            # A turn that is merged in place of being interrupted loses its unstored text too.
            lost = {(_name_of(key), each) for key, each in records.released}
            is_lost = (self._name, number) in lost
            self._ack(question, number, TurnStatus.MERGED, read=None if is_lost else read)
        elif turn or question not in records.merging:
            self._ack(question, reply.turn, TurnStatus.COMPLETED, reply.text, read)
            return
        else:
            self._ack(question)
        self._ack(None, reply.turn, TurnStatus.COMPLETED, reply.text)

    async def follow(self, turn, question=None, screen=None):
        screen = screen or Screen()
        await screen.read(turn)
        await self._hear(turn.result(), question, turn, screen.words)

    async def _follow_anywhere(self, turn, question):
        """Read on in another process, from the last position, when this one fails."""
        screen, number = Screen(), turn.number
        for _ in range(3):
            with suppress(ClosedError, StorageError):
                turn = turn or await (await self._chat()).turn(number)
                return await self.follow(turn, question, screen)
            turn = None
            self._world.note("reconnect", question)
            await self._world.dawdle(0.1, 1)
        return None

    async def _cancel(self, turn):
        self._world.records.cancelled.append((self._name, turn.number))
        await turn.cancel()

    def _options(self, process, question, on_busy):
        """Return a try's options, and record what follows from them."""
        records, options = self._world.records, {"on_busy": on_busy}
        if on_busy == "interrupt":
            records.interrupting.append(question)
        elif on_busy == "merge":
            records.merging.append(question)
            options["quiet"] = self._world.random.choice((None, 0.1, 0.5))
        if self._sends == "context":
            records.with_context.append(question)
            options |= {"context": question, "metadata": {"context": question}}
            options["instructions"] = INSTRUCTIONS
        elif self._sends == "agent":
            options["agent"] = process.agent
        can_resume = (
            process.resume
            and not process.sees_format_1
            and self._sends != "agent"
            and (self._sends != "context" or process.resume.context)
        )
        (records.resumable if can_resume else records.not_resumable).append(question)
        return options

    async def _ask(self, question, request_id=None, replace=None):
        world = self._world
        process, chat = await connect(world, self._name)
        on_busy = world.random.choice(
            ("queue",) * 10 + ("reject", "interrupt") + ("merge",) * 30 * world.has_bursts
        )
        options = {"request_id": request_id, **self._options(process, question, on_busy)}
        options["replace"] = replace
        patience = world.random.choice((0, 0.1, 0.5)) if world.happens("leave", 0.1) else inf
        way = world.random.choice(("send", "stream", "start"))
        if patience < inf and way != "start":
            world.records.cancelled.append(question)
        with trio.move_on_after(patience):
            if way == "send":
                await self._hear(chat.send(question, **options), question)
            elif way == "stream":
                async with chat.stream(question, **options) as turn:
                    self._ack(question, turn.number)
                    await self.follow(turn, question)
            else:
                turn = await chat.start(question, **options)
                self._ack(question, turn.number)
                if world.happens("cancel", 0.15):
                    await world.dawdle(0, 0.1, 0.5)
                    await self._cancel(turn)
                if request_id is None:
                    await self._follow_anywhere(turn, question)
                else:
                    await self._hear(turn.result(), question, turn)

    async def ask(self, question=None):
        question = question or self._word("q")
        try:
            await self._ask(question)
        except (OverloadedError, SessionBusyError):
            self._world.records.rejected.append(question)

    async def ask_killer(self):
        """Each of its attempts takes a silence to notice, so a seed has at most one."""
        question = self._word("q")
        self._world.killer = self._world.killer or question
        await self.ask(question)

    async def deploy(self):
        process, _ = await connect(self._world, self._name)
        process.leave.set()

    async def retry(self, replace=None):
        """Repeat a request until it has an answer, at times from two places at once."""
        question = self._word("q")

        async def insist():
            for _ in range(3):
                try:
                    return await self._ask(question, request_id=question, replace=replace)
                except ConflictError:
                    return None
                except SessionRuntimeError as error:
                    self._world.note("repeat", question, type(error).__name__)
                    await self._world.dawdle(0, 0, 0.1, 1)
            return None

        async with trio.open_nursery() as tasks:
            tasks.start_soon(insist)
            if self._world.random.random() < 0.3:
                await self._world.dawdle(0, 0.1, 2)
                await insist()

    async def replace(self):
        """Edit a recent turn. Another caller may replace it first."""
        random = self._world.random
        if history := await (await self._chat()).history(limit=random.choice((1, 3, 9))):
            await self.retry(replace=history[0].turn)

    async def append(self):
        roles = self._world.random.choice((["user", "assistant"], ["user"], ["assistant"]))
        messages = [{"role": role, "content": self._word("n")} for role in roles]
        await (await self._chat()).append(messages)
        for message in messages:
            self._ack(message["content"])

    async def save_then_ask(self):
        question = self._word("q")
        self._world.records.saved.append(question)
        await (await self._chat()).append([{"role": "user", "content": question}])
        await self._ask(question)

    async def attach(self):
        """Follow the latest turn, whichever process runs it, and perhaps cancel it."""
        chat = await self._chat()
        for message in (await chat.history(limit=1))[:1]:
            turn = await chat.turn(message.turn)
            if self._world.random.random() < 0.5:
                await self._cancel(turn)
            await self.follow(turn)

    async def decide(self):
        """Decide on each pending call of the session. Another caller may be doing so too."""
        process, chat = await connect(self._world, self._name)
        async for waiting in process.runtime.waiting_turns(chat.key.tenant, chat.key.user):
            if waiting.key == chat.key:
                turn = await chat.turn(waiting.number)
                for call in await turn.pending():
                    await self._world.dawdle(0, 0, 0.1)
                    await self._decide_on(process, turn, call)

    async def _decide_on(self, process, turn, call):
        world, (job,) = self._world, words(call.arguments)
        if world.random.random() < 0.3:
            decision, method, arguments = "deny", turn.deny, ["No."]
        elif call.kind == "approval":
            decision, method, arguments = "approve", turn.approve, []
        else:
            decision = word(owner_of(job), f"picked{world.tick()}")
            method, arguments = turn.answer, [decision]
        question = word(self._name, label_of(job))
        as_user = world.random.random() < 0.1
        is_forbidden = as_user and call.kind == "approval"

        async def attempt(**options):
            began, won = world.tick(), None
            try:
                await method(call.id, *arguments, as_user=as_user, **options)
                won = True
            except (ConflictError, InvalidInputError, NotAllowedError, OverloadedError):
                won = False
                raise
            finally:
                verdict = Verdict(call.call_id, job, decision, began, won, is_forbidden)
                world.records.verdicts.append(verdict)
                world.note({True: "decided", False: "outvoted", None: "undecided"}[won], verdict)

        with suppress(ConflictError, NotAllowedError):
            try:
                await attempt()
            except InvalidInputError:
                # The turn needs what this process cannot rebuild.
                world.records.not_resumable.append(question)
                if question in world.records.with_context:
                    await attempt(context=question)
                else:
                    await attempt(agent=process.agent)

    async def summarize(self):
        await (await self._chat()).summarize()

    async def delete(self):
        ended = inf
        try:
            await (await self._chat()).delete()
            ended = self._world.tick()
        finally:
            self._world.records.deletions.append(Deletion(self._name, self._began, ended))
