"""What the supervisor and the meter's thread share."""

from agent_spend._base.notices import Notice
from agent_spend._cli.run.arguments import Request
from agent_spend._cli.run.inbox import Inbox
from agent_spend._contract.runtime import Launch, Plan


class Job:
    def __init__(
        self, request: Request, launch: Launch, plan: Plan | None, pid: int, *, quiet: bool
    ) -> None:
        self.request, self.launch, self.plan, self.inbox = request, launch, plan, Inbox()
        self.pid: int | None = pid
        """The child's, until it has exited."""
        self.quiet = quiet
        """Warnings wait for the child's end, since they would land amid its output."""
        self.notice: Notice | None = None
        self.exit_code = 0
        self.ended_ns = 0
        self.exited_at = 0.0
        """These three are set before the inbox closes. The last is on the monotonic clock."""
        self.refusal: str | None = None
        """Why a budget stopped the child, or kept a prompt from it."""
