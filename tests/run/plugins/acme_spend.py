import agent_spend
from agent_spend.plugin import Hook, Plan, Runtime, Sdk, Send


def usage(event):
    return agent_spend.Usage(session_id=event.get("session"), cost_usd=event.get("cost"))


class AcmeReader:
    """`acme --json` prints {"session": "s1", "cost": 0.25} for each step."""

    def __init__(self, launch):
        self.send = Send("acme", started_ns=launch.started_ns)

    def sent(self, message, at_ns):
        pass

    def received(self, message, at_ns):
        self.send.report(usage(message))

    def skipped(self):
        self.send.mark_unmetered()

    def close(self, exit_code, at_ns):
        killed = exit_code is None or exit_code < 0
        self.send.end("died" if killed else "failed" if exit_code else "passed", ended_ns=at_ns)


def plan(launch):
    return Plan(lambda: AcmeReader(launch), hint=None if launch.has("--json") else "add --json")


def ask(wrapped, client, args, kwargs):
    with agent_spend.send("acme") as send:
        result = wrapped(*args, **kwargs)
        send.report(usage(result))
        return result


SDK = Sdk("acme-sdk", "acme_sdk", hooks=lambda: [Hook("acme_sdk", "Client.ask", ask)])
RUNTIME = Runtime("acme", sdk=SDK, commands=("acme",), plan=plan)
