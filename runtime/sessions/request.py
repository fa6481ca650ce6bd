"""What a caller asks of a turn, checked before anything is stored."""

import inspect
import json
import logging
import sys
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, Literal, Self, TypedDict

import anyio

from runtime.agent.agent import AnyAgent
from runtime.agent.client_tools import Declarations, check_client_tools
from runtime.agent.output import TypedOutput, typed_output
from runtime.errors import InvalidInputError
from runtime.memory.speakers import check_author
from runtime.sessions.replacing import StoredQuestion
from runtime.sessions.resume import Resume
from runtime.sessions.transcript import metadata_of
from runtime.storage.writes import OnBusy, Replacement
from runtime.validation import check_choice, check_count, check_text, encode_json, encode_metadata
from runtime.values.attachments import Attachment, attach, blobs_of, check_attachments
from runtime.values.keys import SessionKey, check_part
from runtime.values.limits import Limits, Priority
from runtime.values.messages import PromptMessage, Role, is_blank
from runtime.values.records import Claim, StoredTurn

# It is given whatever kind of agent the host has.
Tune = Callable[[Any, Mapping[str, Any]], AnyAgent]


logger = logging.getLogger("runtime")

# A hung `Resume.context` would otherwise hold its place among the adopted turns for ever.
_CONTEXT_TIMEOUT = 60.0
# A turn holds its place among the open turns while it waits for quiet.
MAX_QUIET = 60


class TurnOptions(TypedDict, total=False):
    """The options of `send`, `stream` and `start`."""

    attachments: Sequence[Attachment] | None
    author: str | None
    request_id: str | None
    priority: Priority | str
    on_busy: Literal["queue", "reject", "interrupt", "merge"]
    quiet: float | None
    context: Any
    agent: AnyAgent | None
    instructions: str | None
    metadata: Mapping[str, Any] | None
    sampling: Mapping[str, Any] | None
    client_tools: Sequence[Mapping[str, Any]] | None
    output: Any
    replace: int | None


