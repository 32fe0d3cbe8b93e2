"""Labels, phases and budgets: what applies to the sends started inside a block."""
