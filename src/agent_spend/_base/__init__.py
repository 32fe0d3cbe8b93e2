"""Holds what every layer needs: the guard, checked values, settings and JSON lines."""
