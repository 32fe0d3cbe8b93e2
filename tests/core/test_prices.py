import decimal
import json
import random
import re
import sys
import threading
from datetime import UTC, datetime, timedelta
from functools import partial
from http.server import HTTPServer, SimpleHTTPRequestHandler

import genai_prices
import pytest
from genai_prices import data

import agent_spend
from agent_spend import Usage
from agent_spend.plugin import SendInfo, Tokens, Unmetered, tools
from harness.sandbox import Sandbox
from tests.core.support import Total, spend, tell
from tests.internals import listed_pricer

HAIKU = "claude-haiku-4-5"
TIER_KEYS = "speed", "service_tier", "processing"
MILLION = Tokens(input=10**6)
FLAT = "input = 2\noutput = 1\n"
PRICES = """\
# Dollars per million tokens
[acme-coder]
input = 2
output = 10
cache_read = 0.2
cache_write = 2.5
cache_write_1h = 4
web_search = 0.005

["claude-sonnet-4-5"]
input = 1.5
output = 7.5

["acme-*"]
input = 7
output = 7

["acme-mini-*"]
input = 0.5
output = 0.5
"""


def request(model, tokens, *, provider=None, tier=None, at=None):
    at_ns = int(datetime.fromisoformat(f"{at}+00:00").timestamp()) * 10**9 if at else 0
    usage = Usage.of(tokens, at_ns=at_ns, model=model, service_tier=tier)
    tell("acme", SendInfo(provider=provider), usage)


def runtime_priced(model, dollars, tokens):
    tell("acme", Usage.of(tokens, model=model, cost_usd=dollars, cost_source="listed"))


def test_tokens_are_priced_as_an_estimate(exported):
    spend(
        model=HAIKU,
        input_tokens=40419,
        output_tokens=36,
        cache_read_tokens=33172,
        cache_write_tokens=7237,
    )
    assert (exported.costs, exported.reasons) == ([0.01255345], [None])
    assert exported.total("agent_spend.cost", {"agent_spend.cost.source": "estimated"}) > 0


def test_one_hour_cache_writes_give_a_real_bill(exported):
    request(HAIKU, Tokens(40419, 36, 33172, 7237, cache_write_1h=7237))
    assert exported.costs == [0.0179812]


def test_the_long_context_tier_goes_by_each_request(exported):
    with agent_spend.send("acme") as send:
        for _ in range(3):
            send.report(Usage(model="claude-sonnet-4-5", input_tokens=100_000))
    spend(model="claude-sonnet-4-5", input_tokens=300_000)
    assert exported.costs == [0.9, 1.8]


def test_the_long_context_rate_begins_past_its_threshold(exported):
    for count in 200_000, 200_001:
        request("claude-sonnet-4-5", Tokens(count))
    assert exported.costs == [0.6, 1.200006]


def test_a_price_that_depends_on_the_hour_goes_by_the_requests_time(exported):
    for moment in "16:29:59", "16:30:00":
        request("deepseek-chat", MILLION, provider="deepseek", at=f"2025-06-02T{moment}")
    assert exported.costs == [0.27, 0.135]


def test_a_request_has_the_price_of_its_day(exported):
    for moment in "2026-11-20T12:00", "2026-11-30T23:59:59", "2026-12-01T00:00":
        request("gpt-5.6-sol", Tokens(100_000, 2000, 80_000), provider="openai", at=moment)
    assert (exported.costs, exported.reasons) == ([0.152, 0.152, 0.2], [None] * 3)


def test_a_tier_that_the_list_has_only_from_a_later_day(exported):
    request(HAIKU, MILLION, tier="batch", at="2026-01-05T12:00")
    # This model's price has changed since, so the tier's price on that day is not certain.
    request("gpt-5.6-sol", Tokens(100_000), tier="flex", at="2026-08-01T12:00")
    assert (exported.costs, exported.reasons) == ([0.5, 0.25], [None, "guessed_price"])


