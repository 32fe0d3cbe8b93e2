"""`agent-spend reconcile`. The replies have the fields that the providers' references give."""

import json
from datetime import UTC, datetime, timedelta
from pathlib import Path

import pytest

from agent_spend.plugin import SendInfo
from tests.command import main
from tests.report.books import book, entry, request, run_send

OPUS, HAIKU = "claude-opus-4-5-20251101", "claude-haiku-4-5-20251001"


def midnight(day):
    return datetime(2026, 12, 1, tzinfo=UTC) + timedelta(day - 1)


def anthropic(days, has_more=False):
    """Each day's cents by model."""
    buckets = [
        {
            "starting_at": f"{midnight(day):%Y-%m-%dT%H:%M:%SZ}",
            "ending_at": f"{midnight(day + 1):%Y-%m-%dT%H:%M:%SZ}",
            "results": [{"amount": c, "currency": "USD", "model": m} for m, c in cents.items()],
        }
        for day, cents in days.items()
    ]
    return json.dumps(
        {"data": buckets, "has_more": has_more, "next_page": (has_more and "p") or None}
    )


def openai(days):
    """Each day's dollars by line item."""
    buckets = [
        {
            "object": "bucket",
            "start_time": int(midnight(day).timestamp()),
            "end_time": int(midnight(day + 1).timestamp()),
            "results": [
                {
                    "object": "organization.costs.result",
                    "amount": {"value": value, "currency": "usd"},
                    "line_item": item,
                }
                for item, value in dollars.items()
            ],
        }
        for day, dollars in days.items()
    ]
    return json.dumps({"object": "page", "data": buckets, "has_more": False, "next_page": None})


def export(name):
    """A file in the form that a provider's console exports."""
    return (Path(__file__).parent / "bills" / f"{name}.csv").read_text()


@pytest.fixture
def reconcile(tmp_path, capsys):
    """Runs the command on files with these contents, and returns its status and all it printed."""

    def run(*contents, args=""):
        files = [tmp_path / f"file{number}" for number in range(len(contents))]
        for file, content in zip(files, contents, strict=True):
            file.write_bytes(content if isinstance(content, bytes) else content.encode())
        try:
            status = main(["reconcile", *map(str, files), *args.split()])
        except SystemExit as exit:
            status = exit.code
        return status, "".join(capsys.readouterr())

    return run


@pytest.fixture
def pairs(reconcile):
    def read(*contents, args=""):
        status, printed = reconcile(*contents, args=f"--json {args}")
        assert status == 0, printed
        rows = json.loads(printed)["rows"]
        return [(it["day"][5:], it["model"], it["billed_usd"], it["ledger_usd"]) for it in rows]

    return read


def spent(usd, day, model=OPUS, **fields):
    return entry(usd, f"2026-12-{day:02}T12:00Z", weights={model: 1}, **fields)


@pytest.mark.usefixtures("shared_ledger", "exported")
def test_both_providers_by_utc_day_and_model(reconcile, pairs):
    run_send(
        SendInfo(provider="anthropic"),
        request(10, "2026-12-01T23:59Z", "claude-opus-4-5[1m]"),
        request(2, "2026-12-02T00:01Z", HAIKU),
        began="2026-12-01T23:00Z",
        ended="2026-12-02T01:00Z",
    )
    book(
        spent(1, 2, reason="no_result"),
        spent(3, 1, "gpt-5.5", runtime="codex"),
        spent(50, 1, billing="subscription"),
        spent(60, 1, provider="aws.bedrock"),
        spent(70, 1, runtime="copilot"),
        spent(80, 2, "gpt-5.5"),
        spent(90, 3),
    )
    files = (
        anthropic({2: {OPUS: "150", HAIKU: "200.000"}}),
        openai({1: {"gpt-5.5-2026-04-23, input": 1, "batch api | gpt-5.5, output": 2.0}}),
        anthropic({1: {OPUS: "1000"}}, has_more=True),
    )
    status, printed = reconcile(*files, args="--tolerance 1%")
    assert status == 1
    assert printed.splitlines() == [
        "The ledger compared with the anthropic and openai bill, from 2026-12-01 through"
        " 2026-12-02 (UTC)",
        "",
        "day         bill       model             billed  ledger   difference       %   unmetered",
        "2026-12-01  anthropic  claude-opus-4-5   $10.00  $10.00        $0.00   +0.0%           0",
        "2026-12-01  openai     gpt-5.5            $3.00   $3.00        $0.00   +0.0%           0",
        "2026-12-02  anthropic  claude-haiku-4-5   $2.00   $2.00        $0.00   +0.0%           0",
        "2026-12-02  anthropic  claude-opus-4-5    $1.50   $1.00+      -$0.50  -33.3%!          1",
        "-" * 88,
        "total                                    $16.50  $16.00+      -$0.50   -3.0%           1",
        "",
        "The difference is the ledger's figure minus the bill's.",
        "+ means at least: 1 unmetered send may explain where the ledger has less.",
        "Left out of the ledger's figures: $80.00 on days that no file covers, $70.00 from"
        " github.copilot, $60.00 from aws.bedrock, $50.00 on a subscription.",
        "! means a difference over the tolerance of 1%: 1 row.",
    ]
    assert [reconcile(*files, args=it)[0] for it in ("", "--tolerance 34%")] == [0, 0]
    assert "| 2026-12-01 | openai | gpt-5.5 | $3.00 |" in reconcile(*files, args="--markdown")[1]
    assert '"claude-opus-4-5",1.5,1.0,-0.5,1,True,False\n' in reconcile(*files, args="--csv")[1]
    bedrock = pairs("date,cost\n2026-12-01,61", args="--where provider=aws.bedrock")
    assert bedrock == [("12-01", "(all)", 61, 60)]


