"""Codex: `codex exec`, the app-server that the `openai-codex` SDK speaks to, and their files."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

from agent_spend._contract.decoder import BuiltIn, Command, Connect, Host, LineDecoder
from agent_spend._contract.runtime import Hook, Launch

if TYPE_CHECKING:
    from pathlib import Path

    from agent_spend._contract.files import Folder, Reader
    from agent_spend._model.events import Event


def _hooks(connect: Connect) -> Sequence[Hook]:
    from agent_spend._runtimes.codex.hooks import Hooks

    return Hooks(connect).all()


def _plan(launch: Launch) -> Command:
    from agent_spend._runtimes.codex.command import parse

    line = parse(launch)

    def decoder(host: Host) -> LineDecoder:
        from agent_spend._runtimes.codex.exec_run import ExecRun
        from agent_spend._runtimes.codex.plain_run import PlainRun

        return (PlainRun if line.is_plain else ExecRun)(host, line)

    return Command(decoder, line.thread_after("resume"), line.hint, reads_output=not line.is_plain)


def _recover(trail: Mapping[str, Any]) -> Iterable[Event]:
    from agent_spend._runtimes.codex.trail import recover

    return recover(trail)


def _folders(env: Mapping[str, str]) -> Sequence[Folder]:
    from agent_spend._runtimes.codex.home import codex_home

    homes = codex_home(env, ""), codex_home({"HOME": env.get("HOME", "")}, "")
    return [_folder(home) for home in dict.fromkeys(home.resolve() for home in homes)]


def _folder(home: Path) -> Folder:
    from agent_spend._contract.files import Folder
    from agent_spend._runtimes.codex.home import ARCHIVE, SESSIONS, is_rollout

    def group_of(path: Path) -> str | None:
        from agent_spend._runtimes.codex.watch import session_in

        return session_in(path)

    def reader(session_id: str, since_ns: int) -> Reader:
        from agent_spend._runtimes.codex.watch import SessionReader

        return SessionReader(home, session_id, since_ns)

    return Folder((home / SESSIONS, home / ARCHIVE), is_rollout, group_of, reader)


_IDLE = (
    "a|apply|archive|completion|debug models|delete|doctor|exec help|features|help|login|logout"
    "|mcp|migrate-nfs-db|migrate-rollouts|plugin|unarchive|update"
)

RUNTIME = BuiltIn(
    "codex", "openai-codex", "openai_codex", _hooks, ("codex",), _plan, _recover, _IDLE, _folders
)
