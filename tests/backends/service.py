"""Makes two requests, of which one is a placeholder, and waits to be killed."""

import sys

from opentelemetry import trace

from tests.backends.support import request, sending

with sending() as tell:
    tell(request("a", 1, subagent="explorer"), request("b", 2, subagent="explorer", is_final=False))
    trace.get_tracer_provider().force_flush()
    print("recorded", flush=True)
    sys.stdin.readline()
