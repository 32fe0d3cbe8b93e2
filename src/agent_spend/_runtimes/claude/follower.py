"""Reads the requests in the files of a session and its subagents: while a send runs, when it ends,
and after its process has died.

The stream never has a subagent's output tokens, and has the main loop's only if it is asked to.
"""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from agent_spend._base.json_lines import Tail, size
from agent_spend._base.wire import Json
from agent_spend._model.events import Charge
from agent_spend._model.record import Billing
from agent_spend._runtimes.claude import events, transcript
from agent_spend._runtimes.claude.session_files import SessionFiles
from agent_spend._runtimes.claude.subagents import COMPACTION


class News(NamedTuple):
    requests: list[Charge]
    prompts_ns: list[int]
    """When the session was given each prompt."""


class Follower:
    """Its fields tell of all that it has read."""

    def __init__(self, configs: Sequence[Path], session_id: str, model: str | None = None) -> None:
        self.session_id = session_id
        self.billing: Billing | None = None
        self.version: object = None
        self.is_headless = False
        self.stopped = False
        """The latest turn has ended by itself."""
        self.cut = False
        self._configs, self._model = configs, model
        self._files: SessionFiles | None = None
        self._compactions_unpaid = 0

    @property
    def lacks_requests(self) -> bool:
        replying = self._files is not None and self._files.subagents.are_replying
        return replying or self._compactions_unpaid > 0

    def read(self, after_ns: int) -> News | None:
        """What is new, and later than a moment. None if the transcript is out of reach.

        The moment also leaves out what a fork has copied, which keeps its time.
        """
        if self._files is None or not size(self._files.path):  # it moves with the working folder
            if (path := transcript.find(self._configs, self.session_id)) is None:
                return None
            tail = Tail(path, transcript.offset_before(path, after_ns))
            self._files = SessionFiles(tail, after_ns, self._model)
        news = News([], [])
        for event in self._files.read():
            if event.at_ns > after_ns:
                self._take(event, news)
                self.version = self._files.version
        return news

    def _take(self, event: events.LogEvent, news: News) -> None:
        match event:
            case events.Paid(request=request):
                news.requests.append(request)
                self.billing = event.billing or self.billing
                self._compactions_unpaid -= request.agent == COMPACTION
            case events.Queued():
                news.prompts_ns.append(event.at_ns)
            case events.Prompted():
                self.is_headless = not event.typed
                self.stopped &= not event.sure
                if event.typed and not event.unprompted:
                    news.prompts_ns.append(event.at_ns)
            case events.Compacted():
                self._compactions_unpaid += 1
            case events.Cut():
                self.cut = True
            case events.Stopped():
                self.stopped = True


def trail(configs: Sequence[Path], session_id: str, after_ns: int, prompted_ns: int) -> Json:
    """`prompted_ns` is a moment by which the process had been given its prompts."""
    where = {"configs": list(map(str, configs)), "session_id": session_id}
    return where | {"after_ns": after_ns, "prompted_ns": prompted_ns}


def recover(trail: Mapping[str, Any]) -> list[Charge]:
    """A prompt that the dead process did not know of begins a later send."""
    follower = Follower(list(map(Path, trail["configs"])), trail["session_id"])
    requests, prompts_ns = follower.read(trail["after_ns"]) or ([], [])
    later = min((at_ns for at_ns in prompts_ns if at_ns > trail["prompted_ns"]), default=None)
    return [request for request in requests if later is None or request.at_ns < later]
