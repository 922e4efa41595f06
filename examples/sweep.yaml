# An attack of your own against three aggregators, with a column for no attack.
rounds: 3
data: {samples_per_client: 300}
clients: {count: 5}
sweep:
  server.aggregator: [fedavg, median, krum]
  attacks:
    - []
    - [{name: my_attack.py:Reverse, clients: 1}]
  seed: [0, 1]
