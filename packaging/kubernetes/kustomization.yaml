# kubectl apply -k packaging/kubernetes
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources: [controller.yaml, runners.yaml]
images:
  - name: gridci
    newName: registry.example.org/gridci
    newTag: latest
# The ConfigMap's name includes a hash of its content, so a change restarts the controller.
configMapGenerator:
  - name: settings
    namespace: gridci
    files: [settings.yml]
