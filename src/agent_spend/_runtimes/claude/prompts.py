"""Works out which prompts a result answers.

A prompt sent with a `uuid` is named by the CLI. For the others we follow what the CLI does: a
prompt starts a turn if there is none, joins the running turn at its next tool result, and
otherwise waits, to be merged with all that waited. Slash commands always run alone.
"""

from dataclasses import dataclass

from agent_spend._base.wire import Json, items, obj, text
from agent_spend._contract.decoder import Send
from agent_spend._runtimes.claude.wire import time_ns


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
    interrupted: bool = False
    """It was written before our interrupt, which drops it unless it is running."""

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

    def withdraw(self, send: Send) -> None:
        self.open = [prompt for prompt in self.open if prompt.send is not send]

    def take_interrupted(self) -> list[Send]:
        """The CLI says nothing of a dropped prompt that has no uuid."""
        dropped = [prompt.send for prompt in self.open if prompt.interrupted]
        self.open = [prompt for prompt in self.open if not prompt.interrupted]
        return dropped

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
        limit, found = time_ns(timestamp), []
        for prompt in self.open:
            if prompt.named:
                continue
            if prompt.is_command and not past_first:
                break
            past_first = False  # a command that runs tools is joined like any turn
            if not limit or prompt.sent_ns < limit + 10**6:
                found.append(prompt)
        return found

    def answered_by(self, result: Json) -> list[Send]:
        """Takes the sends out, oldest first. None are answered if the CLI began the turn itself."""
        if not self.open:
            return []
        first = self.open[0]
        prompted = "origin" not in result or _origin(result) in (None, first.origin)
        answered: list[Send] = []
        left: list[Prompt] = []
        for prompt in self.open:
            if prompt.uuid is not None and (listed := items(result.get("user_message_uuids"))):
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
