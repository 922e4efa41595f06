# A learner that uses neither PyTorch nor Keras, and an attack made of plain functions.
rounds: 3
model: my_learner.py:Softmax
clients: {count: 3}
server: {aggregator: median}
attacks:
  - {name: my_functions.py, clients: [client-0]}
