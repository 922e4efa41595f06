# One of four clients with skewed data trains on wrong labels. `fedwitness localize` finds it.
rounds: 5
data: {partition: {name: dirichlet, alpha: 1.0}}
clients: {count: 4}
attacks:
  - {name: label-noise, clients: [client-0], rate: 0.9}
