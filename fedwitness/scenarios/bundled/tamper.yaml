# With TLS off, an attacker flips a bit in one client's models. The digest on the ledger stops it.
rounds: 5
clients: {count: 3}
network: {tls: false}
attacks:
  - {name: tamper, clients: [client-2], from_round: 2, to_round: 3}
