"""Steps through a run's rounds, live or finished, and restarts one without some clients."""
