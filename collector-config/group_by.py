"""Copies this folder, with its alerts and its dashboard grouped by a label of your choice."""

import argparse
import re
import shutil
from pathlib import Path

HERE = Path(__file__).resolve().parent
TAKEN = {"alertname", "budget", "check", "day", "instance", "job", "month", "part", "severity"}

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("label", help="as your programs set it, such as tenant or user.id")
parser.add_argument("folder", type=Path, help="a new folder for the copy")
args = parser.parse_args()

label = re.sub(r"[.-]", "_", args.label)  # as Prometheus stores it
if not re.fullmatch(r"[A-Za-z][A-Za-z0-9_]*", label):
    parser.error(
        "a label has letters, digits, dots, dashes and underscores, and starts with a letter"
    )
if label in TAKEN:
    parser.error(f"the rules use the label {label!r} themselves; choose another")
if args.folder.exists():
    parser.error(f"{args.folder} exists; name a new folder")

shutil.copytree(HERE, args.folder, ignore=shutil.ignore_patterns("group_by.py"))
for path in [*args.folder.rglob("*.yaml"), *args.folder.rglob("*.json")]:
    text = re.sub(r"\bteam\b", label, path.read_text("utf-8"))
    path.write_text(re.sub(r"\bTeam\b", label.capitalize(), text), "utf-8")
print(f"Wrote {args.folder}. Its limits apply to each value of {label}.")
