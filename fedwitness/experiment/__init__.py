"""Turns a scenario into a task, data, plug-ins and nodes, for simulation and deployment alike."""
