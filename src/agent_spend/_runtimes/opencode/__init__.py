from agent_spend._runtimes.contract import Runtime

RUNTIME = Runtime("opencode")
