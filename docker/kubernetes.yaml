# Three stateless replicas. Push the image to your registry and name it below, then:
#   kubectl create secret generic icd --from-literal=api-key="$ICD_API_KEY"
#   kubectl apply -f docker/kubernetes.yaml
apiVersion: apps/v1
kind: Deployment
metadata:
  name: icd
spec:
  replicas: 3
  selector:
    matchLabels: {app: icd}
  strategy:
    rollingUpdate: {maxUnavailable: 0, maxSurge: 1}
  # Longer than the startup probe allows.
  progressDeadlineSeconds: 1200
  template:
    metadata:
      labels: {app: icd}
      annotations:
        prometheus.io/scrape: "true"
        prometheus.io/port: "8000"
    spec:
      # Links to a Service named icd would set ICD_PORT=tcp://..., which the server would read as its own setting.
      enableServiceLinks: false
      automountServiceAccountToken: false
      # Longer than ICD_SHUTDOWN_DELAY plus ICD_SHUTDOWN_TIMEOUT.
      terminationGracePeriodSeconds: 140
      securityContext:
        runAsNonRoot: true
        runAsUser: 10001
        runAsGroup: 10001
        fsGroup: 10001
        seccompProfile: {type: RuntimeDefault}
      topologySpreadConstraints:
        - maxSkew: 1
          topologyKey: kubernetes.io/hostname
          whenUnsatisfiable: ScheduleAnyway
          labelSelector:
            matchLabels: {app: icd}
      containers:
        - name: icd
          image: registry.example.com/icd-server:0.1.0
          ports:
            - {name: http, containerPort: 8000}
          env:
            - name: ICD_API_KEY
              valueFrom:
                secretKeyRef: {name: icd, key: api-key}
            - {name: ICD_OPEN_METRICS, value: "true"}
            - {name: ICD_LOG_FORMAT, value: json}
            - {name: ICD_SHUTDOWN_DELAY, value: "15"}
            - {name: ICD_SHUTDOWN_TIMEOUT, value: "120"}
          # Sized for the default model. The server fits its threads and KV cache to the limits.
          resources:
            limits: {cpu: "4", memory: 4Gi}
          # The port refuses connections until the model is downloaded and loaded: allow 15 minutes.
          startupProbe:
            httpGet: {path: /health, port: http}
            periodSeconds: 5
            timeoutSeconds: 3
            failureThreshold: 180
          readinessProbe:
            httpGet: {path: /ready, port: http}
            periodSeconds: 5
            timeoutSeconds: 3
            failureThreshold: 2
          livenessProbe:
            httpGet: {path: /health, port: http}
            periodSeconds: 10
            timeoutSeconds: 5
            failureThreshold: 3
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
          volumeMounts:
            - {name: models, mountPath: /models}
            - {name: tmp, mountPath: /tmp}
      volumes:
        - {name: models, emptyDir: {}}
        - {name: tmp, emptyDir: {}}
---
apiVersion: v1
kind: Service
metadata:
  name: icd
spec:
  selector: {app: icd}
  ports:
    - {name: http, port: 8000, targetPort: http}
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: icd
spec:
  maxUnavailable: 1
  selector:
    matchLabels: {app: icd}
