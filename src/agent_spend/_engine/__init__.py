"""Runs sends: collects their reports, writes them to the ledger and applies the budgets."""
