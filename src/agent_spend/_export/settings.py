"""Reads the settings that add to the spans, and the one that keeps labels off the metrics."""

import os
import re
from collections.abc import Collection
from functools import lru_cache

from agent_spend._base.guard import warn_once
from agent_spend._base.labels import unquoted
from agent_spend._export.backends import BACKENDS, Backend
from agent_spend._model.record import Labels, Record

DETAIL, BACKEND = "AGENT_SPEND_DETAIL", "AGENT_SPEND_BACKEND"
OFF_METRICS = "AGENT_SPEND_LABELS_OFF_METRICS"
CHOICES: dict[str, Collection[str]] = {
    DETAIL: ("sends", "requests", "usage"),
    BACKEND: BACKENDS.keys(),
}


def wants_requests() -> bool:
    return "requests" in _chosen(DETAIL)


def shows_usage(record: Record) -> bool:
    """Return whether a send's spans carry the attributes that backends add up."""
    return not record.traced_elsewhere or "usage" in _chosen(DETAIL)


def backends() -> list[Backend]:
    return [BACKENDS[name] for name in _chosen(BACKEND)]


@lru_cache(maxsize=8)
def read(variable: str, setting: str) -> tuple[tuple[str, ...], str | None]:
    """Return the words that it knows, and what is wrong with the others."""
    words = dict.fromkeys(re.findall(r"""[^\s,;"']+""", setting.lower()))
    known = tuple(word for word in words if word in CHOICES[variable])
    if unknown := ", ".join(repr(word) for word in words if word not in known):
        return known, f"{variable} has {unknown:.200}, but takes {', '.join(CHOICES[variable])}"
    return known, None


def _chosen(variable: str) -> tuple[str, ...]:
    known, mistake = read(variable, os.environ.get(variable, ""))
    if mistake:
        warn_once(variable, "%s", mistake)
    return known


def labels_off_metrics() -> frozenset[str]:
    return _label_names(os.environ.get(OFF_METRICS, ""))


def for_metrics(labels: Labels) -> Labels:
    names = labels_off_metrics()
    return tuple(label for label in labels if label[0] not in names)


@lru_cache(maxsize=1)
def _label_names(setting: str) -> frozenset[str]:
    """Split the setting at spaces and commas that are not in quotes."""
    words = re.findall(r""""[^"]*"|'[^']*'|[^\s,;]+""", unquoted(setting))
    return frozenset(map(unquoted, words))
