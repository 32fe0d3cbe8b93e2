"""Checks that AGENT_SPEND_DETAIL and AGENT_SPEND_BACKEND have known values."""

import os
from collections.abc import Iterator

from agent_spend._cli.doctor.finding import Finding, ok, problem, warning
from agent_spend._export import settings


def check() -> Iterator[Finding]:
    for variable in settings.CHOICES:
        known, mistake = settings.read(variable, os.environ.get(variable, ""))
        if mistake:
            # Without its row, a backend's cost views stay empty or wrong.
            level = problem if variable == settings.BACKEND else warning
            yield level("spans", mistake, "Correct it. Until then, that word is left out.")
        elif known:
            yield ok("spans", f"{variable}={','.join(known)}")
