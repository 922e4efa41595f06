# The demo under secure aggregation, with each role in its own container: docker compose up --build
# Each keeps its key in its own volume. Only requests and admissions pass through `mailbox`.
name: fedwitness

x-role: &role
  image: fedwitness
  pull_policy: never
  init: true
  cap_drop: [ALL]
  restart: on-failure:3

# With --live, a role is healthy while it answers. Restarting it would not bring back a silo or a gateway that is down.
x-soon: &soon
  interval: 3s
  start_period: 120s

services:
  gateway:
    <<: *role
    build: .
    pull_policy: build
    command: [serve, gateway, gateway.yaml]
    volumes: [gateway:/silo/state, mailbox:/silo/mailbox, ./examples/silos/gateway.yaml:/silo/gateway.yaml:ro]
    healthcheck:
      <<: *soon
      test: [CMD, fedwitness, silo, health, gateway, gateway.yaml, --live]

  server:
    <<: *role
    command: [serve, server, server.yaml]
    volumes: [server:/silo/state, ./examples/silos/server.yaml:/silo/server.yaml:ro]
    healthcheck:
      <<: *soon
      test: [CMD, fedwitness, silo, health, server, server.yaml, --live]

  client-0:
    <<: *role
    command: [serve, client, client-0.yaml]
    volumes: [client-0:/silo/state, mailbox:/silo/mailbox, ./examples/silos/client-0.yaml:/silo/client-0.yaml:ro]
    healthcheck:
      <<: *soon
      test: [CMD, fedwitness, silo, health, client, client-0.yaml, --live]

  client-1:
    <<: *role
    command: [serve, client, client-1.yaml]
    volumes: [client-1:/silo/state, mailbox:/silo/mailbox, ./examples/silos/client-1.yaml:/silo/client-1.yaml:ro]
    healthcheck:
      <<: *soon
      test: [CMD, fedwitness, silo, health, client, client-1.yaml, --live]

  # The task's owner. A role has written its request by the time it answers a health check.
  admit:
    <<: *role
    command: [silo, admit, server.yaml, mailbox/gateway.request, mailbox/client-0.request, mailbox/client-1.request]
    volumes: [server:/silo/state, mailbox:/silo/mailbox, ./examples/silos/server.yaml:/silo/server.yaml:ro]
    depends_on:
      gateway: {condition: service_healthy}
      client-0: {condition: service_healthy}
      client-1: {condition: service_healthy}

  # Once the task has ended and the gateway is stopped: docker compose run --rm evidence, and then audit
  evidence:
    <<: *role
    profiles: [audit]
    restart: "no"
    command: [evidence, /server, --ledger, /gateway, --out, state/evidence]
    volumes:
      - {type: volume, source: gateway, target: /gateway/ledger, read_only: true, volume: {subpath: ledger}}
      - {type: volume, source: server, target: /server/nodes, read_only: true, volume: {subpath: nodes}}
      - evidence:/silo/state

  audit:
    <<: *role
    profiles: [audit]
    restart: "no"
    command: [audit, state/evidence]
    volumes: [evidence:/silo/state]

volumes:
  gateway:
  server:
  client-0:
  client-1:
  mailbox:
  evidence:
