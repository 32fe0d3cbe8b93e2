"""Runs commands on the Redis server that a URL names, and keeps its password out of every error."""

import os
import re
import sys
from collections.abc import Callable, Sequence
from contextlib import suppress
from itertools import chain
from typing import TYPE_CHECKING, Any
from urllib.parse import urlsplit

from agent_spend._ledger.store import StoreBusyError, StoreError

if TYPE_CHECKING:
    from redis import Redis
    from redis.commands.core import Script

Command = tuple[str | bytes | int, ...]
"""Its name, its key, and its arguments."""

TIMEOUT_SECONDS = 0.25
TAG = "{agent-spend}:"
"""Begins every key, so that a cluster keeps them all in one slot."""

_TURN = f"{TAG}turn"
_TURN_MS = 1000  # how long a writer that dies in its turn holds up the others

# ARGV: a digest, a writer's name, the number of reads, and then the reads and the writes, each as
# its length and its words. The writes run only if the reads' replies still have the digest.
# KEYS[1] names the writer whose turn it is, if any: nobody else may write.
# HADD is our own command. It adds an array of numbers to the one in a hash's field.
_SCRIPT = """
local at = 4
local function next_command()
  local first = at + 1
  at = first + ARGV[at]
  return unpack(ARGV, first, at - 1)
end
local function hadd(_, key, field, numbers)
  local sums, is_zero = cmsgpack.unpack(numbers), true
  local stored = redis.call('HGET', key, field)
  stored = stored and cmsgpack.unpack(stored) or {}
  for index, number in ipairs(sums) do
    sums[index] = number + (stored[index] or 0)
    is_zero = is_zero and sums[index] == 0
  end
  if is_zero then return redis.call('HDEL', key, field) end
  redis.call('HSET', key, field, cmsgpack.pack(sums))
end
local replies = {}
for index = 1, tonumber(ARGV[3]) do replies[index] = redis.call(next_command()) end
local digest = ARGV[2] ~= '' and redis.sha1hex(cmsgpack.pack(replies))
if ARGV[1] == '' then return {digest, replies} end
local turn = redis.call('GET', KEYS[1])
if turn and turn ~= ARGV[2] then return {'wait', {}} end
while digest == ARGV[1] and at <= #ARGV do
  if ARGV[at + 1] == 'HADD' then hadd(next_command()) else redis.call(next_command()) end
end
if turn then redis.call('DEL', KEYS[1]) end
return {digest, {}}
"""

# Only later versions of the client take the word off, and raise `MovedError`.
_MOVED = re.compile(r"(?:MOVED )?\d+ (.*):(\d+)")
_ADDRESS = re.compile(r"[\d.]+|.*:.*")
_QUOTE = re.compile(r"\B['`\"]")  # not the apostrophe of "can't"
_INSTALL = "a Redis ledger needs the redis package: pip install redis"
_BAD_URL = (
    "AGENT_SPEND_LEDGER is not a usable Redis URL; write it like redis://:PASSWORD@HOST:6379/0,"
    " with the password percent-encoded"
)


