{{ include "slicewise.account" (list "slicewise-operator" .) }}
{{ include "slicewise.grant" (list "slicewise-operator" "slicewise-operator" .Values.watchNamespaces .) }}
{{ include "slicewise.grant" (list "slicewise-operator" "slicewise-operator-cluster" (list) .) }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: slicewise-operator-cluster
  labels: {{- include "slicewise.labels" . | nindent 4 }}
rules:
  - apiGroups: [slicewise.dev]
    resources: [gpupools]
    verbs: [list, watch]
  - apiGroups: [slicewise.dev]
    resources: [gpupools/status]
    verbs: [update]
  - apiGroups: [""]
    resources: [nodes]
    verbs: [list, watch]
  - apiGroups: [resource.k8s.io]
    resources: [resourceslices]
    verbs: [list, watch]
  # This role owns the disruption budgets, so that they go when the chart does.
  - apiGroups: [rbac.authorization.k8s.io]
    resources: [clusterroles]
    resourceNames: [slicewise-operator-cluster]
    verbs: [get]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: slicewise-operator
  labels: {{- include "slicewise.labels" . | nindent 4 }}
rules:
  - apiGroups: [slicewise.dev]
    resources: [inferenceservices]
    verbs: [list, watch, patch]  # It patches only an annotation, the checkpoint.
  - apiGroups: [slicewise.dev]
    resources: [modelpools]
    verbs: [list, watch]
  - apiGroups: [slicewise.dev]
    resources: [inferenceservices/status, modelpools/status]
    verbs: [update]
  - apiGroups: [apps]
    resources: [deployments]
    verbs: [list, watch, create, patch, delete]
  # Replicas that span nodes, and Kueue's queues for them.
  - apiGroups: [leaderworkerset.x-k8s.io]
    resources: [leaderworkersets]
    verbs: [list, watch, create, patch, delete]
  - apiGroups: [kueue.x-k8s.io]
    resources: [localqueues]
    verbs: [list, watch]
  # GPUs under Dynamic Resource Allocation.
  - apiGroups: [resource.k8s.io]
    resources: [resourceclaimtemplates]
    verbs: [list, watch, create, patch, delete]
  - apiGroups: [resource.k8s.io]
    resources: [resourceclaims]
    verbs: [list, watch]
  # Each revision's template.
  - apiGroups: [apps]
    resources: [controllerrevisions]
    verbs: [get, list, watch, create, patch, delete]
  - apiGroups: [""]
    resources: [pods]
    verbs: [list, watch]
  # To label pods with their node's zone, to say which are to go, and to lift a group's scheduling gate.
  - apiGroups: [""]
    resources: [pods]
    verbs: [patch]
  # To replace a pod whose engine hangs, within its disruption budget.
  - apiGroups: [""]
    resources: [pods/eviction]
    verbs: [create]
  # To make pods that their namespace admits.
  - apiGroups: [""]
    resources: [limitranges, resourcequotas]
    verbs: [list, watch]
  - apiGroups: [""]
    resources: [namespaces]
    verbs: [get]
  - apiGroups: [policy]
    resources: [poddisruptionbudgets]
    verbs: [list, watch, create, patch, delete]
  - apiGroups: [gateway.networking.k8s.io]
    resources: [httproutes]
    verbs: [list, create, patch, delete]
  - apiGroups: [""]
    resources: [events]
    verbs: [list, create]
  # The weights that each revision is pinned to, and the lists of adapters and of pools' members, which pods mount.
  - apiGroups: [""]
    resources: [configmaps]
    verbs: [list, watch]
  - apiGroups: [""]
    resources: [configmaps]
    resourceNames: [slicewise-weights{{ range until 16 }}, slicewise-adapters-{{ . }}, slicewise-members-{{ . }}{{ end }}]
    verbs: [create, patch, delete]
  # Each namespace's router. Server-side apply names the object, so even creating can be limited by name.
  # Where the API server guards owner references, as on OpenShift, changing an object's owners takes `delete`.
  - apiGroups: [""]
    resources: [services, serviceaccounts]
    verbs: [list, watch]
  - apiGroups: [""]
    resources: [services, serviceaccounts]
    resourceNames: [slicewise-router]
    verbs: [create, patch, delete]
  - apiGroups: [networking.k8s.io]
    resources: [networkpolicies]
    verbs: [list, watch]
  - apiGroups: [networking.k8s.io]
    resources: [networkpolicies]
    resourceNames:
      - slicewise-router
      - slicewise-managed-routers
      - slicewise-managed-models
      - slicewise-managed-groups
      - slicewise-managed-payload-logs
    verbs: [create, patch, delete]
  - apiGroups: [rbac.authorization.k8s.io]
    resources: [rolebindings]
    verbs: [list, watch]
  - apiGroups: [rbac.authorization.k8s.io]
    resources: [rolebindings]
    resourceNames: [slicewise-router]
    verbs: [create, patch, delete]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: slicewise-leader
  namespace: {{ .Release.Namespace }}
  labels: {{- include "slicewise.labels" . | nindent 4 }}
rules:
  - apiGroups: [coordination.k8s.io]
    resources: [leases]
    verbs: [create]
  - apiGroups: [coordination.k8s.io]
    resources: [leases]
    resourceNames: [slicewise-operator]
    verbs: [get, update]
  # Each experiment's ledger.
  - apiGroups: [""]
    resources: [configmaps]
    verbs: [get, list, create, patch, delete]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  name: slicewise-leader
  namespace: {{ .Release.Namespace }}
  labels: {{- include "slicewise.labels" . | nindent 4 }}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: slicewise-leader}
subjects:
  - {kind: ServiceAccount, name: slicewise-operator, namespace: {{ .Release.Namespace | quote }}}
---
# The operator binds this within each namespace that has a router.
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: slicewise-router
  labels: {{- include "slicewise.labels" . | nindent 4 }}
rules:
  - apiGroups: [slicewise.dev]
    resources: [inferenceservices]
    verbs: [list, watch]
  - apiGroups: [""]
    resources: [pods]
    verbs: [list, watch]