@dataclass(frozen=True, slots=True)
class TurnRequest:
    question: PromptMessage
    agent: AnyAgent | None
    instructions: str | None
    metadata: str | None
    priority: Priority
    request_id: str | None
    on_busy: OnBusy
    context: Any
    # The turns whose tools are waiting for this one.
    blocks: tuple[Claim, ...] = ()
    # For a request that was rebuilt from storage, this gives the context in place of `context`.
    make_context: Callable[[SessionKey], Any] | None = None
    # Whether the caller passed a context, in this process or in the one that accepted the turn.
    needs_context: bool = False
    # What the runtime's `tune` applies to the agent, in whichever process runs the turn.
    sampling: Mapping[str, Any] | None = None
    output: TypedOutput | None = None
    # The bytes of the question's attachments. The `Accept` shares this dict, and the run empties
    # it once they are stored, so that a turn which waits holds none.
    blobs: dict[str, bytes] = field(default_factory=dict, repr=False, compare=False)
    replacement: Replacement | None = None
    quiet: float = 0.0
    client_tools: Declarations = ()

    async def with_context(self, key: SessionKey) -> Self:
        """Return the request, with the context that `make_context` gives."""
        if self.make_context is None:
            return self
        try:
            with anyio.fail_after(_CONTEXT_TIMEOUT):
                context = self.make_context(key)
                context = await context if inspect.isawaitable(context) else context
        except Exception:
            if self.needs_context:
                raise
            logger.exception("Resume.context failed in %r, whose turn had no context before", key)
            context = None
        return replace(self, context=context, make_context=None)

    def can_be_rebuilt(self, resume: Resume | None) -> bool:
        """Whether another process like this one could carry the turn on, from storage alone."""
        has_context = not self.needs_context or (resume is not None and resume.context is not None)
        return self.agent is None and self.output is None and has_context

    def stored_options(self) -> str:
        """What a turn that can resume or that waits keeps of its request, as JSON."""
        options = {
            "instructions": self.instructions,
            "priority": None if self.priority is Priority.MEDIUM else self.priority,
            "needs_context": self.needs_context,
            "needs_agent": self.agent is not None or self.output is not None,
            "sampling": self.sampling,
            "client_tools": self.client_tools,
        }
        return json.dumps({name: value for name, value in options.items() if value})

    @classmethod
    def rebuild(
        cls,
        turn: StoredTurn,
        resume: Resume | None,
        context: Any = None,
        agent: AnyAgent | None = None,
        *,
        can_tune: bool = False,
    ) -> tuple[Self, str | None]:
        """Return the request of a stored turn, and the name of an option that it lacks, if any."""
        options, question = json.loads(turn.record.options or "{}"), turn.messages[0]
        make_context = None
        if context is None and resume is not None and (rebuild := resume.context) is not None:
            metadata = metadata_of(turn.record, question)
            make_context = partial(_call_with_metadata, rebuild, metadata)
        request = cls(
            question.content,
            agent,
            options.get("instructions"),
            None,
            Priority(options.get("priority", Priority.MEDIUM)),
            turn.record.request_id,
            OnBusy.QUEUE,
            context,
            make_context=make_context,
            needs_context=context is not None or "needs_context" in options,
            sampling=options.get("sampling"),
            client_tools=options.get("client_tools", ()),
        )
        if request.sampling and not can_tune:
            return request, "sampling"
        if "needs_agent" in options and agent is None:
            return request, "agent"
        lacks_context = request.needs_context and context is None and make_context is None
        return request, "context" if lacks_context else None

    def output_for(self, agent: AnyAgent) -> TypedOutput | None:
        return self.output or typed_output(agent.output)

    def repeats(self, first: "TurnRequest") -> bool:
        return (self.request_id, self.question) == (first.request_id, first.question)

    @classmethod
    def parse(
        cls,
        text: str | StoredQuestion,
        options: TurnOptions,
        limits: Limits,
        blocks: tuple[Claim, ...] = (),
    ) -> Self:
        if unknown := options.keys() - TurnOptions.__optional_keys__:
            known = ", ".join(sorted(TurnOptions.__optional_keys__))
            raise TypeError(f"A turn has no option {min(unknown)!r}. Its options are: {known}.")
        author = check_author(options.get("author"))
        attachments = check_attachments(options.get("attachments"), limits)
        metadata = encode_metadata(options.get("metadata"), limits.max_message_bytes)
        check_count("replace", first := options.get("replace"), 1)
        replacement: Replacement | None
        if isinstance(text, StoredQuestion):
            if attachments or first or author:
                raise InvalidInputError(
                    "regenerate asks a stored question as it is. To change it, use send(replace=)."
                )
            question, replacement = text.row.content, text.replacement
            if options.get("metadata") is None:
                metadata = encode_metadata(metadata_of(text.turn.record, text.row), sys.maxsize)
        else:
            text = check_text("The message", text, limits.max_message_bytes)
            if is_blank(text) and not attachments:
                raise InvalidInputError("The message is empty. Give it some text.")
            question = attach(PromptMessage(Role.USER, text, author=author), attachments)
            replacement = Replacement(first) if first else None
        agent = check_agent(options.get("agent"))
        instructions = options.get("instructions")
        if instructions is not None:
            instructions = check_text("instructions", instructions, limits.max_message_bytes)
        request_id = options.get("request_id")
        on_busy = check_choice("on_busy", options.get("on_busy", OnBusy.QUEUE), OnBusy)
        return cls(
            question,
            agent,
            instructions,
            metadata,
            check_choice("priority", options.get("priority", Priority.MEDIUM), Priority),
            None if request_id is None else check_part("request_id", request_id),
            on_busy,
            options.get("context"),
            blocks,
            needs_context=options.get("context") is not None,
            blobs=blobs_of(attachments),
            replacement=replacement,
            quiet=_check_quiet(options.get("quiet"), on_busy),
            output=typed_output(options.get("output")),
            sampling=_check_sampling(options.get("sampling"), limits.max_message_bytes),
            client_tools=check_client_tools(options.get("client_tools"), limits.max_message_bytes),
        )


def _check_quiet(quiet: object, on_busy: OnBusy) -> float:
    if quiet is None:
        return 0.0
    if isinstance(quiet, bool) or not (isinstance(quiet, int | float) and 0 <= quiet <= MAX_QUIET):
        raise InvalidInputError(f"quiet must be a number of seconds from 0 to {MAX_QUIET}.")
    if on_busy is not OnBusy.MERGE:
        raise InvalidInputError('quiet waits for messages to merge, so it needs on_busy="merge".')
    return quiet


def _check_sampling(sampling: object, max_bytes: int) -> Mapping[str, Any] | None:
    """Return it as it comes back from storage, so that every attempt is tuned alike."""
    if sampling is None:
        return None
    if not isinstance(sampling, Mapping):
        raise InvalidInputError("sampling must be a mapping of JSON values.")
    text = encode_json("sampling", dict(sampling), max_bytes, allow_nan=False)
    copy: dict[str, Any] = json.loads(text)
    return copy or None


def _call_with_metadata(
    rebuild: Callable[[SessionKey, Mapping[str, Any]], Any],
    metadata: Mapping[str, Any],
    key: SessionKey,
) -> Any:
    return rebuild(key, metadata)


def check_agent(agent: AnyAgent | None) -> AnyAgent | None:
    if agent is not None and not isinstance(agent, AnyAgent):
        raise InvalidInputError(f"agent must be an Agent or a Handler, not {type(agent).__name__}.")
    return agent
