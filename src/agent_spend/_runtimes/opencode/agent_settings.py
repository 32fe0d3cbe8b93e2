"""Knows OpenCode's own settings: its plugins and its telemetry."""

import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from agent_spend.plugin import AgentSettings, HookCommands, Moment

_PLUGIN = """\
// `agent-spend setup hooks` wrote this file, and `agent-spend setup hooks --remove` deletes it.
import { execFile } from "node:child_process"

const commands = COMMANDS
const prompted = new Set()

// Gives the reason to stop, if there is one. A command that fails gives none.
const ask = (moment, event) => new Promise((resolve) => {
  const [program, ...args] = commands[moment]
  const options = { timeout: 30000, windowsHide: true }
  const child = execFile(program, args, options, (_, out) => resolve(out))
  child.stdin.on("error", () => {}).end(JSON.stringify(event))
}).then((out) => JSON.parse(out).reason).catch(() => undefined)

// A subagent has a session of its own, but spends from that of its topmost parent.
async function beforeRequest(id, cwd, getSession) {
  let top = id
  for (let parent; (parent = (await getSession(top).catch(() => {}))?.parentID); ) top = parent
  const moment = top === id && prompted.has(id) ? "prompt" : "step"
  const reason = await ask(moment, { session_id: top, cwd })
  if (reason) throw new Error(reason)
  prompted.delete(id)
}

export default {
  id: "agent-spend",
  // OpenCode 1
  server: async ({ client, directory }) => ({
    "chat.message": async ({ sessionID }) => void prompted.add(sessionID),
    "chat.params": ({ sessionID }) => beforeRequest(sessionID, directory,
      async (id) => (await client.session.get({ path: { id } })).data),
    event: async ({ event }) => void (event.type === "session.idle" && (await ask("end", {}))),
  }),
  // OpenCode 2
  async setup({ session, location }) {
    await session.hook("prompt", ({ sessionID }) => void prompted.add(sessionID))
    await session.hook("model.request", ({ sessionID }) =>
      beforeRequest(sessionID, location?.directory, (id) => session.get({ sessionID: id })))
    await session.hook("experimental.idle", () => ask("end", {}))
  },
}
"""


class Settings(AgentSettings):
    @property
    def folder(self) -> Path:
        return self.path("XDG_CONFIG_HOME", ".config") / "opencode"

    def hook_files(self, commands: HookCommands) -> dict[str, str]:
        args = {
            "prompt": commands.prompt.args,
            "step": commands.step.args,
            "end": commands.end.args,
        }
        return {"plugins/agent-spend.js": _PLUGIN.replace("COMMANDS", json.dumps(args))}

    def refusal(self, moment: Moment, reason: str) -> dict[str, Any]:
        return {"reason": reason}

    def why_hooks_are_off(self) -> str | None:
        return "unset OPENCODE_PURE" if self.is_on(self.env.get("OPENCODE_PURE")) else None

    def own_telemetry(self) -> Iterator[tuple[str, str]]:
        if self.env.get("OTEL_EXPORTER_OTLP_ENDPOINT"):
            yield (
                "OTEL_EXPORTER_OTLP_ENDPOINT turns on its own tracing, so each send has its spans"
                " as well as ours",
                "To turn it off, set OTEL_EXPORTER_OTLP_TRACES_ENDPOINT and"
                " OTEL_EXPORTER_OTLP_METRICS_ENDPOINT in its place. To keep both, count only the"
                " spans that have agent_spend.runtime.",
            )
