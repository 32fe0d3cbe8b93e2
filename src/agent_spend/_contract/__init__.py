"""What a runtime supplies, and what it gets in return. `agent_spend.plugin` exports these names."""
