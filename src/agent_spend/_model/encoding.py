"""Turns the values that the ledger stores into bytes, and back.

A named tuple is stored as an array in the order of its fields. So the fields of every stored type
are part of the ledger's format: a new one goes last and has a default.
"""

from binascii import b2a_base64
from collections.abc import Callable, Hashable, Mapping
from functools import cache, lru_cache
from hashlib import blake2b
from typing import Any, TypeVar

import msgspec

T = TypeVar("T")

_LARGEST = 2**63 - 1


def encode(value: object) -> bytes:
    """Encode a value as MessagePack. One absurd field must not keep a batch out of the ledger."""
    try:
        return msgspec.msgpack.encode(value)
    except (ValueError, OverflowError, TypeError):
        return msgspec.msgpack.encode(cleaned(value, _LARGEST))


def decode(data: bytes, kind: type[T]) -> T | None:
    """Decode and check a value. Return None if it is damaged."""
    try:
        found: T = _decoder(kind)(data)  # type: ignore[arg-type]
    except ValueError:
        return None
    return found


def cleaned(value: Any, largest: float) -> Any:
    """Return a copy of a value that holds only valid text, plain containers and small numbers."""
    if isinstance(value, int):
        return max(-largest, min(value, largest))
    if isinstance(value, Mapping):
        return {cleaned(key, largest): cleaned(item, largest) for key, item in value.items()}
    if isinstance(value, tuple | list):
        return [cleaned(item, largest) for item in value]
    return value if value is None or isinstance(value, float) else storable(str(value))


def storable(text: str) -> str:
    """Escape a lone surrogate, which has no UTF-8, and a NUL, which ends a string in C."""
    encodable = text if text.isascii() else text.encode(errors="backslashreplace").decode()
    return encodable.replace("\0", "\\x00")


@lru_cache(maxsize=8192)
def digest(value: Hashable) -> str:
    """Return 12 characters that identify a string, or plain tuples of strings and numbers."""
    hashed = blake2b(ascii(value).encode(), digest_size=9).digest()
    return b2a_base64(hashed, newline=False).decode()


@cache
def _decoder(kind: type) -> Callable[[bytes], Any]:
    return msgspec.msgpack.Decoder(kind, strict=False).decode
