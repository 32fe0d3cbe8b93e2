"""`labels` adds the user's own labels, such as a team or a tenant, to sends."""

from opentelemetry.context import get_current

from agent_spend._api.block import Block
from agent_spend._api.calls import Activity
from agent_spend._base.labels import check_label
from agent_spend._engine.scope import scope_of, with_scope


class labels(Block[Activity]):
    """Adds labels to the spans and metrics of the sends inside. An inner value replaces an outer.

    with agent_spend.labels(team="search"):
        ...
    """

    def __init__(self, /, **values: str | float) -> None:
        super().__init__()
        self._labels = {key: check_label(key, value) for key, value in values.items()}

    def _start(self) -> Activity:
        context = get_current()
        return Activity(with_scope(context, scope_of(context).with_labels(self._labels)))
