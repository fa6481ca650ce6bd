"""How the servers that speak Chat Completions differ in what they accept."""

import re
from dataclasses import dataclass, replace

# Some servers keep state in an id, so it stays if it can.
_ANY_ID = re.compile(".+", re.DOTALL)


@dataclass(frozen=True, slots=True)
class Dialect:
    cap_field: str = "max_tokens"
    seed_field: str = "seed"
    id_form: re.Pattern[str] = _ANY_ID
    takes_stream_options: bool = True
    takes_additional_properties: bool = True
    takes_reasoning_content: bool = True
    # Whether a model's reasoning goes back with every reply, and not only with its tool calls.
    replays_all_reasoning: bool = False
    # With tools, every assistant message must have the field, even if it is empty.
    needs_reasoning_content: bool = False
    # The first call of each reply must have a thought signature.
    needs_signature: bool = False


_PLAIN = Dialect()
_OPENAI = Dialect(cap_field="max_completion_tokens", id_form=re.compile(".{1,40}"))
_DEEPSEEK = Dialect(replays_all_reasoning=True, needs_reasoning_content=True)
_GEMINI = Dialect(needs_signature=True)
_MISTRAL = Dialect(
    seed_field="random_seed",
    id_form=re.compile("[a-zA-Z0-9]{9}"),
    takes_stream_options=False,  # It sends the usage unasked.
    takes_reasoning_content=False,
    replays_all_reasoning=True,
)
_BY_DOMAIN = {
    "api.openai.com": _OPENAI,
    "openai.azure.com": _OPENAI,
    "openai.azure.us": _OPENAI,
    "cognitiveservices.azure.com": _OPENAI,
    "services.ai.azure.com": _OPENAI,
    "api.cognitive.microsoft.com": _OPENAI,
    "deepseek.com": _DEEPSEEK,
    "generativelanguage.googleapis.com": _GEMINI,
    "mistral.ai": _MISTRAL,
    # These serve DeepSeek's models too, and refuse a field that they do not know.
    "groq.com": _PLAIN,
    "cerebras.ai": _PLAIN,
}


def dialect_of(host: str, model: str) -> Dialect:
    """The host decides. An unknown one may be a gateway, which passes on its model's demands."""
    for domain, dialect in _BY_DOMAIN.items():
        if f".{host}".endswith(f".{domain}"):
            return dialect
    name = model.rpartition("/")[2].lower()
    if name.startswith("gemini"):
        if host.endswith(".googleapis.com"):
            return _GEMINI
        return replace(_PLAIN, takes_additional_properties=False)
    return _DEEPSEEK if name.startswith("deepseek") else _PLAIN
