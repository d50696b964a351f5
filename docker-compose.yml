# A whole study over TLS. `docker compose up` prints the result beside the truth, and ends.
#
#   WORKERS=100000 CONTAINERS=8 docker compose up
#   STUDY=study.toml DATA=table.csv docker compose up
#
# docs/deployment.md explains the variables and the volumes.

# Every service has them, so that other settings replace every container.
x-settings: &settings
  WORKERS: ${WORKERS:-10000} # m
  ROWS: ${ROWS:-200} # n
  BITS: ${BITS:-} # B: 256, or your study's own
  METHOD: ${METHOD:-} # mre-c, or your study's own
  PROBLEM: ${PROBLEM:-poisson}
  SEED: ${SEED:-0}
  SET: ${SET:-}
  CONTAINERS: ${CONTAINERS:-2}
  STUDY: ${STUDY:-}
  DATA: ${DATA:-}
  FEDSHOT_SERVER: aggregator:50051
  no_grpc_proxy: aggregator # Docker hands the host's proxy to every container, and none can reach this network

x-service: &service
  image: fedshot:local
  pull_policy: never
  entrypoint: [python, deploy/compose.py]
  environment: *settings
  read_only: true
  cap_drop: [ALL]
  security_opt: ["no-new-privileges:true"]

x-study: &study
  { type: bind, source: "${STUDY:-/dev/null}", target: /input/study, read_only: true, bind: { create_host_path: false } }
x-data: &data
  { type: bind, source: "${DATA:-/dev/null}", target: /input/data, read_only: true, bind: { create_host_path: false } }

services:
  setup:
    <<: *service
    build: { context: ., dockerfile: deploy/Dockerfile }
    pull_policy: build
    command: [setup]
    network_mode: none
    volumes:
      - authority:/secrets/authority
      - aggregator-secrets:/secrets/aggregator
      - worker-secrets:/secrets/workers
      - operator-secrets:/secrets/operator
      - state:/state
      - parts:/parts
      - *study
      - *data

  aggregator:
    <<: *service
    entrypoint: [fedshot]
    command:
      - serve
      - /state/current/plan.json
      - --state=/state/current/state.db
      - --listen=0.0.0.0:50051
      - --credentials=/secrets/aggregator
      - --exit-on-close
      - --force # past its deadline, a run still ends with a report
    restart: on-failure:5
    healthcheck:
      test: [CMD, fedshot, health, --ca=/secrets/aggregator/ca.pem]
      interval: 5s
      timeout: 20s
      start_period: 60s
    volumes:
      - aggregator-secrets:/secrets/aggregator:ro
      - state:/state
    depends_on:
      setup: { condition: service_completed_successfully }

  workers:
    <<: *service
    command: [work]
    deploy:
      replicas: ${CONTAINERS:-2}
    volumes:
      - worker-secrets:/secrets/workers:ro
      - parts:/parts
      - outbox:/outbox
      - *data
    depends_on:
      # Workers retry until it answers. On a study that is already closed it exits before any health check.
      aggregator: { condition: service_started }

  report:
    <<: *service
    entrypoint: [python, deploy/compose.py, report]
    volumes:
      - operator-secrets:/secrets/operator:ro
      - parts:/parts:ro
      - state:/state
    depends_on:
      workers: { condition: service_completed_successfully }

networks:
  default:
    internal: true

volumes:
  authority:
  aggregator-secrets:
  worker-secrets:
  operator-secrets:
  state:
  parts:
  outbox:
