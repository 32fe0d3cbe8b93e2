"""Hooks for PyPI's `agent-client-protocol`, on the JSON-RPC connection under every transport."""

from collections.abc import Awaitable, Callable
from typing import Any
from weakref import WeakKeyDictionary

from agent_spend._accounting.record import Outcome
from agent_spend._calls import is_cancellation
from agent_spend._guard import guarded
from agent_spend._runtimes.acp.conversation import FOLLOWED, PROMPT, Conversation
from agent_spend._runtimes.acp.session import NAME, Prompt, Session
from agent_spend._runtimes.contract import Hook
from agent_spend._send import Send
from agent_spend._wire import Json, count, obj, text

_Request = Callable[[], Awaitable[object]]

_conversations: WeakKeyDictionary[object, Conversation] = WeakKeyDictionary()


@guarded
def _conversation(connection: object) -> Conversation:
    if (found := _conversations.get(connection)) is None:
        found = _conversations[connection] = Conversation()
    return found


def _send_request(
    wrapped: Any, connection: object, args: tuple[Any, ...], kwargs: dict[str, Any]
) -> Any:
    given = dict(zip(("method", "params"), args, strict=False), **kwargs)
    method, params = text(given.get("method")), obj(given.get("params"))
    if method is None or method not in FOLLOWED or not (conversation := _conversation(connection)):
        return wrapped(*args, **kwargs)
    if method == PROMPT:
        return _prompt(conversation, params, lambda: wrapped(*args, **kwargs))
    return _follow(conversation, method, params, lambda: wrapped(*args, **kwargs))


async def _follow(conversation: Conversation, method: str, params: Json, ask: _Request) -> object:
    conversation.asking(method, params)
    result = await ask()
    conversation.answered(method, params, obj(result))
    return result


async def _prompt(conversation: Conversation, params: Json, ask: _Request) -> object:
    session_id = text(params.get("sessionId"))
    send = Send(NAME, session_id=session_id, agent_name=conversation.agent, refusable=True)
    opened = conversation.prompting(send)
    try:
        result = await ask()
        if opened:
            _answered(*opened, obj(result))
        return result
    except BaseException as error:
        if opened:
            _failed(*opened, error)
        raise
    finally:
        send.end("died")  # counts only if a fault of ours left it open


@guarded
def _answered(session: Session, prompt: Prompt, result: Json) -> None:
    reason = result.get("stopReason")
    used = bool(count(obj(result.get("usage")).get("totalTokens")))
    if reason == "refusal":
        session.close(prompt, "failed", "refusal", answered=True, used_tokens=used)
    else:
        outcome: Outcome = "cancelled" if reason == "cancelled" else "passed"
        # Without a stop reason, the answer only says that the prompt was taken.
        session.close(prompt, outcome, answered=reason is not None, used_tokens=used)


@guarded
def _failed(session: Session, prompt: Prompt, error: BaseException) -> None:
    name = type(error).__qualname__
    if is_cancellation(error) or not isinstance(error, Exception):
        session.close(prompt, "cancelled", goes_on=True)
    elif name == "RequestError":
        session.close(prompt, "failed", name, answered=True)
    else:
        session.close(prompt, "died", name)


def _process_message(
    wrapped: Any, connection: object, args: tuple[Any, ...], kwargs: dict[str, Any]
) -> Any:
    """Here messages are still in the agent's order. The client's handlers run later, as tasks."""
    message = obj(args[0] if args else kwargs.get("message"))
    if message.get("method") == "session/update" and (conversation := _conversation(connection)):
        conversation.updated(obj(message.get("params")))
    return wrapped(*args, **kwargs)


HOOKS = (
    Hook("acp.connection", "Connection.send_request", _send_request),
    Hook("acp.connection", "Connection._process_message", _process_message),
)
