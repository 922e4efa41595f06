# NLAFL's set-up on federated EMNIST's digits, under its targeted drop. Not reproduced: only a short form has been run.
# It needs h5py, and data.path: the folder with fed_emnist_digitsonly_train.h5 and fed_emnist_digitsonly_test.h5.
rounds: 104
data:
  name: readers.py:federated_emnist
  samples_per_client: 1000
  partition: {name: target-class, target: 0, holders: 15, share: 0.5}
model: nlafl-emnist
clients: {count: 100, per_round: 10, epochs: 2, batch_size: 32, learning_rate: 0.1}
server: {weighting: equal, learning_rate: 0.25, fetch_timeout: 3, evaluate_every: 50}
attacks:
  - {name: nlafl, target: 0, count: 10}
metrics:
  - {name: target-accuracy, target: 0, half: true}
