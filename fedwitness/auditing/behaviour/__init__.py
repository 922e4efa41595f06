"""The level `behaviour`: patterns that no rule forbids. Each is a suspicion, and gives its statistic."""
