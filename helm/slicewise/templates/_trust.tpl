{{/*
Who is trusted. The default lists are here and not in values.yaml, because `helm upgrade --reuse-values` reads the
values of the old chart in place of ours.
*/}}

{{/* Where a DCGM exporter is believed, as a JSON list. */}}
{{- define "slicewise.dcgmNamespaces" -}}
{{- $nvidia := list "gpu-operator" "nvidia-gpu-operator" "gpu-operator-resources" }}
{{- $clouds := list "gke-managed-system" "gmp-public" "amazon-cloudwatch" "kube-system" }}
{{- $usual := concat (list .Values.reslicing.namespace) $nvidia $clouds | uniq }}
{{- /* Then the chart's Prometheus needs a RoleBinding in each, and so each must exist. */}}
{{- if and .Values.watchNamespaces (not .Values.prometheus.url) }}{{ $usual = list .Values.reslicing.namespace }}{{ end }}
{{- .Values.prometheus.dcgmNamespaces | default $usual | toJson }}
{{- end }}

{{/* Where scrapers and Grafana run, as a JSON list. */}}
{{- define "slicewise.monitoringNamespaces" -}}
{{- $plain := list "monitoring" "observability" "prometheus" "kube-prometheus-stack" "grafana" }}
{{- $platforms := list "kube-system" "gmp-system" "gke-gmp-system" "cattle-monitoring-system" }}
{{- $openshift := list "openshift-monitoring" "openshift-user-workload-monitoring" }}
{{- .Values.networkPolicy.monitoringNamespaces | default (concat $plain $platforms $openshift) | toJson }}
{{- end }}

{{/*
The namespaces of the scrapers that the cluster already has, as a JSON list. A scraper needs a ClusterRoleBinding to
find pods, and a tenant cannot make one. `helm template`, and so Argo CD, sees none.
*/}}
{{- define "slicewise.scraperNamespaces" -}}
{{- $found := list }}
{{- if not .Values.networkPolicy.monitoringNamespaces }}
{{- $scrapers := "prometheus|vmagent|alloy|grafana-agent|(otel|opentelemetry|adot).*collector|datadog" }}
{{- range (lookup "rbac.authorization.k8s.io/v1" "ClusterRoleBinding" "" "").items }}
{{- range .subjects }}
{{- if and (eq .kind "ServiceAccount") (regexMatch $scrapers .name) (ne .name "slicewise-prometheus") }}
{{- $found = append $found .namespace }}
{{- end }}
{{- end }}
{{- end }}
{{- end }}
{{- toJson $found }}
{{- end }}

{{- define "slicewise.prometheusHost" -}}
{{ regexReplaceAll "\\.?(:[0-9]+)?$" (urlParse .Values.prometheus.url).host "" | lower }}
{{- end }}

{{/* The namespace of the Service that prometheus.url names; empty if it names none. */}}
{{- define "slicewise.prometheusNamespace" -}}
{{- $host := include "slicewise.prometheusHost" . }}
{{- $domains := list "com" "net" "org" "io" "ai" "cloud" "internal" "local" "lan" "corp" }}
{{- if regexMatch "\\.svc(\\.|$)" $host }}
{{- regexReplaceAll "\\.svc(\\..*)?$" $host "" | splitList "." | last }}
{{- else if regexMatch "^[a-z0-9-]+$" $host }}
{{- .Release.Namespace }}
{{- else if regexMatch "^[a-z0-9-]+\\.[a-z0-9-]+$" $host }}
{{- $last := splitList "." $host | last }}
{{- if not (has $last $domains) }}{{ $last }}{{ end }}
{{- end }}
{{- end }}

{{/*
Not empty if the user has a Prometheus and nothing says where it scrapes from. Thanos, Mimir and hosted services answer
queries in one place, and are fed from another.
*/}}
{{- define "slicewise.publicMetrics" -}}
{{- $namespace := include "slicewise.prometheusNamespace" . }}
{{- $isUsual := has $namespace (include "slicewise.monitoringNamespaces" . | fromJsonArray) }}
{{- $isScraper := and $namespace (include "slicewise.prometheusHost" . | splitList "." | first | contains "prom") }}
{{- $isNamed := or .Values.networkPolicy.monitoringNamespaces .Values.networkPolicy.allowFrom }}
{{- if and (or .Values.prometheus.url (.Values.monitoring).podMonitors) (not (or $isNamed $isUsual $isScraper)) }}true{{ end }}
{{- end }}

{{/* The NetworkPolicy peers that may reach every port of our pods, as a JSON list. */}}
{{- define "slicewise.trustedPeers" -}}
{{- $name := "kubernetes.io/metadata.name" }}
{{- $peers := list }}
{{- range list "operator" "prometheus" }}
{{- $pods := dict "matchLabels" (dict "slicewise.dev/component" .) }}
{{- $peers = append $peers (dict "namespaceSelector" (dict "matchLabels" (dict $name $.Release.Namespace)) "podSelector" $pods) }}
{{- end }}
{{- $namespaces := append (include "slicewise.monitoringNamespaces" . | fromJsonArray) (include "slicewise.prometheusNamespace" .) }}
{{- $namespaces = concat $namespaces (include "slicewise.scraperNamespaces" . | fromJsonArray) }}
{{- $among := dict "key" $name "operator" "In" "values" ($namespaces | compact | uniq) }}
{{- /* A model that is served in one of those namespaces is still a tenant's. */}}
{{- $noModel := dict "key" "slicewise.dev/component" "operator" "NotIn" "values" (list "model" "worker" "router" "request-file" "payload-log") }}
{{- $peers = append $peers (dict "namespaceSelector" (dict "matchExpressions" (list $among)) "podSelector" (dict "matchExpressions" (list $noModel))) }}
{{- /* In Istio's ambient mode, the kubelet's probes come from these addresses and not from the node's. */}}
{{- range list "169.254.7.127/32" "fd16:9254:7127:1337:ffff:ffff:ffff:ffff/128" }}
{{- $peers = append $peers (dict "ipBlock" (dict "cidr" .)) }}
{{- end }}
{{- concat $peers (.Values.networkPolicy.allowFrom | default list) | toJson }}
{{- end }}
