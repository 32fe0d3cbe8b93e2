"""The real CLI under `run`, with the flags, wrappers, folders and providers that people have."""

import json
import signal
from typing import NamedTuple

import pytest

from harness.providers.anthropic import wait_until_hung_and_written
from tests.claude.simulator import GENERATIONS
from tests.claude.support import CLAUDE, JSON, STREAM, exactly, settings
from tests.live import kill_the_cli

pytestmark = pytest.mark.live

OLDEST, MIDDLE, NEWEST = GENERATIONS
RUN = ("agent-spend", "run", "--runtime", "claude", "--")


class Sent(NamedTuple):
    bill: float
    span: dict
    stderr: str

    def says(self, *names):
        return tuple(self.span.get(f"agent_spend.{name}") for name in names)

    def is_exact(self, source="reported"):
        assert self.says("cost.usd") == exactly((self.bill,))
        assert self.says("unmetered", "cost.source") == (False, source)
        return True


@pytest.fixture
def send(box, sink):
    """One command, on a ledger that knows no session."""

    def run(*command, kill=False, input=None, **env):
        before, sends = box.provider.billed_usd(), len(sink.sends)
        env |= settings(sink) | {"AGENT_SPEND_LEDGER": "memory"}
        if kill:
            process = box.popen([*RUN, *command], **env)
            wait_until_hung_and_written(box.provider, box.home)
            kill_the_cli(process, "claude", signal.SIGKILL)
            stderr = process.communicate()[1]
        else:
            stderr = box.run([*RUN, *command], input=input, **env).stderr
        (span,) = sink.sends[sends:]
        return Sent(box.provider.billed_usd() - before, span.attributes, stderr)

    return run


@pytest.mark.parametrize("box", [MIDDLE, NEWEST], indirect=True)
def test_what_was_inherited_is_known_whatever_the_command_says(box, send):
    box.cwd = box.cwd / ("deep-" * 45)
    box.cwd.mkdir()
    killed = send(*CLAUDE, "-p", "script: tool hang", *JSON, kill=True)
    assert killed.says("cost.usd", "unmetered") == (exactly(killed.bill), True)
    session = killed.span["gen_ai.conversation.id"]
    assert send(*CLAUDE, f"-pr{session}", "script: say", *JSON).is_exact()
    assert send(*CLAUDE, "-pc", "script: agent:say say", *JSON).is_exact()
    wrapper = box.home / "claude"
    wrapper.write_text(f'#!/bin/sh\nexec claude --resume {session} $MORE "$@"\n')
    wrapper.chmod(0o755)
    assert send(wrapper, "-p", "script: say", *JSON).is_exact()
    assert send(wrapper, "-p", "script: say", *JSON, MORE="--fork-session").is_exact()


@pytest.mark.parametrize("box", [OLDEST, NEWEST], indirect=True)
def test_gateways_and_clouds(box, send):
    long = "-p", "script: long long long say"
    box.provider.gateway = "late_usage"
    assert send(*CLAUDE, *long, "--model", "gpt-5.4[1m]", *STREAM).is_exact("estimated")
    box.provider.gateway = "no_usage"
    assert send(*CLAUDE, "-p", "script: say", *STREAM).says("unmetered.reason") == ("no_usage",)
    box.provider.gateway = None

    on_bedrock = "--model", "us.anthropic.claude-sonnet-4-5-20250929-v1:0"
    bedrock = send(*CLAUDE, *long, *on_bedrock, *JSON, CLAUDE_CODE_USE_BEDROCK="1")
    assert bedrock.is_exact("estimated")
    assert (bedrock.span["gen_ai.provider.name"], *bedrock.says("billing")) == (
        "aws.bedrock",
        "api",
    )
    on_vertex = "--model", "claude-sonnet-4-5@20250929"
    env = {"CLAUDE_CODE_USE_VERTEX": "1", "CLOUD_ML_REGION": "us-east5"}
    assert send(*CLAUDE, "-p", "script: say", *on_vertex, **env).is_exact("estimated")
    # The oldest CLI leaves the premium out.
    in_one_country = send(*CLAUDE, "-p", "script: us say", *JSON)
    assert in_one_country.is_exact("estimated" if box.version == OLDEST else "reported")


