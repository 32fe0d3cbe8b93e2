import decimal
import random
import time
from datetime import UTC, datetime
from functools import partial

import genai_prices
import pytest
from genai_prices import data, data_snapshot

import agent_spend
from agent_spend import Usage
from agent_spend._model.events import Charge, SendInfo
from agent_spend._model.record import Tokens
from agent_spend._pricing import list_rates
from tests.core.support import spend, tell

HAIKU = "claude-haiku-4-5"
TIER_KEYS = "speed", "service_tier"
MILLION = Tokens(input=10**6)
FLAT = "[m]\ninput = 2\noutput = 1\n"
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


def request(model, tokens, *, provider=None, tier=None):
    tell("acme", SendInfo(provider=provider), Charge(model=model, tokens=tokens, tier=tier))


def runtime_priced(model, dollars, tokens):
    tell("acme", Charge(model=model, tokens=tokens, cost=dollars * 10**9, basis="listed"))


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


def test_a_price_that_depends_on_the_hour_follows_the_clock(exported, monkeypatch):
    class Clock(datetime):
        @classmethod
        def now(cls, tz):
            return datetime.fromtimestamp(time.time(), tz)

    monkeypatch.setattr(data_snapshot, "datetime", Clock)
    for moment in (16, 29, 59), (16, 30, 0):
        monkeypatch.setattr(time, "time", datetime(2025, 6, 2, *moment, tzinfo=UTC).timestamp)
        request("deepseek-chat", MILLION, provider="deepseek")
    assert exported.costs == [0.27, 0.135]


@pytest.mark.parametrize("seller", data.providers, ids=lambda seller: seller.id)
def test_every_listed_model_costs_what_the_list_itself_works_out(seller, monkeypatch):
    noon = datetime(2026, 6, 1, 12, tzinfo=UTC)
    ask = partial(genai_prices.calc_price, genai_request_timestamp=noon)
    monkeypatch.setattr(genai_prices, "calc_price", ask)
    monkeypatch.setattr(time, "time", noon.timestamp)
    by_id = {model.id: (seller, model) for model in seller.models}  # not every id finds its model
    monkeypatch.setattr(
        data_snapshot.DataSnapshot, "find_provider_model", lambda _, name, *__: by_id[name]
    )
    rng = random.Random(seller.id)
    for model in seller.models:
        tiers = [tier for variant in model.price_variants or () for tier in variant.when.items()]
        for key, tier in [(None, None), *(pair for pair in tiers if pair[0] in TIER_KEYS)]:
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
                context = key and {key: tier}
                listed = ask(usage, model.id, provider_id=seller.id, price_context=context)
                tokens = Tokens(whole, output, read - write, write, hour, searches)
                standard = list_rates.in_force(model.id, seller.id, None)
                rates = list_rates.in_force(model.id, seller.id, tier) or standard
                ours = rates.price(tokens, whole)
                assert abs(ours - listed.total_price * 10**9) <= 0.5001, (model.id, tier, tokens)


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
        ("gpt-4.1", "a-gateway", 2),
        ("gpt-4.1[1m]", "anthropic", 2),
    ],
)
def test_a_model_is_found_under_each_of_its_names(exported, warnings, model, provider, cost):
    request(model, MILLION, provider=provider)
    assert exported.costs == [cost]
    assert warnings() == []


@pytest.mark.parametrize("model", ["claude-haiku-4-5-acme", "ollama/claude-haiku-4-5"])
def test_a_name_that_only_resembles_a_listed_one_is_priced_with_a_warning(
    exported, warnings, model
):
    request(model, MILLION)
    request(model, MILLION)
    assert exported.costs == [1, 1]
    (warning,) = warnings()
    assert f"{model!r} is priced as 'claude-haiku-4-5'" in warning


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
    ],
    ids=["plain", "byte order mark", "CRLF", "as typed"],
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


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (None, "No such file"),
        ("[m]\ninput = $2\noutput = 1", "line 2"),
        ("[m]\ninput = 1,5\noutput = 1", "line 2"),
        ('[m]\ninput = "2"\noutput = 1', "[m] input must be a plain number"),
        ("[m]\ninput = -2\noutput = 1", "[m] input must be"),
        ("[m]\ninput = nan\noutput = 1", "[m] input must be"),
        ("[m]\ninput = true\noutput = 1", "[m] input must be"),
        ("[m]\ninput = 2", "[m] lacks output"),
        ("[m]\ninput = 2\nouptut = 1", "'ouptut'; use input, output"),
        ("[gpt-5.5]\ninput = 2\noutput = 1", "in quotes if it has a dot"),
        ("input = 2", "under a model's heading"),
        (PRICES.encode("utf-16"), "save it as UTF-8"),
        ("#" * (2 << 20), "1 MiB"),
        ("a = " + "[" * 10_000, "recursion"),
        (FLAT + "tiers = 2", "like tiers = { priority = 2 }"),
        (FLAT + 'tiers = { priority = "2x" }', "[m.tiers] priority must be a plain number"),
        (FLAT + "long_context = 200_000", "must say where it begins"),
        (FLAT + 'long_context = { above = "200k", input = 1, output = 1 }', "where it begins"),
        (FLAT + "long_context = { above = 9, input = 1 }", "[m.long_context] lacks output"),
        (FLAT + "[[m.long_context]]\nabove = 9\ninput = 1\noutput = 1\n" * 2, "two tiers above 9"),
    ],
    ids=range(20),
)
def test_a_broken_file_is_named_at_start_up_and_list_prices_become_estimates(
    exported, use_prices, warnings, content, message
):
    use_prices(content)
    agent_spend.instrument()
    (warning,) = warnings()
    assert "prices.toml" in warning
    assert message in warning

    request(HAIKU, MILLION)
    runtime_priced(HAIKU, 9, MILLION)
    assert exported.costs == [1, 9]
    assert exported.values("agent_spend.cost.source") == ["estimated"] * 2
    assert len(warnings()) == 1