def test_pages_may_share_a_file_and_count_once(pairs):
    one, two = anthropic({1: {None: "100"}, 2: {}}, has_more=True), anthropic({3: {None: "5"}})
    book(spent(1, 1), spent(2, 2, HAIKU))
    expected = [("12-01", "(all)", 1, 1), ("12-02", "(all)", 0, 2), ("12-03", "(all)", 0.05, 0)]
    for files in [one + two], [f"\ufeff[{two},\n{one}]"], [one, two, one]:
        assert pairs(*files) == expected


@pytest.mark.parametrize(
    ("cents", "status"),
    [
        ({OPUS: "1000", HAIKU: "100.9"}, 0),
        ({OPUS: "900", HAIKU: "200"}, 1),
        ({OPUS: "900", HAIKU: "100", None: "100"}, 0),
        ({OPUS: "1000", HAIKU: "100", None: "100"}, 1),
        ({OPUS: "1000"}, 1),
        ({}, 1),
    ],
)
def test_what_a_tolerance_judges(reconcile, cents, status):
    book(spent(10, 1), spent(1, 1, HAIKU))
    assert reconcile(anthropic({1: cents}), args="--tolerance 0.1%")[0] == status


@pytest.mark.parametrize(
    "content",
    [
        "date,cost,model\n2026-12-01,1200.5,claude-opus-4-5\n2026-12-03,-2,claude-opus-4-5\n",
        "2026-12-01,1200.5,claude-opus-4-5\n2026-12-03,-2,claude-opus-4-5",
        '\ufeffInvoice\r\n\r\nModel, Cost (USD), Date\r\nclaude-opus-4-5,"$1,200.50",Dec 1 2026\r\n'
        ",,\r\nClaude Opus 4.5,($2.00),2026/12/03\r\nTotal,1198.5,\r\n",
        f"usage_date_utc;model;cost_usd\n2026-12-01;{OPUS};1.200,50\n2026-12-03;{OPUS};-2",
        f"day\tamount\tmodel\n2026-11-30T20:00-08:00\t1.2005E3\t{OPUS}\n"
        f"2026-12-03 23:30\t-2\t{OPUS}",
    ],
)
def test_a_csv_as_it_is_saved(pairs, content):
    book(spent(1200, 1), spent(7, 2))
    assert pairs(content, content) == [
        ("12-01", "claude-opus-4-5", 1200.5, 1200),
        ("12-02", "claude-opus-4-5", 0, 7),
        ("12-03", "claude-opus-4-5", -2, 0),
    ]


@pytest.fixture
def three_providers():
    book(
        spent(10, 1),
        spent(3, 1, "gpt-5.5", runtime="codex"),
        spent(5, 1, "claude-opus-4.5", runtime="copilot", provider="github.copilot"),
    )


@pytest.mark.usefixtures("three_providers")
@pytest.mark.parametrize(
    ("name", "rows"),
    [
        ("openai-idle-day", [("(all)", 3, 3)]),
        ("openai-zero-exponent", [("gpt-5.5", 3, 3)]),
        ("openai-line-items", [("gpt-5.5", 3, 3)]),
        ("anthropic-console-web-search", [("claude opus 4.5", 9, 10), ("(no model)", 1, 0)]),
        ("github-ai-usage", [("claude opus 4.5", 5, 5)]),
    ],
)
def test_a_consoles_export_is_compared_with_that_providers_spend(pairs, name, rows):
    saved = export(name)
    on_windows = "\ufeff" + saved.replace("\n", "\r\n")
    for files in [saved], [on_windows], [saved, on_windows]:
        assert pairs(*files, args="--tolerance 1%") == [("12-01", *row) for row in rows]


@pytest.mark.usefixtures("three_providers")
def test_the_exports_of_three_providers_together(reconcile):
    files = map(export, ("openai-line-items", "anthropic-console-web-search", "github-ai-usage"))
    status, printed = reconcile(*files, args="--json --tolerance 0%")
    total = json.loads(printed)["total"]
    assert (status, total["billed_usd"], total["ledger_usd"]) == (0, 18, 18)


