# A Keras model under attack. Needs the extra `keras`.
rounds: 3
data: {samples_per_client: 400}
model: my_keras_model.py:build
clients: {count: 5, momentum: 0.5, learning_rate: 0.02}
server: {aggregator: {name: krum, keep: 3}}
attacks:
  - {name: sign-flip, clients: 1, factor: 5}
