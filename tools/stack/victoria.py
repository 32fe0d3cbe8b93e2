"""The stack with VictoriaMetrics and vmalert in place of Prometheus, set up as the manual says."""

from __future__ import annotations

import time

from harness.programs import victoriametrics
from stack.servers import Server, Stack
from stack.web import wait_for

# A new series can take 15 s to show in queries, and the rules must see their own last result.
INTERVAL_SECONDS = 30
STORE_FLAGS = [
    "-opentelemetry.usePrometheusNaming",
    "-relabelConfig=victoriametrics/relabel.yaml",
    "-dedup.minScrapeInterval=1ms",
    "-retentionPeriod=45d",
    "-search.latencyOffset=0s",
]
RULER_FLAGS = [
    "-rule=prometheus/rules/*.yaml",
    f"-evaluationInterval={INTERVAL_SECONDS}s",
    "-rule.evalDelay=0s",
]


class VictoriaStack(Stack):
    """Its `prometheus` is VictoriaMetrics, which answers the same queries."""

    otlp_path = "/opentelemetry"

    def wait_for_books(self) -> None:
        """One evaluation finds what is new, and only the next one records it."""
        made_up = f"agent_spend:books_as_of > {time.time() + INTERVAL_SECONDS}"
        wait_for("the rules to run twice", lambda: self.query(made_up))

    def _prometheus(self) -> Server:
        address = self._address()
        args = [*STORE_FLAGS, "-storageDataPath=victoria-data", f"-httpListenAddr={address}"]
        return Server("victoria-metrics", self.folder, address, args, program=victoriametrics)

    def _servers(self) -> list[Server]:
        address, store = self._address(), self.prometheus.url
        args = [
            *RULER_FLAGS,
            *(f"-{use}.url={store}" for use in ("datasource", "remoteWrite", "remoteRead")),
            f"-notifier.url={self.alertmanager.url}",
            f"-httpListenAddr={address}",
        ]
        self.vmalert = Server("vmalert", self.folder, address, args, program=victoriametrics)
        return [*super()._servers(), self.vmalert]
