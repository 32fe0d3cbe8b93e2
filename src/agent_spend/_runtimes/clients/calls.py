"""Follows one call to a model API from its budget check to its report, for any HTTP library."""

import sys
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from functools import cache, partial
from typing import Any

from agent_spend._runtimes.clients import usage
from agent_spend._runtimes.clients.replies import AwsEventStream, Reply, ServerSentEvents
from agent_spend._runtimes.clients.routes import Route, warn_of_missing_usage
from agent_spend.plugin import FREE, BudgetExceeded, Ended, Hook, Report, Request, Unmetered
from agent_spend.plugin.tools import guarded, log_fault, restore

# One library can run on another, as httpx does on aiohttp under LiteLLM. The outer one meters.
_is_metered = ContextVar("agent_spend.is_metered", default=False)

# These clients let their own errors pass, and wrap and retry any other.
_CLIENT_ERRORS = {"openai": "OpenAIError", "anthropic": "AnthropicError"}
GATEWAY_TIMEOUTS = (504, 524)  # the model behind the gateway may have finished, and been paid
_BEDROCK_HEADERS = {
    "inputTokenCount": "x-amzn-bedrock-input-token-count",
    "outputTokenCount": "x-amzn-bedrock-output-token-count",
    "cacheReadInputTokenCount": "x-amzn-bedrock-cache-read-input-token-count",
    "cacheWriteInputTokenCount": "x-amzn-bedrock-cache-write-input-token-count",
}


def begin(route: Route | None) -> "ApiCall | None":
    """Start a call, or raise `BudgetExceeded`. Return None if it is not ours to meter."""
    if route is not None and not _is_metered.get():
        with _raising_only_refusals():
            if request := Request.begin(route.runtime):
                return ApiCall(route, request)
    return None


async def begin_async(route: Route | None) -> "ApiCall | None":
    if route is not None and not _is_metered.get():
        with _raising_only_refusals():
            if request := await Request.begin_async(route.runtime):
                return ApiCall(route, request)
    return None


@contextmanager
def _raising_only_refusals() -> Iterator[None]:
    """Log an internal error. Raise a budget's refusal in a form that no client retries."""
    try:
        yield
    except BudgetExceeded as refusal:
        raise _as_client_error(refusal) from None
    except Exception as fault:
        log_fault(begin, fault)


def _as_client_error(refusal: BudgetExceeded) -> BudgetExceeded:
    """Return a copy that is also the base error of each client that the program has imported."""
    found = (getattr(sys.modules.get(name), error, None) for name, error in _CLIENT_ERRORS.items())
    copy = _refusal_class(*(it for it in found if isinstance(it, type)))(*refusal.args)
    vars(copy).update(vars(refusal))
    return copy


@cache
def _refusal_class(*client_errors: type) -> type[BudgetExceeded]:
    members = {
        "__module__": "agent_spend",
        "__reduce__": lambda self: (BudgetExceeded, self.args, vars(self)),
        # With most other codes, LiteLLM's router takes the model away from all its callers.
        "status_code": 400,
    }
    return type("BudgetExceeded", (BudgetExceeded, *client_errors), members)


def copilot(module: str) -> list[Hook]:
    """Return the hook that skips the requests which Copilot's SDK forwards for its CLI.

    The Copilot runtime meters those already.
    """

    async def forward(wrapped: Any, _: Any, args: Any, kwargs: Any) -> Any:
        with _already_metered():
            return await wrapped(*args, **kwargs)

    return [Hook(module, "CopilotRequestHandler._dispatch", forward)]


@contextmanager
def _already_metered() -> Iterator[None]:
    token = _is_metered.set(True)
    try:
        yield
    finally:
        restore(token)


class ApiCall:
    """Reports one attempt exactly once: when its usage is final, or when it fails or is dropped."""

    def __init__(self, route: Route, request: Request) -> None:
        self.route, self.reply = route, Reply()
        self.hides_usage = False
        """We asked for the stream's usage, so the program does not expect that chunk."""
        self._request: Request | None = request
        self._header_cost: float | None = None

    @contextmanager
    def sending(self, was_free: Callable[[BaseException], bool]) -> Iterator[None]:
        """Wrap the library's own call. `was_free` says whether an error means no charge."""
        try:
            with _already_metered():
                yield
        except BaseException as error:
            self.fail(error, is_free=bool(guarded(was_free)(error)))
            raise

    def read_status(self, status: int, headers: Mapping[str, str]) -> bool:
        """Read the reply's status and headers, and return whether its body must be read."""
        if status >= 300:
            cost = Unmetered("cut_request") if status in GATEWAY_TIMEOUTS else FREE
            self._end_without_usage(cost, Ended("failed", str(status)))
            return False
        if not self.route.has_price:
            self._end_without_usage(Unmetered("unpriced"), Ended("passed"))
            return False
        kind = headers.get("content-type", "")
        if "amazon.eventstream" in kind:
            self.reply = AwsEventStream()
        elif "event-stream" in kind or (self.route.is_streamed and "json" not in kind):
            self.reply = ServerSentEvents(hides_usage=self.hides_usage)
        else:
            self._read_headers(headers)
        return True

    @guarded
    def feed(self, data: bytes) -> bytes:
        """Read the next bytes of the body, and return those that the program should get."""
        visible = self.reply.feed(data)
        if self.reply.is_complete:
            self._report()
        return visible

    @guarded
    def close(self) -> bytes:
        """Note that no more of the body will come, and return any bytes that were held back."""
        rest = self.reply.finish()
        self._report()
        return rest

    def fail(self, error: BaseException, *, is_free: bool = False) -> None:
        failed = isinstance(error, Exception)
        ended = Ended("failed", type(error).__name__) if failed else Ended("cancelled")
        if is_free:
            self._end_without_usage(FREE, ended)
        else:
            self._report(ended)

    def __del__(self) -> None:
        if self._request is not None:
            self.close()

    def _read_headers(self, headers: Mapping[str, str]) -> None:
        with suppress(ValueError):
            if cost := headers.get("x-litellm-response-cost"):
                self._header_cost = float(cost)
            if _BEDROCK_HEADERS["inputTokenCount"] in headers:
                counts = {name: int(headers.get(it, 0)) for name, it in _BEDROCK_HEADERS.items()}
                self.reply.bedrock_counts = counts

    def _report(self, ended: Ended | None = None) -> None:
        route, reply = self.route, self.reply
        if self._request is None:
            return
        if route.omits_usage and reply.is_complete and not reply.usage:
            warn_of_missing_usage()
        ended = ended or Ended("passed" if reply.is_complete else "cancelled")
        self._end(partial(usage.read_usage, route, reply, self._header_cost), ended)

    def _end_without_usage(self, cost: Report, ended: Ended) -> None:
        route = self.route
        self._end(lambda: (usage.describe(route), cost), ended)

    def _end(self, read: Callable[[], Iterable[Report]], ended: Ended) -> None:
        request, self._request = self._request, None
        if request is not None:
            request.end(read, ended)
