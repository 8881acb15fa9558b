# `stagemesh deploy` overwrites this file.
global:
  scrape_interval: 5s
  evaluation_interval: 15s
rule_files: [alerts.yml]
scrape_configs:
  - job_name: stagemesh
    honor_labels: true
    authorization: &token
      type: Bearer  # Discovery in Prometheus 2.42 does not assume it.
      credentials_file: /run/stagemesh/client/token
    # The coordinator lists itself and every replica.
    http_sd_configs:
      - url: http://coordinator:8000/targets
        refresh_interval: 5s
        authorization: *token
