# Any flag of `jaxllm worker`. JAXLLM_CLUSTER_TOKEN belongs in /etc/jaxllm/secrets.env.
join: [leader-a.example.com:7000, leader-b.example.com:7000]
grace-period: 300 # keep TimeoutStopSec above it
log-format: json
