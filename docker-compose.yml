# `stagemesh deploy` overwrites this file.
name: stagemesh-voice
services:
  tokens:
    image: ${COMPOSE_PROJECT_NAME}-base
    pull_policy: never
    build:
      context: "."
      dockerfile: deploy/Dockerfile
      args: {BASE_IMAGE: '${STAGEMESH_BASE_IMAGE:-python:3.11-slim}', EXTRA: base}
    entrypoint:
    - python3
    - "-m"
    - stagemesh_coordinator.deploy.tokens
    network_mode: none
    cap_drop: [ALL]
    security_opt: ['no-new-privileges:true']
    environment: [STAGEMESH_TOKEN, STAGEMESH_MESH_TOKEN]
    volumes: ['client-token:/run/stagemesh/client', 'mesh-token:/run/stagemesh/mesh', 'cache:/cache']
  coordinator:
    image: ${COMPOSE_PROJECT_NAME}-base
    pull_policy: never
    entrypoint: [stagemesh]
    command: [coordinator, /etc/stagemesh/pipeline.yaml, '--listen=0.0.0.0:50051', '--http=0.0.0.0:8000',
      --grace=30, --token-file=/run/stagemesh/client/token, --mesh-token-file=/run/stagemesh/mesh/token]
    environment: [HOME=/cache, USER=stagemesh]
    volumes: ['./deploy/pipeline.yaml:/etc/stagemesh/pipeline.yaml:ro', 'client-token:/run/stagemesh/client:ro',
      'mesh-token:/run/stagemesh/mesh:ro']
    depends_on:
      tokens: {condition: service_completed_successfully}
    healthcheck:
      test:
      - CMD
      - python3
      - "-ISc"
      - import http.client as h; c = h.HTTPConnection('127.0.0.1', 8000); c.request('GET', '/readyz');
        assert c.getresponse().status == 200
      interval: "5s"
      timeout: "10s"
      start_period: "1800s"
    user: 10001:10001
    init: true
    restart: unless-stopped
    stop_grace_period: "50s"
    cap_drop: [ALL]
    security_opt: ['no-new-privileges:true']
    ports: ['127.0.0.1:${STAGEMESH_GRPC_PORT:-50051}:50051', '127.0.0.1:${STAGEMESH_HTTP_PORT:-8000}:8000']
  image.models:
    image: ${COMPOSE_PROJECT_NAME}-models
    pull_policy: never
    build:
      context: "."
      dockerfile: deploy/Dockerfile
      args: {BASE_IMAGE: '${STAGEMESH_BASE_IMAGE:-python:3.11-slim}', EXTRA: models, UV_TORCH_BACKEND: null}
    entrypoint: ['true']
    network_mode: none
    cap_drop: [ALL]
    security_opt: ['no-new-privileges:true']
  listen:
    image: ${COMPOSE_PROJECT_NAME}-models
    pull_policy: never
    entrypoint: [stagemesh]
    command: [stage, /etc/stagemesh/pipeline.yaml, listen, '--listen=0.0.0.0:50052', '--http=0.0.0.0:8000',
      --grace=30, --token-file=/run/stagemesh/client/token, --mesh-token-file=/run/stagemesh/mesh/token]
    environment: [HOME=/cache, USER=stagemesh, HF_TOKEN, OMP_NUM_THREADS]
    volumes: ['./deploy/pipeline.yaml:/etc/stagemesh/pipeline.yaml:ro', 'client-token:/run/stagemesh/client:ro',
      'mesh-token:/run/stagemesh/mesh:ro', 'cache:/cache']
    depends_on:
      tokens: {condition: service_completed_successfully}
      image.models: {condition: service_completed_successfully}
    healthcheck:
      test:
      - CMD
      - python3
      - "-ISc"
      - import http.client as h; c = h.HTTPConnection('127.0.0.1', 8000); c.request('GET', '/readyz');
        assert c.getresponse().status == 200
      interval: "5s"
      timeout: "10s"
      start_period: "1800s"
    user: 10001:10001
    init: true
    restart: unless-stopped
    stop_grace_period: "50s"
    cap_drop: [ALL]
    security_opt: ['no-new-privileges:true']
  think:
    image: ${COMPOSE_PROJECT_NAME}-models
    pull_policy: never
    entrypoint: [stagemesh]
    command: [stage, /etc/stagemesh/pipeline.yaml, think, '--listen=0.0.0.0:50052', '--http=0.0.0.0:8000',
      --grace=30, --token-file=/run/stagemesh/client/token, --mesh-token-file=/run/stagemesh/mesh/token]
    environment: [HOME=/cache, USER=stagemesh, HF_TOKEN, OMP_NUM_THREADS]
    volumes: ['./deploy/pipeline.yaml:/etc/stagemesh/pipeline.yaml:ro', 'client-token:/run/stagemesh/client:ro',
      'mesh-token:/run/stagemesh/mesh:ro', 'cache:/cache']
    depends_on:
      tokens: {condition: service_completed_successfully}
      image.models: {condition: service_completed_successfully}
    healthcheck:
      test:
      - CMD
      - python3
      - "-ISc"
      - import http.client as h; c = h.HTTPConnection('127.0.0.1', 8000); c.request('GET', '/readyz');
        assert c.getresponse().status == 200
      interval: "5s"
      timeout: "10s"
      start_period: "1800s"
    user: 10001:10001
    init: true
    restart: unless-stopped
    stop_grace_period: "50s"
    cap_drop: [ALL]
    security_opt: ['no-new-privileges:true']
  speak:
    image: ${COMPOSE_PROJECT_NAME}-models
    pull_policy: never
    entrypoint: [stagemesh]
    command: [stage, /etc/stagemesh/pipeline.yaml, speak, '--listen=0.0.0.0:50052', '--http=0.0.0.0:8000',
      --grace=30, --token-file=/run/stagemesh/client/token, --mesh-token-file=/run/stagemesh/mesh/token]
    environment: [HOME=/cache, USER=stagemesh, HF_TOKEN, OMP_NUM_THREADS]
    volumes: ['./deploy/pipeline.yaml:/etc/stagemesh/pipeline.yaml:ro', 'client-token:/run/stagemesh/client:ro',
      'mesh-token:/run/stagemesh/mesh:ro', 'cache:/cache']
    depends_on:
      tokens: {condition: service_completed_successfully}
      image.models: {condition: service_completed_successfully}
    healthcheck:
      test:
      - CMD
      - python3
      - "-ISc"
      - import http.client as h; c = h.HTTPConnection('127.0.0.1', 8000); c.request('GET', '/readyz');
        assert c.getresponse().status == 200
      interval: "5s"
      timeout: "10s"
      start_period: "1800s"
    user: 10001:10001
    init: true
    restart: unless-stopped
    stop_grace_period: "50s"
    cap_drop: [ALL]
    security_opt: ['no-new-privileges:true']
  detect:
    image: ${COMPOSE_PROJECT_NAME}-models
    pull_policy: never
    entrypoint: [stagemesh]
    command: [stage, /etc/stagemesh/pipeline.yaml, detect, '--listen=0.0.0.0:50052', '--http=0.0.0.0:8000',
      --grace=30, --token-file=/run/stagemesh/client/token, --mesh-token-file=/run/stagemesh/mesh/token]
    environment: [HOME=/cache, USER=stagemesh, HF_TOKEN, OMP_NUM_THREADS]
    volumes: ['./deploy/pipeline.yaml:/etc/stagemesh/pipeline.yaml:ro', 'client-token:/run/stagemesh/client:ro',
      'mesh-token:/run/stagemesh/mesh:ro', 'cache:/cache']
    depends_on:
      tokens: {condition: service_completed_successfully}
      image.models: {condition: service_completed_successfully}
    healthcheck:
      test:
      - CMD
      - python3
      - "-ISc"
      - import http.client as h; c = h.HTTPConnection('127.0.0.1', 8000); c.request('GET', '/readyz');
        assert c.getresponse().status == 200
      interval: "5s"
      timeout: "10s"
      start_period: "1800s"
    user: 10001:10001
    init: true
    restart: unless-stopped
    stop_grace_period: "50s"
    cap_drop: [ALL]
    security_opt: ['no-new-privileges:true']
  prometheus:
    image: ${STAGEMESH_PROMETHEUS_IMAGE:-prom/prometheus:v3.5.0}
    volumes: ['./deploy/prometheus/prometheus.yml:/etc/prometheus/prometheus.yml:ro', './deploy/prometheus/alerts.yml:/etc/prometheus/alerts.yml:ro',
      'client-token:/run/stagemesh/client:ro', 'metrics:/prometheus']
    depends_on:
      tokens: {condition: service_completed_successfully}
    ports: ['127.0.0.1:${STAGEMESH_PROMETHEUS_PORT:-9090}:9090']
    healthcheck:
      test: [CMD, wget, -qO/dev/null, 'http://127.0.0.1:9090/-/ready']
      interval: "5s"
      timeout: "10s"
      start_period: "120s"
    restart: unless-stopped
    cap_drop: [ALL]
    security_opt: ['no-new-privileges:true']
  grafana:
    image: grafana/grafana:12.1.0
    environment: [GF_AUTH_ANONYMOUS_ENABLED=true, GF_AUTH_DISABLE_LOGIN_FORM=true, GF_SECURITY_DISABLE_INITIAL_ADMIN_CREATION=true,
      GF_ANALYTICS_REPORTING_ENABLED=false, GF_DASHBOARDS_DEFAULT_HOME_DASHBOARD_PATH=/etc/grafana/dashboards/stagemesh.json]
    volumes: ['./deploy/grafana/datasource.yml:/etc/grafana/provisioning/datasources/stagemesh.yml:ro',
      './deploy/grafana/provider.yml:/etc/grafana/provisioning/dashboards/stagemesh.yml:ro', './deploy/grafana/dashboard.json:/etc/grafana/dashboards/stagemesh.json:ro']
    ports: ['127.0.0.1:${STAGEMESH_GRAFANA_PORT:-3000}:3000']
    healthcheck:
      test: [CMD, wget, -qO/dev/null, 'http://127.0.0.1:3000/api/health']
      interval: "5s"
      timeout: "10s"
      start_period: "120s"
    restart: unless-stopped
    cap_drop: [ALL]
    security_opt: ['no-new-privileges:true']
volumes:
  cache: {}
  client-token: {}
  mesh-token: {}
  metrics: {}
