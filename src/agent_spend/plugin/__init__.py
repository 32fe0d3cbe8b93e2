"""The contract for a runtime. The built-in runtimes use it, and so does a package that adds one.

`agent-spend run` loads this before its child starts, so the heavier names load at their first use.
General helpers are in `agent_spend.plugin.tools`.
"""

from typing import TYPE_CHECKING

from agent_spend._base.folders import home_folder
from agent_spend._base.forks import lazy_names
from agent_spend._contract.decoder import (
    AgentProfile,
    Channel,
    Decoder,
    Done,
    Exit,
    Host,
    LineDecoder,
    OpenSend,
    SessionMeter,
)
from agent_spend._contract.runtime import Hook, Launch, Library, Plan, Reader, Runtime, Sdk, lazy
from agent_spend.plugin.send import Send, agent_profile, connect, decoder_plan, find_runtime

if TYPE_CHECKING:
    from agent_spend._api.runs import Request, Run
    from agent_spend._contract.agent_settings import AgentSettings, HookCommands, Moment, StatusLine
    from agent_spend._contract.file_decoder import FileDecoder
    from agent_spend._contract.files import (
        Exited,
        FileEvent,
        InTurn,
        Parser,
        Prompt,
        SessionFiles,
        SessionLog,
        Subagent,
        Turn,
    )
    from agent_spend._model.budgets import BudgetExceeded
    from agent_spend._model.events import Ended, Location, SendInfo, SessionTotal, Unmetered
    from agent_spend._model.record import Billing, Outcome, Reason, Tokens
    from agent_spend._model.usage import FREE, Report, Usage

__all__ = [
    "FREE", "AgentProfile", "AgentSettings", "Billing", "BudgetExceeded", "Channel", "Decoder",
    "Done", "Ended", "Exit", "Exited", "FileDecoder", "FileEvent", "Hook", "HookCommands", "Host",
    "InTurn", "Launch", "Library", "LineDecoder", "Location", "Moment", "OpenSend", "Outcome",
    "Parser", "Plan", "Prompt", "Reader", "Reason", "Report", "Request", "Run", "Runtime", "Sdk",
    "Send", "SendInfo", "SessionFiles", "SessionLog", "SessionMeter", "SessionTotal", "StatusLine",
    "Subagent", "Tokens", "Turn", "Unmetered", "Usage", "agent_profile", "connect", "decoder_plan",
    "find_runtime", "home_folder", "lazy",
]  # fmt: skip

if not TYPE_CHECKING:
    __getattr__ = lazy_names(
        globals(),
        {
            "_api.runs": "Request Run",
            "_contract.agent_settings": "AgentSettings HookCommands Moment StatusLine",
            "_contract.file_decoder": "FileDecoder",
            "_contract.files": "Exited FileEvent InTurn Parser Prompt SessionFiles SessionLog"
            " Subagent Turn",
            "_model.events": "Ended Location SendInfo SessionTotal Unmetered",
            "_model.record": "Billing Outcome Reason Tokens",
            "_model.budgets": "BudgetExceeded",
            "_model.usage": "FREE Report Usage",
        },
    )
