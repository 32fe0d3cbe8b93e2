"""Runs real agents on a loopback provider, and prints what each send cost beside the bill."""
