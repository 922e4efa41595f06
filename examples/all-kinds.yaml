# One plug-in of each of the eight kinds.
rounds: 4
data:
  name: my_data.py:blobs
  partition: my_partition.py:Growing
model: my_model.py:build
clients: {count: 8, per_round: 6}
server:
  aggregator: my_aggregator.py:WithMomentum
  selector: my_selector.py:InTurn
defenses: [my_defense.py:DropLong]
attacks:
  - {name: my_attack.py:Reverse, clients: [client-3], factor: 10}
metrics: [my_metric.py:WorstClass]
