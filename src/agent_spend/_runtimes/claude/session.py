"""The session that one process is in: its id, and what its files have told."""

from agent_spend._contract.decoder import Host
from agent_spend._model.events import Charge
from agent_spend._runtimes.claude import transcript, unnamed
from agent_spend._runtimes.claude.follower import Follower
from agent_spend._runtimes.claude.start import Start


class Session:
    def __init__(self, host: Host, start: Start) -> None:
        self._host, self._start = host, start
        self.id = start.session_id
        self.files: Follower | None = None
        """Set while the transcript is within reach."""
        self.prompted_ns = 0
        """A moment by which the process had been given its prompts so far."""
        self._is_guessed = False
        self._listed: str | None = None
        """What the process last listed. One that resumes begins under an id that it then drops,
        so this counts only once it has a transcript."""

    def named(self, session_id: str | None) -> bool:
        """The process has printed its id. False if another's files were taken for its own."""
        if session_id is None:
            return True
        was_right = not self._is_guessed or session_id == self.id
        self.id, self._is_guessed = session_id, False
        return was_right

    async def guess(self, pid: int | None) -> None:
        if self.id is None and self._start.args:
            found = await self._host.in_thread(unnamed.while_running, self._start, pid)
            session_id, is_guess = found or (None, True)
            if not is_guess:
                self._listed = session_id
            elif session_id and self._listed is None:
                self.id, self._is_guessed = session_id, True
            await self._take_listed()

    async def _take_listed(self) -> None:
        if self._listed is not None:
            path = await self._host.in_thread(transcript.find, self._start.configs, self._listed)
            self.id = self._listed if path else None

    def may_be(self, session_id: object) -> bool:
        return (self.id or self._listed) in (None, session_id)

    async def confirm(self, exit_code: int | None) -> bool:
        """Look again at the end. False if another command fits what was taken for this one's."""
        if self.id is None and self._start.resumed:
            await self._take_listed()
        elif self.id is None:
            self.id = self._listed  # even if it saves nothing: a transcript that fits is another's
        if not self._start.args or (self.id and not self._is_guessed):
            return True

        def search() -> tuple[str | None]:  # a look that had no time gives a bare None
            return (unnamed.session_of(self._start, has_passed=exit_code == 0),)

        (found,) = await self._host.in_thread(search) or (self.id,)
        self.id = self.id or found
        return self.id == found

    async def read(self, after_ns: int, model: str | None) -> list[Charge]:
        """The new requests that were made after a moment."""
        if self.id is None:
            return []
        if (files := self.files) is None or files.session_id != self.id:
            files = Follower(self._start.configs, self.id, model)
        news = await self._host.in_thread(files.read, after_ns)
        self.files = files if news else None  # a look that was given up on may still be using it
        if news is None:
            return []
        own = [at_ns for at_ns in news.prompts_ns if at_ns > self._start.started_ns]
        self.prompted_ns = max([self.prompted_ns, *own])
        return news.requests

    def came_to_rest(self, exit_code: int | None) -> bool:
        """The transcript shows a headless process that ended by itself."""
        if self.files is None or not self.files.is_headless:
            return False
        return exit_code == 0 or (exit_code == 1 and self.files.stopped)
