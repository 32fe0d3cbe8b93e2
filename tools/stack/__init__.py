"""The real Collector, Jaeger, Prometheus and Alertmanager on loopback, with the shipped configs."""

from pathlib import Path

CONFIG = Path(__file__).resolve().parents[2] / "collector-config"
