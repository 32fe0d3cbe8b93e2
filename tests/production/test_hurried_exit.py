"""SIGTERM when ending the open sends takes longer than it may."""

import signal
import socket
from pathlib import Path

import pytest

from benchmarks.sigterm import SERVICE

REQUEST_USD = (12 * 3 + 15 + 9000 * 0.3) / 1e6  # the replay's usage at Sonnet's prices


@pytest.mark.parametrize(("sends", "requests"), [(1, 10_000), (100, 100)])
@pytest.mark.slow
def test_thousands_of_requests_in_open_claude_sends(service, sends, requests):
    source = SERVICE.format(sends, requests)
    status, _ = service.terminate(source, PYTHONPATH=str(Path(__file__).parents[2]))
    assert status == -signal.SIGTERM
    assert service.values("agent_spend.unmetered") == [True] * sends
    assert len(set(service.values("gen_ai.conversation.id")) - {None}) == sends
    costs = [cost for cost in service.costs if cost is not None]  # a slow machine prices fewer
    assert costs == pytest.approx([requests * REQUEST_USD] * len(costs))
    assert service.sink.total("agent_spend.cost") == pytest.approx(sum(costs))


@pytest.mark.slow
def test_an_opencode_server_that_hangs(service):
    """Ten sends wait for it to give their turns back, and none may hold up the exit."""
    with socket.create_server(("127.0.0.1", 0)) as hung:
        status, _ = service.terminate(f"""
            import contextvars, httpx, opencode_ai

            def chat(session):
                client.session.chat(session, parts=[], model_id="m", provider_id="p")

            def note(request):
                if request.method == "POST":
                    posted.release()

            agent_spend.configure()
            agent_spend.instrument()
            posted = threading.Semaphore(0)
            client = opencode_ai.Opencode(
                base_url="http://127.0.0.1:{hung.getsockname()[1]}",
                http_client=httpx.Client(event_hooks={{"request": [note]}}),
            )
            with agent_spend.phase("work"):
                for number in range(10):
                    context = contextvars.copy_context()
                    threading.Thread(target=context.run, args=[chat, f"ses_{{number}}"]).start()
                    posted.acquire()
                leave_open(2)
                wait_for_signal()
        """)
    assert status == -signal.SIGTERM
    assert service.costs == [None] * 10 + [2]
    assert service.values("agent_spend.unmetered.reason") == ["no_result"] * 11
    assert service.values("error.type") == ["process_exit"] * 11
    phase = service.sink.spans[0].attributes
    assert (phase["agent_spend.phase.outcome"], phase["agent_spend.phase.cost.usd"]) == ("died", 2)
    assert service.sink.total("agent_spend.cost") == 2