@pytest.mark.slow
@pytest.mark.parametrize("seller", data.providers, ids=lambda seller: seller.id)
def test_every_listed_model_costs_what_the_list_itself_works_out(seller):
    rng = random.Random(seller.id)
    for model in seller.models:
        price = listed_pricer(seller, model)
        now = datetime(2027, 6, 1, 12, tzinfo=UTC)
        earlier = now - timedelta(minutes=rng.randrange(10**6))
        variants = [pair for variant in model.price_variants or () for pair in variant.when.items()]
        tiers = [(now, dict([pair])) for pair in variants if pair[0] in TIER_KEYS]
        for moment, context in [(earlier, {}), *tiers]:
            for most in 10, 100_000, 1_000_000:
                hour, write, read, whole = sorted(rng.randint(0, most) for _ in range(4))
                output, searches = rng.randint(0, most), rng.randint(0, 3)
                usage = genai_prices.Usage(
                    input_tokens=whole,
                    output_tokens=output,
                    cache_read_tokens=read - write,
                    cache_write_tokens=write,
                    cache_write_1h_tokens=hour,
                    web_searches=searches,
                )
                theirs = model.calc_price(
                    usage, seller, genai_request_timestamp=moment, price_context=context
                )
                tokens = Tokens(whole, output, read - write, write, hour, searches)
                ours = price(tokens, int(moment.timestamp()), *context.values())
                assert abs(ours - theirs.total_price * 10**9) <= 0.5001, (model.id, context, tokens)


@pytest.mark.parametrize(
    ("model", "provider", "cost"),
    [
        ("claude-haiku-4-5-20251001", "anthropic", 1),
        ("claude-haiku-4-5[1m]", None, 1),
        ("anthropic/claude-haiku-4-5", None, 1),
        ("claude-haiku-4.5", "github", 1),
        ("global.anthropic.claude-haiku-4-5-20251001-v1:0", None, 1),
        ("us.anthropic.claude-haiku-4-5-20251001-v1:0", "anthropic", 1.1),
        ("arn:aws:bedrock:r:1:x/us.anthropic.claude-haiku-4-5-20251001-v1:0", None, 1.1),
        ("claude-haiku-4-5@20251001", None, 1),
        (HAIKU, "gcp.vertex_ai", 1),
        ("gemini-3.1-pro-preview-customtools", "gcp.gemini", 4),  # the long-context rate
        ("gpt-4.1", "a-gateway", 2),
        ("gpt-4.1[1m]", "anthropic", 2),
        ("anthropic/claude-haiku-4-5", "a-gateway", 1),
        ("gpt-4.1", "azure.ai.openai", 2),
        ("openai/gpt-oss-120b", "togetherai", 0.15),
        ("together_ai/openai/gpt-oss-120b", None, 0.15),
        ("gpt-oss-120b", "fireworks-ai", 0.15),
        ("gpt-oss-120b", "cerebras", 0.35),
        ("claude-haiku-4-5", "openrouter", 1),
    ],
)
def test_a_model_is_found_under_each_of_its_names(exported, warnings, model, provider, cost):
    request(model, MILLION, provider=provider)
    assert (exported.costs, exported.reasons, warnings()) == ([cost], [None], [])


@pytest.mark.parametrize(
    ("model", "provider", "cost"),
    [
        ("claude-haiku-4-5-acme", None, 1),
        ("claude-haiku-4-5", "groq", 1),
        ("gpt-oss-120b", "openai", 0.039),
        ("deepseek-chat", "anthropic", 0.27),  # some server with Anthropic's API
    ],
)
def test_a_guessed_price_is_flagged_and_budgets_count_it(exported, warnings, model, provider, cost):
    with agent_spend.budget(max_cost_usd=cost):
        request(model, MILLION, provider=provider, at="2025-06-02T12:00")
        with pytest.raises(agent_spend.BudgetExceeded):
            spend(cost_usd=1)
    assert (exported.costs, exported.reasons) == ([cost], ["guessed_price"])
    assert f"{model!r} is a guess" in warnings()[0]


def test_a_guess_is_never_called_a_lower_bound(exported):
    guess = Usage.of(MILLION, model="claude-haiku-4-5-acme")
    tell("acme", Unmetered("cut_request"), Usage.of(MILLION, model="acme"), guess)
    assert (exported.costs, exported.reasons) == ([1], ["guessed_price"])


def test_the_price_file_or_reported_dollars_settle_a_guess(exported, use_prices):
    guess = Usage.of(MILLION, model="claude-haiku-4-5-acme")
    tell("acme", guess, Total(guess.replace(cost_usd=3)))
    use_prices("[claude-haiku-4-5-acme]\ninput = 2\noutput = 2")
    tell("acme", guess)
    tell("acme", guess.replace(cost_usd=1, cost_source="guessed"))
    assert (exported.costs, exported.reasons) == ([3, 2, 2], [None] * 3)


@pytest.mark.parametrize(
    ("model", "provider"),
    [
        ("deepseek-r1", "ollama"),
        ("ollama/deepseek-r1", None),
        ("ollama/claude-haiku-4-5", None),
        ("openai/gpt-oss-120b", "lmstudio"),
        ("openai/gpt-oss-120b", "a-gateway"),
        ("deepseek-r1", "openai-compatible"),
        ("deepseek-chat", "groq"),
    ],
)
def test_a_local_or_unknown_provider_does_not_get_another_sellers_price(exported, model, provider):
    request(model, MILLION, provider=provider)
    assert (exported.costs, exported.reasons) == ([None], ["unpriced"])
    assert tools.quote(Usage(model=model, input_tokens=1), provider).cost is None


