# The server signs a model that is not the average of round 3. The audit proves it.
rounds: 5
clients: {count: 3}
attacks:
  - {name: replace-global, from_round: 3, to_round: 3}