@pytest.mark.parametrize("box", [OLDEST, NEWEST], indirect=True)
def test_an_inference_profile_is_a_guess_by_the_model_that_replied(send):
    profile = "arn:aws:bedrock:us-east-1:123456789012:application-inference-profile/abc"
    command = *CLAUDE, "-p", "script: tool say", "--model", profile, *JSON
    sent = send(*command, CLAUDE_CODE_USE_BEDROCK="1")
    assert sent.says("cost.usd", "unmetered.reason") == (exactly(sent.bill), "guessed_price")


def test_a_killed_send_has_its_advisor_and_its_region(send):
    killed = send(
        *CLAUDE, "-p", "script: advise us hang", "--model", "claude-sonnet-4-6", kill=True
    )
    assert killed.says("cost.usd", "unmetered") == (exactly(killed.bill), True)
    assert killed.bill > 0.55


@pytest.mark.parametrize("box", [OLDEST], indirect=True)
def test_a_total_that_lags_gives_way_to_its_breakdown(send):
    command = *CLAUDE, "-p", "script: background:tool+hang say", *JSON
    sent = send(*command, CLAUDE_CODE_PRINT_BG_WAIT_CEILING_MS="4000")
    assert sent.says("cost.usd") == exactly((sent.bill,))


def test_plain_text_is_metered_from_the_files(send):
    first = send(*CLAUDE, "-p", "script: agent:tool+say say")
    assert first.is_exact()
    assert (first.stderr, *first.says("outcome", "billing")) == ("", "passed", "api")
    failed = send(*CLAUDE, "-pc", "script: tool 400")
    assert failed.is_exact()
    assert failed.says("outcome") == ("failed",)
    login = {"ANTHROPIC_API_KEY": "", "CLAUDE_CODE_OAUTH_TOKEN": "dummy"}
    piped = send(*CLAUDE, "-p", input="script: say", **login)
    assert piped.is_exact()
    assert piped.says("billing") == ("subscription",)
    unsaved = send(*CLAUDE, "-p", "script: say", "--no-session-persistence")
    assert unsaved.says("unmetered.reason") == ("no_usage",)
    assert "add --output-format json" in unsaved.stderr


@pytest.mark.parametrize("box", [OLDEST], indirect=True)
def test_plain_text_from_a_cli_that_saves_no_total(send):
    assert send(*CLAUDE, "-p", "script: tool agent:say say").is_exact("estimated")
    lacking = send(*CLAUDE, "-pc", "script: agent:tool+say say")
    assert lacking.says("unmetered.reason") == ("no_usage",)
    assert 0.8 * lacking.bill < lacking.span["agent_spend.cost.usd"] < lacking.bill


@pytest.mark.parametrize("output", [JSON, STREAM], ids=["json", "stream-json"])
def test_every_request_is_known_when_the_send_ends(box, sink, output):
    command = [*RUN, *CLAUDE, "-p", "script: agent:tool+say say", *output]
    done = box.run(command, **sink.env(), AGENT_SPEND_DETAIL="requests")
    assert json.loads(done.stdout.splitlines()[-1])["type"] == "result"
    chats = sorted((it for it in sink.spans if it.name.startswith("chat")), key=lambda it: it.start)
    costs = [span.attributes["agent_spend.request.cost.usd"] for span in chats]
    assert costs == exactly([request["usd"] for request in box.provider.bill()]), str(
        box.provider.bill()
    )
    agents = [span.attributes["gen_ai.agent.name"] for span in chats]
    assert agents == ["claude", "general-purpose", "general-purpose", "claude"]
    assert sink.sends[0].start < chats[0].start < chats[-1].start < sink.sends[0].end
