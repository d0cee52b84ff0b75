# The controller's settings: see docs/controller.md and docs/launchers.md.
launchers:
  - name: pods
    max: 16
    labels: [gpus=8]
    url: https://gridci.gridci.svc:7878
    kubernetes:
      namespace: gridci-runners
      image: registry.example.org/gridci:latest
      pod:
        metadata:
          annotations:
            cluster-autoscaler.kubernetes.io/safe-to-evict: "false"
        spec:
          containers:
            - resources:
                requests: { cpu: "2", memory: 4Gi }