class RedisServer:
    """Any thread may use it. In a cluster it follows the ledger's slot to its node.

    Its methods raise `StoreError`.
    """

    def __init__(self, url: str) -> None:
        self._url = url
        self._name = os.urandom(6).hex()
        self._script: Script | None = None
        self._overtaken = False
        self.conflicts = 0

    def run(self, commands: Sequence[Command]) -> list[Any]:
        """Run commands atomically, in one round trip. They must be safe to run twice."""
        return self._call(commands)[1] if commands else []

    def change(
        self, reads: Sequence[Command], decide: Callable[[list[Any]], Sequence[Command]]
    ) -> None:
        """Read, and run the writes that `decide` returns unless what was read has changed.

        A writer that was overtaken takes a turn, in which the others wait. Otherwise a large batch
        would never get in between the small ones of a busy session.
        """
        if self._overtaken:
            turn = ("SET", _TURN, self._name, "NX", "PX", _TURN_MS), ("GET", _TURN)
            if self.run(turn)[1] != self._name.encode():
                raise self._conflict()
        digest, replies = self._call(reads, name=self._name)
        found, _ = self._call(reads, decide(replies), digest, self._name)
        self._overtaken = found not in (digest, b"wait")
        if found != digest:
            raise self._conflict()

    def settings(self) -> dict[str, Any]:
        """Return the server's `INFO`, and its `save` setting if it lets us read that."""
        from redis import RedisError

        self.run([("EXISTS", _TURN)])
        assert self._script is not None
        client = self._script.registered_client
        found: dict[Any, Any] = {}
        with suppress(RedisError, OSError):
            found.update(client.info())
            found.update(client.config_get("save"))
        return found

    def close(self) -> None:
        """Drop the client, which closes its sockets when the last call that uses it ends."""
        self._script = None

    def _conflict(self) -> StoreBusyError:
        self.conflicts += 1
        return StoreBusyError("Redis: other workers keep changing the same session")

    def _call(
        self,
        reads: Sequence[Command],
        writes: Sequence[Command] = (),
        digest: bytes = b"",
        name: str = "",
    ) -> Any:
        commands = [*reads, *writes]
        keys: list[Any] = [it[-1 if it[0] == "XINFO" else 1] for it in commands if it[0] != "SCAN"]
        keys = [_TURN, *set(keys)]
        words = chain.from_iterable((len(command), *command) for command in commands)
        args = digest, name, len(reads), *words
        script = self._script = self._script or self._connect()
        from redis import exceptions

        try:
            try:
                return script(keys, args)
            except exceptions.ResponseError as error:
                if not (moved := _MOVED.fullmatch(str(error))):
                    raise
                script = self._script = self._connect((moved[1], int(moved[2])))
                return script(keys, args)
        except (exceptions.RedisError, OSError) as error:
            # A server may quote the command that it refuses, and that can be AUTH.
            said = _QUOTE.split(str(error))[0].strip(" >") or type(error).__name__
            if "unauthenticated" in said:  # a long command is refused before it is read
                said = "Authentication required"
            problem = f"Redis at {urlsplit(self._url).netloc.rpartition('@')[2]}: {said}"
        except (TypeError, ValueError):  # an option in the URL that a connection does not take
            problem = _BAD_URL
        self._script = None  # after a failover, the URL's node knows where the slot went
        raise StoreError(problem)  # out here, so that it has no context to show

    def _connect(self, node: tuple[str, int] | None = None) -> "Script":
        scheme = self._url.partition(":")[0].lower()
        if scheme not in ("redis", "rediss"):
            raise StoreError(
                "AGENT_SPEND_LEDGER is a URL of an unknown kind, or an address without its scheme;"
                " give redis://, rediss://, a file's path (from / or ./) or the word memory"
            )
        try:
            return _client(scheme + self._url[len(scheme) :], node).register_script(_SCRIPT)
        except ImportError:
            problem = _INSTALL
        except (TypeError, ValueError):  # the message may quote a part of the password
            problem = _BAD_URL
        raise StoreError(problem)


def _client(url: str, node: tuple[str, int] | None) -> "Redis":
    import redis
    from redis.backoff import NoBackoff
    from redis.retry import Retry

    parts = urlsplit(url)
    # A bare / ? or # in a password ends the host early, and would make the password the address.
    if not parts.hostname or "@" in parts.path + parts.query + parts.fragment:
        raise ValueError
    client = redis.Redis.from_url(  # options in the URL win over these
        url,
        protocol=2,
        socket_timeout=TIMEOUT_SECONDS,
        socket_connect_timeout=None,  # the same
        max_connections=sys.maxsize,
        retry=Retry(NoBackoff(), 1, (redis.ConnectionError,)),  # for a connection that went stale
    )
    if node is not None:
        pool, host = client.connection_pool, node[0] or parts.hostname
        pool.connection_kwargs.update(host=host, port=node[1])
        is_named = not _ADDRESS.fullmatch(parts.hostname)
        if parts.scheme == "rediss" and is_named and _ADDRESS.fullmatch(host):
            pool.connection_class = _certified_as(parts.hostname)
    return client


def _certified_as(name: str) -> Any:
    """Return a class of TLS connection that expects the certificate of `name`, at any address.

    A cluster redirects to the IP addresses of its nodes, whose certificates have only its name.
    The client has no option for this.
    """
    from redis import SSLConnection

    class Redirected(SSLConnection):
        def _wrap_socket_with_ssl(self, sock: Any) -> Any:
            address, self.host = self.host, name
            try:
                return super()._wrap_socket_with_ssl(sock)  # type: ignore[no-untyped-call]
            finally:
                self.host = address

    return Redirected
