"""What agent-spend costs the program that it meters. Each benchmark has its own --help."""

import argparse
import sys
from importlib import import_module

MODULES = {
    "sends": "sends",
    "clients": "clients",
    "stalls": "stalls",
    "runaway": "runaway",
    "soak": "soak",
    "sigterm": "sigterm",
    "run": "run_overhead",
    "watch": "watch",
    "hooks": "hooks",
    "report": "report",
    "ledger": "ledger",
}

parser = argparse.ArgumentParser(prog="python3 dev.py bench", description=__doc__)
parser.add_argument("benchmark", nargs="?", choices=MODULES, default="sends")
parser.add_argument("args", nargs=argparse.REMAINDER)
options = parser.parse_args()
sys.argv[1:] = options.args
import_module(f"benchmarks.{MODULES[options.benchmark]}").main()
