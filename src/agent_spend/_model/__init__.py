"""Defines events and money, and the pure rules that turn events into the cost of a send."""
