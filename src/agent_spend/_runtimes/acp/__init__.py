"""Any agent that a program talks to through PyPI's `agent-client-protocol`.

`hooks` passes the client's messages to `conversation`, the decoder, which keeps a `session` for
each running total. `ending` says how a prompt ended.
"""

from collections.abc import Sequence

from agent_spend._contract.decoder import BuiltIn, Connect
from agent_spend._contract.runtime import Hook
from agent_spend._runtimes import opencode


def _hooks(connect: Connect) -> Sequence[Hook]:
    from agent_spend._runtimes.acp.hooks import hooks

    return hooks(connect)


# The protocol has no session files. Of its agents, only OpenCode leaves a trail to recover by.
RUNTIME = BuiltIn("acp", "agent-client-protocol", "acp", _hooks, recover=opencode.RUNTIME.recover)
