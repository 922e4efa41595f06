# One server and two clients share MNIST evenly, as in Zhang et al.'s demo.
rounds: 5
data: {name: mnist-sample, partition: iid}
model: mlp
clients: {count: 2}
