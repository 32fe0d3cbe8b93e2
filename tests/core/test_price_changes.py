"""What changes a request's price: its service tier, its region and its length."""

import pytest

from agent_spend.plugin import Tokens, Usage
from tests.core.support import tell

SHORT, LONG = Tokens(100_000), Tokens(300_000)
LIST_RATES = '["gpt-5.5"]\ninput = 5\ncache_read = 0.5\noutput = 30\n'
LONG_RATES = "long_context = { above = 272_000, input = 10, output = 45 }\n"


def charge(model, tokens=SHORT, **terms):
    tell("acme", Usage.of(tokens, model=model, **terms))


@pytest.mark.parametrize(
    ("model", "tier", "cost"),
    [
        *(("gpt-5.4", standard, 0.25) for standard in (None, "default", "auto", "standard")),
        ("gpt-5.4", "priority", 0.5),
        ("gpt-5.4", "flex", 0.125),
        ("gpt-6-astra-healthcare", "priority", 2),  # listed only under its other name
        ("gpt-6-astra-healthcare", "fast", 2),
        ("claude-opus-5-5", "fast", 0.8),
        ("claude-opus-5-5", "batch", 0.2),
    ],
)
def test_a_listed_tier(exported, warnings, model, tier, cost):
    charge(model, service_tier=tier)
    assert (exported.costs, exported.reasons, warnings()) == ([cost], [None], [])


@pytest.mark.parametrize(
    ("model", "tier", "at_least"),
    [
        ("gpt-5.4", "ultrafast", 0.25),
        ("claude-opus-5-5@20260101", "fast", 0.4),
        ("gpt-5.4", "unheard-of", None),
        ("gpt-6.2-sol", "flex", None),
        ("claude-opus-5-5", "priority", None),
    ],
)
def test_a_tier_with_no_known_price_is_not_standard(exported, warnings, model, tier, at_least):
    charge(model, service_tier=tier)
    assert (exported.costs, exported.reasons) == ([at_least], ["unpriced"])
    assert any(f"service tier {tier!r}" in warning for warning in warnings())


@pytest.mark.parametrize("tier", ["priority", "flex"])
@pytest.mark.parametrize(
    ("content", "tokens"),
    [(LIST_RATES, Tokens(50_000, 75, 9000)), (LIST_RATES + LONG_RATES, Tokens(300_000, 75, 9000))],
)
def test_a_file_that_repeats_the_list_changes_nothing(exported, use_prices, content, tokens, tier):
    charge("gpt-5.5", tokens, service_tier=tier)
    use_prices(content)
    charge("gpt-5.5", tokens, service_tier=tier)
    listed, own = exported.costs
    assert (own, exported.reasons) == (pytest.approx(listed, abs=2e-9), [None, None])


def test_a_files_own_multipliers(exported, use_prices):
    use_prices(LIST_RATES + "tiers = { Priority = 2 }\n[acme]\ninput = 1\noutput = 1\n")
    for model, tier in ("gpt-5.5", "fast"), ("gpt-5.5", "flex"), ("acme", "priority"):
        charge(model, service_tier=tier)
    assert (exported.costs, exported.reasons) == ([1, 0.25, 0.1], [None, None, "unpriced"])


def test_a_files_long_context_tiers(exported, use_prices):
    use_prices("""
        [acme]
        input = 1
        output = 2
        cache_read = 0.1
        [[acme.long_context]]
        above = 200_000
        input = 4
        output = 8
        [[acme.long_context]]
        above = 100_000
        input = 2
        output = 4
        cache_read = 1
    """)
    for length in 100_000, 100_001, 300_000:
        charge("acme", Tokens(length, 1000, cache_read=100_000))
    assert exported.costs == [0.012, 0.104002, 0.848]


@pytest.mark.parametrize("content", ["", LIST_RATES + LONG_RATES])
def test_a_sum_is_never_priced_as_one_long_request(exported, use_prices, content):
    use_prices(content)
    charge("gpt-5.5", SHORT, is_sum=True)
    charge("gpt-5.5", LONG, is_sum=True)
    charge("gpt-5.5", LONG)
    charge("claude-haiku-4-5", LONG, is_sum=True)  # it has one rate for all lengths
    assert exported.costs == [0.5, 1.5, 3, 0.3]
    assert exported.reasons == [None, "no_usage", None, None]


@pytest.mark.parametrize(
    ("model", "cost"),
    [
        ("claude-opus-4-6", 0.55),
        ("claude-opus-5", 0.55),
        ("claude-sonnet-4-5@20250929", 0.33),
        ("claude-sonnet-4@20250514", 0.3),
        ("claude-opus-4-1@20250805", 1.5),
        ("claude-3-5-haiku@20241022", 0.08),
    ],
)
def test_a_region_adds_a_tenth_from_claude_4_5_on(exported, model, cost):
    charge(model, regional=True)
    assert exported.costs == [cost]


def test_a_region_adds_to_speed_and_to_a_files_rates_but_not_to_searches(exported, use_prices):
    charge("claude-opus-5-5", SHORT._replace(web_searches=1), service_tier="fast", regional=True)
    use_prices("[claude-opus-5-5]\ninput = 1\noutput = 1")
    charge("claude-opus-5-5", regional=True)
    assert exported.costs == [0.89, 0.11]
