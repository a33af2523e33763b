{{- /* A template, because Helm never upgrades what is in a chart's crds/ folder. */}}
{{- if .Values.crds.install }}
{{ .Files.Get "files/inferenceservices.yaml" }}
---
{{ .Files.Get "files/gpupools.yaml" }}
---
{{ .Files.Get "files/modelpools.yaml" }}
{{- end }}
