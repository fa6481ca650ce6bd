"""The settings of the standalone server: flags, then the environment, then a TOML file."""

import re
import sys
import tomllib
from collections.abc import Mapping
from pathlib import Path
from typing import Any, Literal

from pydantic import BaseModel, ConfigDict, Field, ValidationError, field_validator

from runtime import Approval, Identity, InvalidInputError, McpServer, TenantLimit

_PREFIX = "SESSION_RUNTIME_"
# Variables that other parts of the library read.
_READ_ELSEWHERE = ("fast", "bench_key")
# The settings from which `serve` makes an agent, if `app` names none.
_OF_THE_AGENT = (
    "model",
    "api",
    "base_url",
    "reasoning_effort",
    "system",
    "recall",
    "summaries",
    "mcp",
)
_ORIGIN = re.compile(r"([a-z][a-z0-9+.-]*)://([a-z0-9_.-]+|\[[0-9a-f:]+\])(?::([0-9]{1,5}))?/?")


class McpSettings(BaseModel):
    """A table `[mcp.NAME]`. What it leaves out has the default of `McpServer`."""

    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False)

    url: str | None = None
    command: str | None = None
    args: list[str] = []
    headers: dict[str, str] | None = None
    env: dict[str, str] | None = None
    cwd: str | None = None
    share: Literal["all", "tenant", "user", "session"] | None = None
    tools: list[str] | None = None
    approval: bool | list[str] = False
    repeatable: bool | list[str] | None = None
    timeout: float | None = None
    max_result_chars: int | None = None
    connect_timeout: float | None = None
    idle_timeout: float | None = None

    def to_server(self, name: str) -> McpServer:
        if (self.url is None) == (self.command is None) or (self.url and self.args):
            raise InvalidInputError(f"mcp.{name}: Give either url, or command with its args.")
        options = self.model_dump(exclude={"url", "command", "args", "approval"}, exclude_none=True)
        names = ["*"] * self.approval if isinstance(self.approval, bool) else self.approval
        # There is no host's code here that could decide.
        approval = dict.fromkeys(names, Approval(by="user"))
        target = self.url or [self.command or "", *self.args]
        try:
            return McpServer(target, name=name, approval=approval, **options)
        except InvalidInputError as error:
            raise InvalidInputError(f"mcp.{name}: {error}") from None


class Settings(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False)

    host: str = Field("127.0.0.1", min_length=1)
    port: int = Field(8000, ge=0, le=65535)
    cors: tuple[str, ...] = ()
    app: str | None = None
    base_url: str | None = Field(None, repr=False)
    model: str | None = None
    api: str | None = None
    reasoning_effort: str | None = None
    system: str | None = Field(None, repr=False)
    client_instructions: bool | None = None
    recall: bool = False
    summaries: bool = False
    storage: str = Field("sqlite:///chats.db", repr=False)
    redis: str | None = Field(None, repr=False)
    key: tuple[str, ...] = Field((), repr=False)
    operator_key: str | None = Field(None, repr=False)
    workers: int = Field(1, ge=1)
    call_workers: int = Field(0, ge=0)
    grace: float = Field(10, ge=0)
    resume: bool = False
    large_attachments: bool = False
    max_silence: float = Field(10, ge=0.5)
    mcp: dict[str, McpSettings] = Field({}, repr=False)
    tenants: dict[str, TenantLimit] = {}
    default_tenant: TenantLimit = TenantLimit()

    @field_validator("tenants")
    @classmethod
    def _check_names(cls, tenants: dict[str, TenantLimit]) -> dict[str, TenantLimit]:
        for name in tenants:
            Identity(name, "any")
        return tenants

    @property
    def echoes(self) -> bool:
        return self.model is None and self.app is None

    @field_validator("key", "cors", mode="before")
    @classmethod
    def _split(cls, value: object) -> object:
        if isinstance(value, str):
            return [entry.strip() for entry in re.split(r"[,\n]", value) if entry.strip()]
        return value

    @field_validator("cors")
    @classmethod
    def _as_browsers_send_them(cls, origins: tuple[str, ...]) -> tuple[str, ...]:
        return tuple(map(_origin, origins))


def _origin(text: str) -> str:
    """Origins are compared as text, so one that is spelled another way would never match."""
    if text == "*":
        return text
    if (found := _ORIGIN.fullmatch(text.lower())) is None:
        raise ValueError(text)
    scheme, host, port = found.groups()
    is_default = port is None or (scheme, port) in (("http", "80"), ("https", "443"))
    return f"{scheme}://{host}" if is_default else f"{scheme}://{host}:{port}"


