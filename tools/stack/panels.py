"""Runs the checked-in dashboard's queries against Prometheus, as Grafana would send them."""

from __future__ import annotations

import json
import re
import time
from typing import Any

from stack import CONFIG
from stack.web import get_data

DASHBOARD = CONFIG / "grafana/dashboards/agent-spend.json"


class Dashboard:
    """A view of the last ``seconds``. Each of ``filters`` picks a value for that variable."""

    def __init__(self, prometheus: str, seconds: int = 3600, **filters: str) -> None:
        board = json.loads(DASHBOARD.read_bytes())
        self.panels = {
            panel["title"].replace("$label", filters.get("label", "team")): panel
            for panel in board["panels"]
            if "targets" in panel
        }
        self.variables = {v["name"]: v for v in board["templating"]["list"] if v["type"] == "query"}
        self._api = f"{prometheus}/api/v1"
        self._seconds = seconds
        self._step = max(60, seconds // 100)
        self._values = {name: v["allValue"] for name, v in self.variables.items()}
        self._values |= {"label": "team"} | filters
        self._values |= {"__range": f"{seconds}s", "__interval": f"{self._step}s"}

    def series(self, title: str) -> list[tuple[dict[str, str], list[float]]]:
        """The labels and values of everything that a panel would draw."""
        found = [each for target in self.panels[title]["targets"] for each in self._run(target)]
        return [
            (each["metric"], [float(value) for _, value in each.get("values") or [each["value"]]])
            for each in found
        ]

    def total(self, title: str) -> float:
        """A panel's one figure, or the sum of its bars."""
        return sum(sum(values) for _, values in self.series(title))

    def choices(self, variable: str) -> list[str]:
        """What a filter's menu would offer."""
        call = (
            self._filled(self.variables[variable]["query"])
            .removeprefix("label_values(")
            .removesuffix(")")
        )
        selector, label = call.rsplit(", ", 1)
        return list(get_data(f"{self._api}/label/{label}/values", **{"match[]": selector}))

    def _filled(self, text: str) -> str:
        text = text.replace("${label}", "$label")
        return re.sub(r"\$([a-z_]+)", lambda name: self._values[name[1]], text)

    def _run(self, target: dict[str, Any]) -> list[Any]:
        expr = self._filled(target["expr"])
        if target["instant"]:
            return list(get_data(f"{self._api}/query", query=expr)["result"])
        end = time.time() // self._step * self._step  # Grafana rounds both ends down
        span = {"start": end - self._seconds // self._step * self._step, "end": end}
        return list(
            get_data(f"{self._api}/query_range", query=expr, step=self._step, **span)["result"]
        )
