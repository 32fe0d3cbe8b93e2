import re
from datetime import date, timedelta

import pytest

from tests.command import set_now


def test_prices_grow_old(doctor, monkeypatch):
    changed = date.fromisoformat(re.search(r"it knows was on (\S+),", doctor().text)[1])
    assert date(2026, 12, 1) <= changed <= date.today()
    set_now(monkeypatch, f"{changed + timedelta(60)} 12:00")
    assert doctor().of("ok", "prices").endswith(" 60 days ago\n")
    set_now(monkeypatch, f"{changed + timedelta(61)} 12:00")
    assert " 61 days ago\n" in doctor().of("warning", "prices")


def test_a_price_file(doctor, tmp_path):
    path = tmp_path / "prices.toml"
    assert "No such file" in doctor(AGENT_SPEND_PRICES=path).of("problem", "prices")
    path.write_text("[house]\ninput = 1\noutput = 2\n")
    assert "prices 1 model\n" in doctor(AGENT_SPEND_PRICES=path).of("ok", "prices")
    path.write_text("[house]\ninput = 1\nouptut = 2\n")
    assert "'ouptut'" in doctor(AGENT_SPEND_PRICES=path).of("problem", "prices")


@pytest.mark.parametrize(
    ("name", "value", "level", "subject", "message"),
    [
        ("LABELS", "team=\x1b[2Jx, env=prod", "ok", "labels", "team=\\x1b[2Jx, env=prod"),
        ("BILLING", "max", "problem", "settings", "must be api or subscription"),
        ("RETENTION_DAYS", "1y", "problem", "settings", "must be 1 to 400 days"),
        ("RETENTION", "400", "warning", "settings", "Rename it to AGENT_SPEND_RETENTION_DAYS"),
        ("LABELS_OFF_METRICS", "b, a", "ok", "labels", "kept off the metrics: a, b"),
        ("LABELS", "team:search", "problem", "labels", "'team:search' is not a label"),
        ("BUDGETS", "session=5, team=100/day", "ok", "budgets", "2 budgets"),
        ("BUDGETS", "session=1,500", "ok", "budgets", "session=$1500.00"),
        ("BUDGETS", "team=100/day", "warning", "budgets", "sends without the label 'team'"),
        ("BUDGETS", "team=100/week", "problem", "budgets", "hour, day or month"),
        ("BUDGET", "session=5", "warning", "settings", "Rename it to AGENT_SPEND_BUDGETS"),
    ],
)
def test_a_setting(doctor, name, value, level, subject, message):
    assert message in doctor(**{f"AGENT_SPEND_{name}": value}).of(level, subject)
