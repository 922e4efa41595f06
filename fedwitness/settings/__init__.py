"""Reading the YAML files that users write."""
