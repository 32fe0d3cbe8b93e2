"""Works out which prompts a result answers.

A prompt sent with a `uuid` is named by the CLI. For the others we follow what the CLI does: a
prompt starts a turn if there is none, joins the running turn at its next tool result, and
otherwise waits, to be merged with all that waited. Slash commands always run alone.
"""

from dataclasses import dataclass
from itertools import takewhile

from agent_spend._runtimes.claude.transcript import time_ns
from agent_spend._send import Send
from agent_spend._wire import Json, items, obj, text


@dataclass(slots=True)
class Prompt:
    send: Send
    sent_ns: int = 0
    uuid: str | None = None
    origin: object = None
    is_command: bool = False
    named: bool = False
    """The CLI reports on it by its uuid, so there is no need to guess."""
    running: bool = False
    merged: bool = False
    """Part of the next turn that a prompt starts."""

    @classmethod
    def of(cls, send: Send, line: Json, sent_ns: int) -> "Prompt":
        content = obj(line.get("message")).get("content")
        if isinstance(content, list) and content:
            content = obj(content[-1]).get("text")
        is_command = isinstance(content, str) and content.startswith("/")
        return cls(send, sent_ns, text(line.get("uuid")), _origin(line), is_command)


def _origin(line: Json) -> object:
    kind = obj(line.get("origin")).get("kind")
    return None if kind == "human" else kind


class Prompts:
    def __init__(self) -> None:
        self.open: list[Prompt] = []
        self._some_waited = False

    def lifecycle(self, line: Json) -> Prompt | None:
        """Follows a `command_lifecycle` line. Returns a prompt that was dropped before it ran."""
        uuid, state = line.get("command_uuid"), line.get("state")
        for prompt in self.open:
            if prompt.uuid is not None and prompt.uuid == uuid:
                prompt.named = True
                if state == "started":
                    prompt.running = True
                elif state in ("cancelled", "discarded") and not prompt.running:
                    self.open.remove(prompt)
                    return prompt
        return None

    def turn_started(self, init: Json) -> None:
        if self._some_waited:
            for prompt in self._unnamed_before(init.get("written_at")):
                prompt.merged = True

    def tool_result(self, line: Json) -> None:
        for prompt in self._unnamed_before(line.get("timestamp"), past_first=True):
            prompt.running = True

    def _unnamed_before(self, timestamp: object, *, past_first: bool = False) -> list[Prompt]:
        """We can read a line long after the CLI wrote it, so its own time counts where given."""
        limit = time_ns(timestamp)
        queue = [p for p in self.open if not p.named]
        first = queue[:1] if past_first else []  # a command that runs tools is joined like any turn
        joinable = first + list(takewhile(lambda p: not p.is_command, queue[len(first) :]))
        return [p for p in joinable if limit is None or p.sent_ns < limit + 10**6]

    def answered_by(self, result: Json) -> list[Send]:
        """Takes the sends out, oldest first. None are answered if the CLI began the turn itself."""
        if not self.open:
            return []
        first, origin = self.open[0], _origin(result)
        prompted = origin is None or origin == first.origin
        listed = items(result.get("user_message_uuids"))
        answered: list[Send] = []
        left: list[Prompt] = []
        for prompt in self.open:
            if prompt.uuid is not None and listed:
                mine = prompt.uuid in listed
            else:
                mine = prompt.running or (prompted and (prompt.merged or prompt is first))
            if mine:
                answered.append(prompt.send)
            else:
                left.append(prompt)
        self.open = left
        self._some_waited = bool(left) and (bool(answered) or self._some_waited)
        return answered
