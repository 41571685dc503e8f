# The server, Prometheus and Grafana, reachable from this machine only. From the repository root:
#   ICD_API_KEY=... GRAFANA_PASSWORD=... docker compose -f docker/compose.yaml up --build
name: icd

x-service: &service
  restart: unless-stopped
  cap_drop: [ALL]
  security_opt: ["no-new-privileges:true"]

services:
  icd:
    <<: *service
    image: icd-server
    build:
      context: ..
      dockerfile: docker/Dockerfile
    environment:
      # The server checks Host only on a loopback bind, so here the key is what stops DNS rebinding.
      ICD_API_KEY: ${ICD_API_KEY:?set it to the key that clients will send}
      ICD_OPEN_METRICS: "true"
      # Passed on if they are set.
      ICD_MODEL:
      ICD_WEAK_MODEL:
      ICD_WEAK_ADAPTER:
      HF_TOKEN:
    ports: ["127.0.0.1:8000:8000"]
    volumes: ["models:/models"]
    read_only: true
    tmpfs: [/tmp]
    # Longer than the server's shutdown_timeout.
    stop_grace_period: 35s

  prometheus:
    <<: *service
    image: prom/prometheus:v3.5.0
    ports: ["127.0.0.1:9090:9090"]
    volumes:
      - ./prometheus.yml:/etc/prometheus/prometheus.yml:ro
      - prometheus:/prometheus

  grafana:
    <<: *service
    image: grafana/grafana:12.1.0
    environment:
      GF_SECURITY_ADMIN_PASSWORD: ${GRAFANA_PASSWORD:?set it to a password for the Grafana user admin}
      GF_ANALYTICS_REPORTING_ENABLED: "false"
      GF_DASHBOARDS_DEFAULT_HOME_DASHBOARD_PATH: /etc/grafana/provisioning/dashboards/icd.json
    ports: ["127.0.0.1:3000:3000"]
    volumes:
      - ./grafana/datasources:/etc/grafana/provisioning/datasources:ro
      - ./grafana/dashboards:/etc/grafana/provisioning/dashboards:ro
      - grafana:/var/lib/grafana

volumes:
  models:
  prometheus:
  grafana:
