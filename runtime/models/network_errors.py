"""What can go wrong with a connection, in the same words for every transport."""

from enum import Enum

from runtime.errors import ErrorKind, ModelError


class Fault(Enum):
    SLOW = ErrorKind.TIMEOUT, "Connecting to {0} took too long. Check base_url and connect_timeout."
    UNTRUSTED = (
        ErrorKind.UNAVAILABLE,
        "The certificate of {0} is not trusted: {1}. SSL_CERT_FILE can name a private authority.",
    )
    UNREACHABLE = (
        ErrorKind.UNAVAILABLE,
        "Cannot connect to {0}: {1}. Check base_url and the server.",
    )
    BROKEN = ErrorKind.UNAVAILABLE, "The connection to {0} broke: {1}."
    CUT = ErrorKind.INCOMPLETE, "The connection to {0} broke: {1}."


def network_error(fault: Fault, peer: str, reason: object = "") -> ModelError:
    kind, text = fault.value
    return ModelError(text.format(peer, reason), kind=kind, retryable=fault is not Fault.UNTRUSTED)
