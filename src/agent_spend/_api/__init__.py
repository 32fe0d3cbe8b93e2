"""Implements the Python API. The package `agent_spend` exports its names."""
