# Any flag of `jaxllm serve`. JAXLLM_API_KEY and JAXLLM_CLUSTER_TOKEN belong in /etc/jaxllm/secrets.env.
model: HuggingFaceTB/SmolLM2-360M-Instruct
host: 127.0.0.1
grace-period: 30 # keep TimeoutStopSec above it
log-format: json
# To lead workers, and compute nothing here:
# cluster-host: 0.0.0.0
# cluster-port: 7000
