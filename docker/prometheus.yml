global:
  scrape_interval: 5s

scrape_configs:
  - job_name: icd
    static_configs:
      - targets: ["icd:8000"]
