"""Meters one Gemini CLI process. Its JSON output adds the requests that its files leave out."""

from collections.abc import Iterator, Sequence

from agent_spend._runtimes.gemini.files import SETTINGS, SIDE_REQUESTS, WEB_FEES, session_files
from agent_spend.plugin import (
    FREE,
    Ended,
    Exit,
    FileDecoder,
    Host,
    Launch,
    Report,
    SendInfo,
    Tokens,
    Unmetered,
    Usage,
)
from agent_spend.plugin.tools import Json, count, obj, request_key, text

_CANCELLED = 130
_BROKEN_REPLIES = ("[API Error: terminated]", "[API Error: Incomplete JSON segment")
"""Node and Google's SDK give these errors when a stream breaks off."""


class OutputDecoder(FileDecoder):
    """Takes the requests from the files, and the rest from the output's sums."""

    def __init__(self, host: Host, launch: Launch, session_id: str | None, is_ui: bool) -> None:
        files = session_files(launch.env)
        super().__init__(
            host, launch, files, settings=SETTINGS, session_id=session_id, interactive=is_ui
        )
        self._requests: list[Usage] = []
        self._sums: Json | None = None
        """What this process has used, by model. It is printed at the end."""
        self._used_web = self._was_cut = False

    def received(self, message: Json, at_ns: int) -> None:
        if session_id := text(message.get("session_id")):
            self.session_id = session_id
            self.send.report(SendInfo(session_id, provider="gcp.gemini"))
        if "models" in (stats := obj(message.get("stats"))):
            self._sums = obj(stats["models"])
            apis = (obj(obj(used).get("api")) for used in self._sums.values())
            errors = {kind for api in apis for kind in obj(api.get("errorsByType"))}
            last_error = str(obj(message.get("error")).get("message"))
            self._was_cut = bool(errors - {"ApiError"}) or last_error.startswith(_BROKEN_REPLIES)

    def take(self, reports: Sequence[Report]) -> None:
        self._requests += [it for it in reports if isinstance(it, Usage)]
        self._used_web |= WEB_FEES in reports
        super().take([it for it in reports if it != SIDE_REQUESTS])

    def last_reports(self, how: Exit, *, found: bool) -> Sequence[Report]:
        if self._sums is None:
            reports = super().last_reports(how, found=found)
            return [*reports, SIDE_REQUESTS] if self.turns else reports
        cut = [Unmetered("cut_request")] if self._was_cut or how.code == _CANCELLED else []
        return [FREE, *self._side_requests(self._sums, how.at_ns), *cut]

    def ending(self, how: Exit) -> Ended:
        """Go by the exit code, because the files mark a failed turn like a cancelled one."""
        if how.code is None or how.code < 0:
            return Ended("died", None, how.at_ns)
        if how.code == _CANCELLED:
            return Ended("cancelled", None, how.at_ns)
        return Ended("failed" if how.code else "passed", None, how.at_ns)

    def _side_requests(self, sums: Json, at_ns: int) -> Iterator[Report]:
        """Yield what each model's sum has beyond the requests in the files."""
        if any(usage.model not in sums for usage in self._requests):
            yield SIDE_REQUESTS  # the names differ, so nothing shows which sum has that request
            return
        for model, used in sums.items():
            known = Tokens.sum(it.tokens for it in self._requests if it.model == model)
            rest = self._tokens(obj(used), known).since(known)
            if rest is None:
                yield SIDE_REQUESTS
            elif any(rest):
                key = request_key("gemini", self.send.started.id, text(model))
                yield Usage.of(rest, request_id=key, at_ns=at_ns, model=model, is_sum=True)

    def _tokens(self, used: Json, known: Tokens) -> Tokens:
        counts = {name: count(it) or 0 for name, it in obj(used.get("tokens", used)).items()}
        sent = counts.get("prompt", 0) + counts.get("input_tokens", 0)
        received = sum(counts.get(name, 0) for name in ("candidates", "thoughts", "output_tokens"))
        if "total_tokens" in counts and not self._used_web:
            # In `stream-json` only the total has the thoughts, along with a web tool's tokens.
            received = counts["total_tokens"] - sent
        return Tokens(sent, max(received, known.output), counts.get("cached", 0))
