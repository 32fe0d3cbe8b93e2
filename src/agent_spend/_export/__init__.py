"""Turns records into spans and metrics, and delivers them."""