@pytest.mark.slow
@pytest.mark.parametrize(("served", "cost"), [(True, 7), (False, 1)])
def test_the_list_is_updated_if_the_setting_asks(tmp_path, served, cost):
    model = {"id": HAIKU, "match": {"equals": HAIKU}, "prices": {"input_mtok": 7}}
    seller = {"id": "anthropic", "name": "A", "api_pattern": "x", "models": [model]}
    (tmp_path / "list").write_text(json.dumps([seller | {"model_match": {"contains": "claude"}}]))
    handler = partial(SimpleHTTPRequestHandler, directory=tmp_path)
    program = f"""if True:
        import agent_spend, genai_prices
        start = genai_prices.UpdatePrices.start  # a busy machine may need longer than we wait
        genai_prices.UpdatePrices.start = lambda self, wait: start(self, wait=60)
        with agent_spend.budget(max_cost_usd=0.1):
            for _ in range(2):
                with agent_spend.send("acme") as send:
                    send.report(agent_spend.Usage(model={HAIKU!r}, input_tokens=10**6))
    """
    with HTTPServer(("127.0.0.1", 0), handler) as server, Sandbox() as box:
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        url = f"http://127.0.0.1:{server.server_port}/{'list' if served else 'missing'}"
        done = box.run([sys.executable, "-c", program], AGENT_SPEND_PRICE_UPDATES=url)
        server.shutdown()
    assert f"is used up: ${cost}.00 spent" in done.stderr
    assert ("could not be updated" in done.stderr) is not served


@pytest.mark.parametrize("model", ["acme-coder", "haiku", "/", None])
def test_an_unknown_model_is_unpriced_not_free(exported, model):
    spend(model=model, input_tokens=10)
    assert (exported.costs, exported.reasons) == ([None], ["unpriced"])
    assert exported.total("agent_spend.tokens") == 10


def test_a_flood_of_unknown_models_does_not_silence_other_warnings(exported, warnings):
    for number in range(50):
        spend(model=f"acme-{number}", input_tokens=10)
    spend(session_cost_usd=1)
    assert len(warnings()) == 21
    assert "no session_id" in warnings()[-1]


def test_a_web_search_without_a_price_leaves_a_lower_bound(exported, warnings):
    searching = MILLION._replace(web_searches=3)
    request(HAIKU, searching)
    request("claude-haiku-4-5@20251001", searching)
    assert (exported.costs, exported.reasons) == ([1.03, 1], [None, "unpriced"])
    assert "web_search" in warnings()[0]


def test_the_programs_decimal_precision_does_not_matter(exported, use_prices):
    use_prices(PRICES)
    with decimal.localcontext(prec=2):
        request(HAIKU, Tokens(123_456))
        request("acme-coder", Tokens(123_456))
    assert exported.costs == [0.123456, 0.246912]


@pytest.mark.parametrize(
    "saved",
    [
        PRICES,
        PRICES.encode("utf-8-sig"),
        PRICES.replace("\n", "\r\n").rstrip(),
        PRICES.replace("input = 2\n", "\tinput=2.000  # agreed in €\n"),
        re.sub(r"= (\S+)", r'= "\1"', PRICES),
        PRICES.replace('"', ""),
    ],
    ids=["plain", "byte order mark", "CRLF", "as typed", "quoted numbers", "unquoted names"],
)
def test_every_rate_of_a_price_file(exported, use_prices, warnings, saved):
    use_prices(saved)
    request("acme-coder", Tokens(15_000, 100, 2000, 12_000, 8000, web_searches=2))
    assert exported.costs == [pytest.approx(0.002 + 0.001 + 0.0004 + 0.01 + 0.032 + 0.01)]
    assert (exported.reasons, warnings()) == ([None], [])


@pytest.mark.parametrize(
    ("model", "cost"),
    [
        ("Acme-Coder", 2),
        ("acme-other", 7),
        ("acme-mini-2", 0.5),
        ("claude-sonnet-4-5-20250929[1m]", 1.5),
        ("claude-sonnet-4-5@20250929", 1.5),
        ("anthropic/claude-sonnet-4-5", 1.5),
        (HAIKU, 1),
    ],
)
def test_the_closest_entry_wins(exported, use_prices, model, cost):
    use_prices(PRICES)
    request(model, MILLION)
    assert exported.costs == [cost]


