# Two leaders, of which one stands by, and their workers. docs/operations.md explains it. With an image from Dockerfile:
#   kubectl create secret generic jaxllm --from-literal=api-key=... --from-literal=cluster-token=$(openssl rand -hex 16)
#   kubectl apply -f deploy/kubernetes.yaml
apiVersion: v1
kind: ConfigMap
metadata:
  name: jaxllm
data:
  serve.yaml: |
    model: HuggingFaceTB/SmolLM2-360M-Instruct
    host: 0.0.0.0
    port: 50051
    http-port: 8000
    cluster-host: 0.0.0.0
    cluster-port: 7000
    replicas: auto
    recovery-timeout: 10 # after which a leader whose workers have gone to the other is no longer ready
    grace-period: 30
    log-format: json
  worker.yaml: |
    join: jaxllm-leader-0.jaxllm-leaders:7000,jaxllm-leader-1.jaxllm-leaders:7000
    grace-period: 300
    log-format: json
---
apiVersion: apps/v1
kind: StatefulSet
metadata:
  name: jaxllm-leader
spec:
  replicas: 2
  serviceName: jaxllm-leaders
  # The standby is never ready. An ordered start and a rolling update would both wait for it for ever.
  podManagementPolicy: Parallel
  updateStrategy: {type: OnDelete}
  selector:
    matchLabels: {app: jaxllm, role: leader}
  template:
    metadata:
      labels: {app: jaxllm, role: leader}
    spec:
      terminationGracePeriodSeconds: 50 # grace-period, and time to close
      automountServiceAccountToken: false
      enableServiceLinks: false
      securityContext:
        runAsNonRoot: true
        runAsUser: 10001
        fsGroup: 10001
        seccompProfile: {type: RuntimeDefault}
      topologySpreadConstraints:
        - maxSkew: 1
          topologyKey: kubernetes.io/hostname
          whenUnsatisfiable: ScheduleAnyway
          labelSelector:
            matchLabels: {app: jaxllm, role: leader}
      containers:
        - name: leader
          image: registry.example.com/jaxllm:0.1.0
          args: [serve, --config=/etc/jaxllm/serve.yaml]
          env:
            - name: JAXLLM_API_KEY
              valueFrom:
                secretKeyRef: {name: jaxllm, key: api-key}
            - name: JAXLLM_CLUSTER_TOKEN
              valueFrom:
                secretKeyRef: {name: jaxllm, key: cluster-token}
          ports:
            - {name: grpc, containerPort: 50051}
            - {name: http, containerPort: 8000}
            - {name: cluster, containerPort: 7000}
          startupProbe: # until the ports are open; a model loads after that
            httpGet: {path: /livez, port: http}
            periodSeconds: 2
            timeoutSeconds: 5
            failureThreshold: 60
          livenessProbe:
            httpGet: {path: /livez, port: http}
            periodSeconds: 10
            timeoutSeconds: 5
            failureThreshold: 6
          readinessProbe: # often, since it moves the Service to the leader that takes over
            httpGet: {path: /readyz, port: http}
            periodSeconds: 2
            timeoutSeconds: 5
            failureThreshold: 2
          resources:
            requests: {cpu: "1", memory: 2Gi}
            limits: {memory: 4Gi}
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
          volumeMounts:
            - {name: config, mountPath: /etc/jaxllm, readOnly: true}
            - {name: cache, mountPath: /var/cache/jaxllm}
            - {name: tmp, mountPath: /tmp}
      volumes:
        - {name: config, configMap: {name: jaxllm}}
        - {name: cache, emptyDir: {}}
        - {name: tmp, emptyDir: {}}
---
apiVersion: apps/v1
kind: StatefulSet
metadata:
  name: jaxllm-worker
spec:
  replicas: 3
  serviceName: jaxllm-workers
  podManagementPolicy: Parallel
  minReadySeconds: 120 # a worker has no probe, so this is its time to load before an update takes the next
  selector:
    matchLabels: {app: jaxllm, role: worker}
  template:
    metadata:
      labels: {app: jaxllm, role: worker}
    spec:
      terminationGracePeriodSeconds: 330 # grace-period, and time to close
      automountServiceAccountToken: false
      enableServiceLinks: false
      securityContext:
        runAsNonRoot: true
        runAsUser: 10001
        fsGroup: 10001
        fsGroupChangePolicy: OnRootMismatch
        seccompProfile: {type: RuntimeDefault}
      topologySpreadConstraints:
        - maxSkew: 1
          topologyKey: kubernetes.io/hostname
          whenUnsatisfiable: ScheduleAnyway
          labelSelector:
            matchLabels: {app: jaxllm, role: worker}
      containers:
        - name: worker
          image: registry.example.com/jaxllm:0.1.0
          args: [worker, --config=/etc/jaxllm/worker.yaml]
          env:
            - name: JAXLLM_CLUSTER_TOKEN
              valueFrom:
                secretKeyRef: {name: jaxllm, key: cluster-token}
          resources: # a worker offers what its limits allow; for a GPU, add nvidia.com/gpu: 1
            limits: {cpu: "4", memory: 8Gi}
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
          volumeMounts:
            - {name: config, mountPath: /etc/jaxllm, readOnly: true}
            - {name: cache, mountPath: /var/cache/jaxllm}
            - {name: tmp, mountPath: /tmp}
      volumes:
        - {name: config, configMap: {name: jaxllm}}
        - {name: tmp, emptyDir: {}}
  volumeClaimTemplates: # downloads, packed slices and compiled programs, which shorten a restart
    - metadata:
        name: cache
      spec:
        accessModes: [ReadWriteOnce]
        resources:
          requests: {storage: 20Gi}
---
# What clients use. Only the active leader is ready, so it gets every request.
apiVersion: v1
kind: Service
metadata:
  name: jaxllm
spec:
  selector: {app: jaxllm, role: leader}
  ports:
    - {name: grpc, port: 50051, targetPort: grpc}
    - {name: http, port: 8000, targetPort: http}
---
# Gives each leader a name. None is ready until workers have joined it by that name.
apiVersion: v1
kind: Service
metadata:
  name: jaxllm-leaders
spec:
  clusterIP: None
  publishNotReadyAddresses: true
  selector: {app: jaxllm, role: leader}
  ports:
    - {name: cluster, port: 7000, targetPort: cluster}
---
apiVersion: v1
kind: Service
metadata:
  name: jaxllm-workers
spec:
  clusterIP: None
  selector: {app: jaxllm, role: worker}
---
# A drain of nodes takes one worker at a time. Leaders have no budget: it would never let the only ready one go.
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: jaxllm-worker
spec:
  maxUnavailable: 1
  selector:
    matchLabels: {app: jaxllm, role: worker}
---
# JAX's coordinator and collectives have no authentication, so only these pods may reach them.
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: jaxllm
spec:
  podSelector:
    matchLabels: {app: jaxllm}
  ingress:
    - from:
        - podSelector:
            matchLabels: {app: jaxllm}
    - ports:
        - {port: grpc}
        - {port: http}