def load_settings(flags: Mapping[str, Any], environment: Mapping[str, str]) -> Settings:
    """`flags` may name the file as `config`. A flag of None and an empty variable are not set."""
    given: dict[str, Any] = {}
    for name in (*Settings.model_fields, "config"):
        if flags.get(name) is not None:
            given[name] = flags[name]
        elif value := environment.get(_PREFIX + name.upper()):
            given[name] = value
    path = given.pop("config", None)
    for name, value in given.items():
        # Python turns the bytes that it cannot decode into lone surrogates.
        texts = value if isinstance(value, list) else [value]
        if any(re.search("[\ud800-\udfff]", str(text)) for text in texts):
            encoding = sys.getfilesystemencoding()
            raise InvalidInputError(f"{name}: It has bytes that are not {encoding}. Convert it.")
    try:
        settings = Settings.model_validate({**({} if path is None else _read(path)), **given})
    except ValidationError as error:
        raise InvalidInputError(" ".join(map(_describe, error.errors()))) from None
    if settings.workers > 1 and settings.storage.startswith("memory:"):
        raise InvalidInputError("Workers cannot share memory://. Use a database, or one worker.")
    if settings.app is not None:
        for name in _OF_THE_AGENT:
            if getattr(settings, name):
                raise InvalidInputError(f"--app gives the whole agent, so leave out {name}.")
    for name in ("base_url", "api", "reasoning_effort"):
        if getattr(settings, name) is not None and settings.model is None:
            flag = f"--{name.replace('_', '-')}"
            raise InvalidInputError(f"{flag} needs --model, the name of a model on that server.")
    if settings.summaries and settings.model is None:
        raise InvalidInputError("Summaries need --model, the model that writes them.")
    return settings


def unknown_variables(environment: Mapping[str, str]) -> list[str]:
    known = {
        _PREFIX + name.upper() for name in (*Settings.model_fields, "config", *_READ_ELSEWHERE)
    }
    return sorted(name for name in environment if name.startswith(_PREFIX) and name not in known)


def _holds_an_owner(value: object) -> bool:
    if isinstance(value, dict):
        value = list(value.values())
    if isinstance(value, list):
        return any(map(_holds_an_owner, value))
    return isinstance(value, str) and re.fullmatch(r"[^=/:]*:[^/]*", value) is not None


def _describe(fault: Mapping[str, Any]) -> str:
    name = fault["loc"][0]
    if name == "mcp":
        return _describe_mcp(fault)
    if name in ("tenants", "default_tenant"):
        return _describe_tenant(fault)
    if fault["type"] == "extra_forbidden":
        # Its name is not quoted if it may be a key, written as `KEY = "tenant:user"`.
        which = name
        if name != "keys" and _holds_an_owner(fault["input"]):
            which = 'one like NAME = "TENANT:USER", whose name may be a key and is not shown'
        return f"Unknown setting: {which}. The settings are {', '.join(Settings.model_fields)}."
    if name == "cors":
        return "cors: Give * or origins such as http://localhost:3000, in ASCII and with no path."
    if name == "key":
        return "key: Give a list of texts, each of the form KEY=TENANT:USER."
    return f"{name}: {fault['msg']}."


def _describe_tenant(fault: Mapping[str, Any]) -> str:
    where = ".".join(map(str, fault["loc"]))
    if fault["type"] != "value_error":
        return f"{where}: Give a table, such as [tenants.acme] or [default_tenant]."
    return f"{where}: {fault['ctx']['error']}"


def _describe_mcp(fault: Mapping[str, Any]) -> str:
    where = ".".join(map(str, fault["loc"][:3]))
    if len(fault["loc"]) < 3:
        return f"{where}: Give each MCP server a table of its own, such as [mcp.time]."
    if fault["type"] == "extra_forbidden":
        known = ", ".join(McpSettings.model_fields)
        return f"Unknown setting: {where}. An MCP server's settings are {known}."
    if fault["loc"][2] == "command":
        return f"{where}: Give the program as a text, and its arguments as the list args."
    return f"{where}: {fault['msg']}."


def _read(path: str) -> dict[str, Any]:
    try:
        table = tomllib.loads(Path(path).read_text(encoding="utf-8-sig"))
    except OSError as error:
        raise InvalidInputError(f"Cannot read {path}: {error.strerror}.") from None
    except UnicodeError:
        raise InvalidInputError(f"{path} is not UTF-8. Save it as UTF-8.") from None
    except tomllib.TOMLDecodeError as error:
        raise InvalidInputError(f"{path} is not valid TOML: {error}.") from None
    return {name.replace("-", "_"): value for name, value in table.items()}
