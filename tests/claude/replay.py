"""Feeds recorded runs of the CLI to `LineReader`."""

import json
import signal

import agent_spend

PROJECT = "projects/-workspace"


def output_of(case, run):
    lines = case.lines(run["stdout"])
    return [m for line in lines for m in (line if isinstance(line, list) else [line])]


def replay(run, output, prompts, config, *, keep_uuids=True):
    """`prompts` are the stdin lines; each is written after as many lines as the recording says."""
    due = list(zip(run["stdin_after"], prompts, strict=False))
    command, env = ["claude", *run["args"]], {"CLAUDE_CONFIG_DIR": str(config)}
    with agent_spend.LineReader(command, env=env, cwd="/workspace") as reader:
        for number, line in enumerate([*output, None]):
            while due and (due[0][0] <= number or line is None):
                prompt = due.pop(0)[1]
                reader.feed_input(json.dumps(prompt if keep_uuids else prompt | {"uuid": None}))
            if line is not None:
                reader.feed(json.dumps(line if keep_uuids else _anonymous(line)))
        code = run["exit_code"]
        reader.close(-signal.SIGKILL if code is None else code)


def _anonymous(line):
    """What the CLI prints for prompts without a uuid, which is how the SDK sends them."""
    if line["type"] == "command_lifecycle":
        return {}
    dropped = ("user_message_uuids", "user_message_uuid", "timestamp", "written_at")
    return {key: value for key, value in line.items() if key not in dropped}


def save_total(config, run, output):
    """Leave the transcript as the run found it. The recordings keep only its saved total."""
    args = run["args"]
    if "--resume" in args:
        session = args[args.index("--resume") + 1]
    elif "--continue" in args:
        session = output[-1]["session_id"]
    else:
        return
    saved = run["saved_usd_before"]
    line = {"type": "user"} if saved is None else {"type": "cost-state", "totalCostUSD": saved}
    (config / PROJECT).mkdir(parents=True, exist_ok=True)
    (config / PROJECT / f"{session}.jsonl").write_text(json.dumps(line) + "\n")
