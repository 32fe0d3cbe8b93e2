"""Seeded damage to wire messages and session files."""

import copy
import json
import os

JUNK = [
    None,
    True,
    -1,
    0,
    -0.5,
    1e308,
    10**30,
    float("nan"),
    float("inf"),
    "",
    "12",
    "\ud800",
    "../../x\0",
    "x" * 100_000,
    [],
    [None, [], {}],
    {},
    {"type": {}},
]


def mutate(messages, rng, changes=6):
    """A copy of the messages with some lost, repeated or swapped, and some values spoilt."""
    messages = copy.deepcopy(list(messages))
    for _ in range(changes):
        if not messages:
            break
        at, roll = rng.randrange(len(messages)), rng.random()
        if roll < 0.08:
            del messages[at]
        elif roll < 0.16:
            messages.insert(at, copy.deepcopy(messages[at]))
        elif roll < 0.24:
            messages.insert(rng.randrange(len(messages)), messages.pop(at))
        elif slots := list(_slots(messages[at])):
            holder, key = rng.choice(slots)
            if roll < 0.4:
                del holder[key]
            else:
                holder[key] = copy.deepcopy(rng.choice(JUNK))
    return messages


def damaged_file(messages, rng):
    """Mutated messages as JSON Lines, with binary junk and a half-written last line."""
    lines = [json.dumps(m, separators=(",", ":")).encode() for m in mutate(messages, rng)]
    lines.insert(rng.randint(0, len(lines)), rng.randbytes(64))
    data = b"\n".join(lines) + b"\n"
    return data[: len(data) - rng.randrange(min(len(data), 200))]


def _slots(value):
    if isinstance(value, dict | list):
        for key in list(value) if isinstance(value, dict) else range(len(value)):
            yield value, key
            yield from _slots(value[key])


def lengthen(path, megabytes=300):
    """Add a very long line to a file. It takes no room on the disk."""
    os.truncate(path, path.stat().st_size + (megabytes << 20))
    with path.open("ab") as file:
        file.write(b"\n")
