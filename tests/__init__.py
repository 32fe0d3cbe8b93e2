"""PYTEST_DONT_REWRITE lets `conftest.py` name this package after it has been imported."""
