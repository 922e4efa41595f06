"""The contract: records, rules and queries. It uses no clock, randomness, file or socket."""
