"""Loopback model APIs that follow a script in the prompt and keep a bill."""