def test_the_file_beats_a_runtimes_list_price_but_not_reported_dollars(exported, use_prices):
    use_prices(PRICES)
    runtime_priced("acme-coder", 9, MILLION)
    runtime_priced(HAIKU, 9, MILLION)
    spend(model="acme-coder", input_tokens=10**6, cost_usd=9)
    assert exported.costs == [2, 9, 9]
    assert exported.values("agent_spend.cost.source") == ["estimated", "reported", "reported"]


def test_a_rate_that_is_left_out(exported, use_prices, warnings):
    use_prices(PRICES)
    request("claude-sonnet-4-5", Tokens(10**6, cache_read=10**6, web_searches=1))
    request("acme-other", MILLION._replace(web_searches=1))
    assert (exported.costs, exported.reasons) == ([1.51, 7], [None, "unpriced"])
    assert "no cache_read for 'claude-sonnet-4-5'; using its input rate" in warnings()[0]


@pytest.mark.parametrize("heading", ["[gpt-5.5]", "[ 'gpt-5.5' ]  # ours", "[gpt-5.*]", "[*]"])
def test_a_heading_is_read_as_it_was_meant(exported, use_prices, warnings, heading):
    name = heading.strip("[ ").partition("]")[0].strip()
    use_prices(f"""
        [gpt-5]
        input = 3
        output = 3
        {heading}
        input = 1
        output = 1
        [{name}.tiers]
        flex = "0.25"
        [[{name}.long_context]]
        above = "1_000_000"
        input = 2
        output = 2
    """)
    request("gpt-5", MILLION)
    request("gpt-5.5", MILLION, tier="flex")
    request("gpt-5.5", Tokens(2 * 10**6))
    assert (exported.costs, warnings()) == ([3, 0.25, 4], [])


@pytest.mark.parametrize(
    ("entry", "message"),
    [
        ("input = $2\noutput = 1", "line 5"),
        ("input = 1,5\noutput = 1", "line 5"),
        ('input = "1,5"\noutput = 1', "] input must be a plain number"),
        ("input = -2\noutput = 1", "] input must be"),
        ("input = nan\noutput = 1", "] input must be"),
        ("input = true\noutput = 1", "] input must be"),
        ("input = 2", "] lacks output"),
        ("input = 2\nouptut = 1", "'ouptut'; use input, output"),
        ("a = " + "[" * 10_000, "recursion"),
        (FLAT + "tiers = 2", "like tiers = { priority = 2 }"),
        (FLAT + 'tiers = { priority = "2x" }', ".tiers] priority must be a plain number"),
        (FLAT + "long_context = 200_000", "must say where it begins"),
        (FLAT + 'long_context = { above = "200k", input = 1, output = 1 }', "where it begins"),
        (FLAT + "long_context = { above = 9, input = 1 }", ".long_context] lacks output"),
        (FLAT + f"[[{HAIKU}.long_context]]\nabove = 9\n{FLAT}" * 2, "two tiers above 9"),
    ],
    ids=range(15),
)
def test_a_bad_entry_is_named_at_start_up_and_the_others_stay(
    exported, use_prices, warnings, entry, message
):
    use_prices(f"[before]\n{FLAT}[{HAIKU}]\n{entry}\n[after]\n{FLAT}")
    agent_spend.instrument()
    (warning,) = warnings()
    assert "prices.toml" in warning
    assert message in warning

    for model in "before", "after", HAIKU:
        request(model, MILLION)
    runtime_priced(HAIKU, 9, MILLION)
    assert exported.costs == [2, 2, 1, 9]
    assert exported.reasons == [None, None, "guessed_price", "guessed_price"]
    assert len(warnings()) == 1


def test_a_mistyped_heading_leaves_its_neighbours(exported, use_prices, warnings):
    use_prices(f"input = 2\n[before]\n{FLAT}[{HAIKU}\n{FLAT}[after]\n{FLAT}")
    for model in "before", "after", HAIKU:
        request(model, MILLION)
    assert (exported.costs, exported.reasons) == ([2, 2, 1], [None, None, "guessed_price"])
    assert "under a model's heading" in warnings()[0]
    assert "line 5" in warnings()[1]


@pytest.mark.parametrize(
    ("content", "message"),
    [(None, "No such file"), (PRICES.encode("utf-16"), "save it as UTF-8"), ("#" * 2**21, "1 MiB")],
    ids=range(3),
)
def test_without_the_file_list_prices_are_guesses(exported, use_prices, warnings, content, message):
    use_prices(content)
    request(HAIKU, MILLION)
    assert (exported.costs, exported.reasons) == ([1], ["guessed_price"])
    assert message in warnings()[0]
