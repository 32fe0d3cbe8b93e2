"""The facts of one send. Adding one twice changes nothing, and nor does the order of adding.

This is the defence against double counting within a send. Between sends it is the ledger, which
gives each charge's key to one send only.
"""

from collections.abc import Iterable

from agent_spend._model.events import Charge, Event, Nested, Numbered, SendInfo, Unmetered


class Evidence:
    def __init__(self, events: Iterable[Numbered] = ()) -> None:
        self.charges: dict[str, Numbered] = {}
        self._others: dict[object, Numbered] = {}
        for told in events:
            self.add(told)

    def add(self, told: Numbered) -> Numbered | None:
        """Returns what is now kept in its stead, or None if it changed nothing."""
        place, event = told
        if isinstance(event, Charge) and event.key is not None:
            return self._add_charge(event.key, place, event)
        key: object = event.reason if isinstance(event, Unmetered) else place
        if isinstance(event, Nested):  # a sum that only grows, so the latest is enough
            key = Nested
            if key in self._others and self._others[key].place < place:
                del self._others[key]
        elif (
            isinstance(event, Unmetered) and key in self._others and self._others[key].place > place
        ):
            del self._others[key]
        return told if self._others.setdefault(key, told) is told else None

    def _add_charge(self, key: str, place: int, charge: Charge) -> Numbered | None:
        before = self.charges.get(key)
        if before is not None and isinstance(known := before.event, Charge):
            place = min(place, before.place)
            charge = charge if charge.fullness > known.fullness else known
        kept = self.charges[key] = Numbered(place, charge)
        return None if kept == before else kept

    @property
    def others(self) -> list[Numbered]:
        """All but the charges that have keys."""
        return list(self._others.values())

    def in_order(self) -> list[Event]:
        events = [*self.charges.values(), *self._others.values()]
        return [told.event for told in sorted(events, key=lambda told: told.place)]

    @property
    def about(self) -> SendInfo:
        found = SendInfo()
        for _, event in sorted(self._others.values(), key=lambda told: told.place):
            if isinstance(event, SendInfo):
                found = found.updated(event)
        return found
