# A single controller, with its data directory on a persistent volume.
apiVersion: v1
kind: Namespace
metadata:
  name: gridci
  labels:
    pod-security.kubernetes.io/enforce: restricted
---
apiVersion: v1
kind: ServiceAccount
metadata:
  name: gridci
  namespace: gridci
---
apiVersion: v1
kind: Service
metadata:
  name: gridci
  namespace: gridci
spec:
  selector: { app.kubernetes.io/name: gridci }
  ports:
    - { name: https, port: 7878 }
---
apiVersion: apps/v1
kind: StatefulSet
metadata:
  name: gridci
  namespace: gridci
spec:
  replicas: 1
  serviceName: gridci
  # With the default policy, a pod that fails on invalid settings is not replaced after a fix.
  podManagementPolicy: Parallel
  selector:
    matchLabels: { app.kubernetes.io/name: gridci }
  template:
    metadata:
      labels: { app.kubernetes.io/name: gridci }
    spec:
      serviceAccountName: gridci
      enableServiceLinks: false
      securityContext:
        runAsNonRoot: true
        fsGroup: 7878
        fsGroupChangePolicy: OnRootMismatch
        seccompProfile: { type: RuntimeDefault }
      containers:
        - name: controller
          image: gridci
          args: [serve, "--listen=0.0.0.0:7878", --config=/etc/gridci/settings.yml]
          ports:
            - { name: https, containerPort: 7878 }
          readinessProbe:
            httpGet: { scheme: HTTPS, port: https, path: /healthz }
            periodSeconds: 2
          resources:
            requests: { cpu: 500m, memory: 1Gi }
          terminationMessagePolicy: FallbackToLogsOnError
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: { drop: [ALL] }
          volumeMounts:
            - { name: data, mountPath: /var/lib/gridci }
            - { name: settings, mountPath: /etc/gridci, readOnly: true }
            - { name: scratch, mountPath: /tmp }
      volumes:
        - { name: settings, configMap: { name: settings } }
        - { name: scratch, emptyDir: {} }
  volumeClaimTemplates:
    - metadata: { name: data }
      spec:
        accessModes: [ReadWriteOnce]
        resources:
          requests: { storage: 200Gi }
