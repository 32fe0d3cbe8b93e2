"""A runtime that takes prompts on stdin, and has a bug wherever `--fault` says."""

import threading

import agent_spend
from agent_spend.plugin import Plan, Runtime, Send


class ToyReader:
    def __init__(self, launch):
        self.launch = launch
        self.sends = []
        trip(launch, "reader")

    def sent(self, message, at_ns):
        trip(self.launch, "sent")
        if "prompt" in message:
            self.sends.append(Send("toy", session_id="s1", refusable=True, started_ns=at_ns))

    def received(self, message, at_ns):
        trip(self.launch, "received")
        if "cost" in message:
            send = self.sends.pop(0)
            send.report(agent_spend.Usage(cost_usd=message["cost"], **message.get("usage", {})))
            send.end("passed", ended_ns=at_ns)

    def skipped(self):
        pass

    def close(self, exit_code, at_ns):
        trip(self.launch, "close")
        for send in self.sends:
            send.end("died", ended_ns=at_ns)


def trip(launch, place):
    if launch.value("--fault") == place:
        raise RuntimeError(f"a bug in {place}")
    if launch.value("--quit") == place:
        raise SystemExit(9)
    if launch.value("--hang") == place:
        threading.Event().wait()


def plan(launch):
    trip(launch, "plan")
    return Plan(lambda: ToyReader(launch), reads_input=True, session_id="s1")


RUNTIME = Runtime("toy", commands=("toy",), plan=plan)
