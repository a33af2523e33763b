{{- /* Kubernetes adds these to its own roles. None may write a status, which holds the pods' settings. */}}
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: slicewise-view
  labels:
    rbac.authorization.k8s.io/aggregate-to-view: "true"
    {{- include "slicewise.labels" . | nindent 4 }}
rules:
  - apiGroups: [slicewise.dev]
    resources: [inferenceservices, inferenceservices/scale, modelpools, gpupools]
    verbs: [get, list, watch]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: slicewise-edit
  labels:
    rbac.authorization.k8s.io/aggregate-to-edit: "true"
    {{- include "slicewise.labels" . | nindent 4 }}
rules:
  - apiGroups: [slicewise.dev]
    resources: [inferenceservices, inferenceservices/scale, modelpools]
    verbs: [get, list, watch, create, update, patch, delete, deletecollection]
