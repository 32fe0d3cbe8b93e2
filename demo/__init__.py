"""Runs the real Claude Agent SDK on a loopback provider, and prints each send beside the bill."""
