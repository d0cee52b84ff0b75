# The namespace in which the launcher starts runners, and the launcher's permissions in it.
# Permission to create a Job allows mounting any Secret of the namespace, so use it for nothing else.
apiVersion: v1
kind: Namespace
metadata:
  name: gridci-runners
  labels:
    pod-security.kubernetes.io/enforce: baseline
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: gridci-launcher
  namespace: gridci-runners
rules:
  - { apiGroups: [batch], resources: [jobs], verbs: [create, list, delete] }
  - { apiGroups: [""], resources: [pods], verbs: [list] }
  - { apiGroups: [""], resources: [secrets], verbs: [create] }
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  name: gridci-launcher
  namespace: gridci-runners
roleRef: { apiGroup: rbac.authorization.k8s.io, kind: Role, name: gridci-launcher }
subjects:
  - { kind: ServiceAccount, name: gridci, namespace: gridci }