def test_an_idle_day_of_an_export_is_compared_too(pairs):
    book(spent(3, 1, "gpt-5.5"), spent(2, 2, "gpt-5.5"))
    assert pairs(export("openai-idle-day"))[1] == ("12-02", "(all)", 0, 2)


def test_github_is_compared_with_all_use_of_models_and_nothing_else(pairs):
    book(
        spent(5, 1, "claude-opus-4.5", runtime="copilot", billing="subscription"),
        spent(1, 1, "gpt-5.5", runtime="copilot", provider="github.copilot"),
        spent(9, 1, "gpt-5.5", runtime="copilot", billing="api"),  # on the user's own key
    )
    more = (
        "2026-12-01,total,copilot,copilot_ai_credit,Auto: GPT-5.5,100,ai-credits,1.00,0,1.00\n"
        "2026-12-01,user-1,copilot,copilot_for_business,,0.03,user-months,0.61,0,0.61\n"
        "2026-12-01,user-1,actions,actions_linux,,10,minutes,0.08,0,0.08\n"
    )
    assert pairs(export("github-ai-usage") + more) == [
        ("12-01", "claude opus 4.5", 5, 5),
        ("12-01", "gpt-5.5", 1, 1),
    ]


def test_anthropics_display_names_and_rounded_rows_are_no_difference(reconcile):
    book(spent(0.42, 1, "claude-3-5-haiku-20241022"))
    heading = "usage_date_utc,model,token_type,cost_usd\n"
    row = "2026-12-01,Claude Haiku 3.5 2024-10-22,output,{}\n"
    for rounded, status in ("0.08", 0), ("0.07", 1):  # each of five rows was 0.084
        assert reconcile(heading + row.format(rounded) * 5, args="--tolerance 1%")[0] == status


@pytest.mark.parametrize("dates", [("01.12.2026", "13.12.2026"), ("12/1/2026 0:00", "12/13/2026")])
def test_one_date_shows_the_order_of_the_others(pairs, dates):
    found = pairs("date,cost\n{},1\n{},2".format(*dates))
    assert found == [("12-01", "(all)", 1, 0), ("12-13", "(all)", 2, 0)]


@pytest.mark.parametrize(
    ("contents", "message"),
    [
        (
            [anthropic({1: {}}, has_more=True), anthropic({3: {}})],
            "page after 2026-12-01 is missing",
        ),
        ([anthropic({1: {OPUS: "1"}}), anthropic({1: {OPUS: "2"}})], "differ on 2026-12-01"),
        ([anthropic({1: {}}).replace("01T00", "01T08")], "is not a day in UTC"),
        ([anthropic({1: {OPUS: "NaN"}})], "not an amount of dollars"),
        (
            [anthropic({1: {OPUS: "1"}}).replace("amount", "output_tokens")],
            "it is not a reply from",
        ),
        ([anthropic({1: {}})[:-9]], "it is not JSON"),
        ([anthropic({})], "cover no day"),
        ([openai({1: {None: 1}}).replace("usd", "eur")], "the currency is 'eur'"),
        (['{"error": {"message": "bad key\\u001b"}}'], "the provider's error: bad key\\x1b"),
        (["date,cost\n01/12/2026,1"], "line 2: '01/12/2026' is ambiguous"),
        (["date,cost\nDec 1,1"], "not a day with its year"),
        (["date,cost\n2026-12,1"], "not a day with its year"),
        (['date,cost\n2026-12-01,"1,234"'], "thousands or cents"),
        (["date,cost\n2026-12-01,1,50"], "line 2 has too many cells"),
        (["date,cost\n2026-12-01,€5"], "line 2: '€5' is not a cost in dollars"),
        (["date,cost\n2026-12-01,"], "line 2: '' is not a cost"),
        (["date,cost,amount\n2026-12-01,1,2"], "'cost' and 'amount'"),
        (["date,cost\n2026-12-01,1\n0026-12-01,1"], "over ten years"),
        (["usage_date_utc,model,token_type,usage\n2026-12-01,m,output,5"], "not the token usage"),
        (["date,cost\n2026-12-01,1E+6000"], "not an amount of dollars"),
        ([export("openai-idle-day"), openai({1: {None: 4}})], "differ on 2026-12-01"),
        (["when,what\n"], "no heading names"),
        (["date,cost\n2026-12-01,1".encode("utf-16")], "not UTF-8"),
    ],
)
def test_a_bad_file_is_named_with_its_cause(reconcile, contents, message):
    status, printed = reconcile(*contents)
    assert status == 2
    assert message in printed


def test_other_failures_are_not_taken_for_a_difference(reconcile, path):
    bill = "date,cost\n2026-12-01,1"
    path.write_text("not a database\n" * 99)
    for args, message in (
        ("--tolerance 1", "like 1%"),
        ("absent", "No such"),
        ("", "cannot be read"),
    ):
        status, printed = reconcile(bill, args=args)
        assert status == 2
        assert message in printed
