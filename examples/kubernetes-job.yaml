# Generates on two pods that find each other with no flags. It needs an image with jaxllm[cuda12] and jax[k8s]:
#   kubectl apply -f examples/kubernetes-job.yaml
apiVersion: batch/v1
kind: Job
metadata:
  name: jaxllm-job
spec:
  completionMode: Indexed # a pod's index is its process id
  parallelism: 2 # the number of processes
  completions: 2
  backoffLimit: 0 # a fixed mesh cannot take a pod back
  template:
    spec:
      subdomain: jaxllm-job-hosts # the Service below; the coordinator is jaxllm-job-0.jaxllm-job-hosts
      serviceAccountName: jaxllm-job
      restartPolicy: Never
      containers:
        - name: jaxllm
          image: registry.example.com/jaxllm:0.1.0
          command: [jaxllm, generate]
          args: [The capital of France is, --mesh=2x1]
          resources:
            limits: {nvidia.com/gpu: 1}
---
# Gives each pod a name.
apiVersion: v1
kind: Service
metadata:
  name: jaxllm-job-hosts
spec:
  clusterIP: None
  publishNotReadyAddresses: true
  selector: {job-name: jaxllm-job}
---
apiVersion: v1
kind: ServiceAccount
metadata:
  name: jaxllm-job
---
# JAX finds its own pod in the list, and then reads that pod's Job.
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: jaxllm-job
rules:
  - {apiGroups: [""], resources: [pods], verbs: [list]}
  - {apiGroups: [batch], resources: [jobs], verbs: [get]}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  name: jaxllm-job
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: jaxllm-job}
subjects:
  - {kind: ServiceAccount, name: jaxllm-job}
---
# The coordinator and the collectives have no authentication, so only the pods themselves may reach them.
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: jaxllm-job
spec:
  podSelector:
    matchLabels: {job-name: jaxllm-job}
  ingress:
    - from:
        - podSelector:
            matchLabels: {job-name: jaxllm-job}
