"""The bodies of OpenAI's Chat Completions, as far as they can be honoured."""

from typing import Annotated, Any, Literal, Self, TypeVar

from pydantic import BaseModel, ConfigDict, Field

from runtime import Attachment, InvalidInputError, Usage
from runtime.server.errors import FieldError
from runtime.server.views import Body

SYSTEM_ROLES = ("system", "developer")
# The model need not call a tool that is offered, and the others are hints to a provider.
_IGNORED = (
    "tools",
    "functions",
    "safety_identifier",
    "prompt_cache_key",
    "prompt_cache_options",
    "prompt_cache_retention",
)
# Some clients always send these fields. They are accepted at the values that change nothing.
_NEUTRAL: dict[str, tuple[object, ...]] = {
    "n": (1,),
    "frequency_penalty": (0,),
    "presence_penalty": (0,),
    "logit_bias": ({},),
    "logprobs": (False,),
    "top_logprobs": (0,),
    "store": (False,),
    "parallel_tool_calls": (True, False),
    "response_format": ({"type": "text"},),
    "modalities": (["text"],),
    "service_tier": ("auto", "default"),
    "metadata": ({},),
}
_Tokens = Annotated[int, Field(ge=1, lt=2**31)]
_MAX_MESSAGES = 100_000  # As many as `Scope.complete` takes.
_MAX_NAME = 128  # As long as an `author` can be.
_Item = TypeVar("_Item")
# Checking stops at the first wrong item. Describing a million of them would take many seconds.
_List = Annotated[list[_Item], Field(fail_fast=True)]


class ImageUrl(BaseModel):
    url: str = Field(description="A data URL. No other URL is fetched.")


class File(BaseModel):
    file_data: str | None = Field(None, description="A data URL.")
    filename: str | None = None


class Part(BaseModel):
    type: str
    text: str | None = None
    image_url: ImageUrl | None = None
    file: File | None = None

    def decode(self) -> Attachment:
        if self.image_url:
            return Attachment.from_data_url(self.image_url.url)
        if not (self.file and self.file.file_data):
            raise InvalidInputError("A file needs file_data. This server keeps no files by id.")
        return Attachment.from_data_url(self.file.file_data, name=self.file.filename)


class ChatMessage(BaseModel):
    """Other fields, such as those of a reply that is sent back, are passed over."""

    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: str | _List[Part] | None = None
    tool_calls: _List[dict[str, Any]] | None = None
    tool_call_id: str | None = None
    name: Any = Field(None, description="The author of a user's or an assistant's message.")

    def as_mapping(self) -> dict[str, Any]:
        fields = {**dict(self), "content": self.text()}
        if self.name is None:
            del fields["name"]
        return fields

    def author(self) -> str | None:
        """No name is a reason to refuse a request, so this takes what it can of an odd one."""
        name = self.name[:_MAX_NAME] if isinstance(self.name, str) else ""
        return name if any(c.isprintable() and not c.isspace() for c in name) else None

    def text(self) -> str:
        if not isinstance(self.content, list):
            return self.content or ""
        for part in self.content:
            if part.text is None and not (part.image_url or part.file):
                why = f"A part has type {part.type!r:.40}. Send only text, image_url and file."
                raise FieldError("messages", why)
        return "\n".join(part.text for part in self.content if part.text is not None)

    def files(self) -> list[Part]:
        parts = self.content if isinstance(self.content, list) else []
        return [part for part in parts if part.image_url or part.file]


class StreamOptions(Body):
    include_usage: bool | None = None
    include_obfuscation: Literal[False] | None = None


def _forces_a_call(choice: object) -> bool:
    match choice:
        case "none" | "auto" | {"type": "allowed_tools", "allowed_tools": {"mode": "auto"}}:
            return False
    return True


class ChatRequest(Body):
    """Any other field is refused by name, unless it is a hint or its value asks for nothing."""

    model_config = ConfigDict(extra="allow")

    messages: _List[ChatMessage] = Field(min_length=1, max_length=_MAX_MESSAGES)
    model: str | None = Field(None, description="Not used: the server chooses the model.")
    user: str | None = Field(None, description="Not used: identity never comes from a body.")
    stream: bool | None = None
    stream_options: StreamOptions | None = None
    temperature: float | None = Field(None, ge=0, le=2)
    top_p: float | None = Field(None, ge=0, le=1)
    max_tokens: _Tokens | None = None
    max_completion_tokens: _Tokens | None = None
    stop: str | Annotated[list[str], Field(max_length=16)] | None = None
    seed: int | None = Field(None, ge=-(2**63), lt=2**63)

    def check_extras(self) -> None:
        for name, value in (self.model_extra or {}).items():
            if value is None or name in _IGNORED:
                continue
            if name in ("tool_choice", "function_call"):
                if _forces_a_call(value):
                    why = 'This route never calls a client\'s tools. Send "auto", or leave it out.'
                    raise FieldError(name, why)
            elif value not in _NEUTRAL.get(name, ()):
                raise FieldError(name[:200], "This server cannot honour it. Leave it out.")

    def places(self, *, with_system: bool) -> list[int]:
        """Return the places of the messages that count."""
        ignored = () if with_system else SYSTEM_ROLES
        places = [at for at, each in enumerate(self.messages) if each.role not in ignored]
        if not places:
            raise FieldError("messages", "This server ignores system messages. Add a user's.")
        return places

    def decode(self, places: list[int]) -> dict[int, list[Attachment]]:
        """Return the attachments of the messages at these places."""
        found = {}
        for at in places:
            try:
                if self.messages[at].role not in ("user", "tool"):
                    raise InvalidInputError("Only a user's or a tool's message can have a file.")
                found[at] = [part.decode() for part in self.messages[at].files()]
            except InvalidInputError as error:
                raise FieldError(f"messages.{at}", str(error)) from None
        return found

    def sampling(self) -> dict[str, Any]:
        asked = {
            "temperature": self.temperature,
            "top_p": self.top_p,
            "max_tokens": self.max_completion_tokens or self.max_tokens,
            "stop": self.stop or None,
            "seed": self.seed,
        }
        return {name: value for name, value in asked.items() if value is not None}


class TokenDetails(BaseModel):
    cached_tokens: int


class CompletionUsage(BaseModel):
    prompt_tokens: int
    completion_tokens: int
    total_tokens: int
    prompt_tokens_details: TokenDetails

    @classmethod
    def of(cls, usage: Usage) -> Self:
        return cls(
            prompt_tokens=usage.input_tokens,
            completion_tokens=usage.output_tokens,
            total_tokens=usage.input_tokens + usage.output_tokens,
            prompt_tokens_details=TokenDetails(cached_tokens=usage.cached_tokens),
        )


class Answer(BaseModel):
    role: Literal["assistant"] = "assistant"
    content: str


class Choice(BaseModel):
    index: int = 0
    message: Answer
    finish_reason: str


class ChatCompletion(BaseModel):
    id: str
    object: Literal["chat.completion"] = "chat.completion"
    created: int
    model: str
    choices: list[Choice]
    usage: CompletionUsage


class ModelCard(BaseModel):
    id: str
    object: Literal["model"] = "model"
    created: int = 0
    owned_by: str = "session-runtime"


class ModelList(BaseModel):
    object: Literal["list"] = "list"
    data: list[ModelCard]
