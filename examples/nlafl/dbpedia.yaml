# NLAFL's set-up on its part of DBPedia, under its targeted drop. Not reproduced: only a short form has been run.
# The authors' embedding is GloVe, frozen. This learns one, unless model.glove is the path of glove.6B.100d.txt.
rounds: 304
data:
  name: readers.py:DbpediaPart
  samples_per_client: 1000
  partition: {name: target-class, target: 0, holders: 15, share: 0.6}
model: nlafl-dbpedia
clients: {count: 60, per_round: 10, epochs: 2, batch_size: 256, learning_rate: 0.001, optimizer: adam}
server: {weighting: equal, learning_rate: 0.25, fetch_timeout: 3, evaluate_every: 50}
attacks:
  - {name: nlafl, target: 0, count: 5}
metrics:
  - {name: target-accuracy, target: 0, half: true}
