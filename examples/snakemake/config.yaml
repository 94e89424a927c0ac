# A Snakemake profile that sends jobs to a Coaster service. See docs/service.md.
executor: cluster-generic
cluster-generic-submit-cmd: submit.py
cluster-generic-status-cmd: status
cluster-generic-cancel-cmd: cancel
jobs: 1000
# These ask Coaster, and cost the scheduler nothing.
seconds-between-status-checks: 1
max-status-checks-per-second: 100
latency-wait: 60
