# An attacker on the network drops the models of one client in rounds 2 and 3.
rounds: 5
clients: {count: 3}
server: {fetch_timeout: 2}
attacks:
  - {name: drop, clients: [client-1], from_round: 2, to_round: 3}
