import pytest

from tests.backends.support import request, sending


def two_sends():
    for key in "ab":
        with sending() as tell:
            tell(request(key))


@pytest.mark.parametrize("detail", [None, "", "sends"])
def test_by_default_a_send_has_one_span_and_no_vendors_names(
    exported, monkeypatch, warnings, detail
):
    if detail is not None:
        monkeypatch.setenv("AGENT_SPEND_DETAIL", detail)
    two_sends()
    assert (exported.spans, warnings()) == (exported.sends, [])
    assert exported.values("gen_ai.agent.name") == ["acme", "acme"]
    ours = (
        "agent_spend.",
        "gen_ai.agent.",
        "gen_ai.conversation.",
        "gen_ai.operation.",
        "gen_ai.request.",
    )
    others = [name for name in exported.spans[0].attributes if not name.startswith(ours)]
    assert all(name.endswith("_tokens") for name in others)


@pytest.mark.parametrize(
    "typed", ["logfire,datadog", ' "Logfire", DATADOG\r\n', "datadog logfire;datadog"]
)
def test_backends_as_people_type_them(exported, monkeypatch, warnings, typed):
    monkeypatch.setenv("AGENT_SPEND_BACKEND", typed)
    two_sends()
    for name in "operation.cost", "gen_ai.cost.estimated_total":
        assert sum(span.attributes.get(name, 0) for span in exported.spans) == 2
    assert not warnings()


def test_a_mistyped_word_gets_one_warning_and_the_others_apply(exported, monkeypatch, warnings):
    monkeypatch.setenv("AGENT_SPEND_BACKEND", "pheonix,logfire")
    monkeypatch.setenv("AGENT_SPEND_DETAIL", "request")
    two_sends()
    assert sorted(warnings()) == [
        "agent-spend: AGENT_SPEND_BACKEND has 'pheonix', but takes"
        " phoenix, langfuse, logfire, datadog",
        "agent-spend: AGENT_SPEND_DETAIL has 'request', but takes sends, requests, usage",
    ]
    assert (exported.spans, exported.values("operation.cost")) == (exported.sends, [1, 1])


def test_doctor_names_a_mistake(doctor):
    said = doctor(
        AGENT_SPEND_BACKEND="pheonix", AGENT_SPEND_DETAIL="Requests", AGENT_SPEND_BACKENDS="x"
    )
    assert "AGENT_SPEND_BACKEND has 'pheonix'" in said.of("problem", "spans")
    assert said.of("ok", "spans") == "AGENT_SPEND_DETAIL=requests\n"
    assert "Rename it to AGENT_SPEND_BACKEND." in said.of("warning", "settings")
