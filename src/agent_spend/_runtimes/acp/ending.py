"""How a prompt ended for the client."""

from typing import NamedTuple

from agent_spend._base.cancellation import is_cancellation
from agent_spend._base.wire import Json, count, obj
from agent_spend._model.events import Ended


class Ending(NamedTuple):
    ended: Ended
    answered: bool = False
    """The agent has finished with the prompt."""
    goes_on: bool = False
    """The agent may still be working on it."""
    used_tokens: bool = False


def of_result(result: Json, at_ns: int) -> Ending:
    reason = result.get("stopReason")
    if reason is None:  # the draft of version 2 answers as soon as it has taken the prompt
        return Ending(Ended("passed", None, at_ns), goes_on=True)
    if reason == "refusal":
        ended = Ended("failed", "refusal", at_ns)
    else:
        ended = Ended("cancelled" if reason == "cancelled" else "passed", None, at_ns)
    used = bool(count(obj(result.get("usage")).get("totalTokens")))
    return Ending(ended, answered=True, used_tokens=used)


def of_error(error: BaseException, at_ns: int) -> Ending:
    name = type(error).__qualname__
    if is_cancellation(error) or not isinstance(error, Exception):
        return Ending(Ended("cancelled", None, at_ns), goes_on=True)
    if name == "RequestError":
        return Ending(Ended("failed", name, at_ns), answered=True)
    return Ending(Ended("died", name, at_ns), goes_on=isinstance(error, TimeoutError))
