"""How to meter a `claude` command."""

from pathlib import PurePath

from agent_spend._runtimes.claude.start import Start
from agent_spend._runtimes.contract import Launch, Plan, Reader


def plan(launch: Launch) -> Plan:
    start = Start(
        launch.env,
        launch.cwd,
        launch.started_ns,
        resumed=launch.has("--resume", "-r", "--continue", "-c", "--from-pr"),
        resume_id=launch.value("--resume", "-r"),
        fork=launch.has("--fork-session"),
        new_id=launch.value("--session-id"),
        agent_name=launch.value("--agent"),
        args=launch.args,
    )
    start.note_file_sizes()
    reads_input = launch.value("--input-format") == "stream-json"

    def reader() -> Reader:
        from agent_spend._runtimes.claude.reader import ClaudeReader

        made = ClaudeReader(start)
        if not reads_input:
            made.expect(made.open_send(refusable=False, started_ns=launch.started_ns))
        return made

    return Plan(reader, reads_input, start.session_id, _hint(launch))


def _hint(launch: Launch) -> str | None:
    if launch.value("--output-format") in ("json", "stream-json"):
        return None
    if launch.has("-p", "--print"):
        return "add --output-format json, or --output-format stream-json --verbose"
    if PurePath(launch.args[0]).stem == "claude":
        return "add -p and --output-format json"
    return None  # a wrapper, which may add the flags itself
