{{- /* The operator acts for whoever wrote the service. These checks run in the API server, and so need no webhook. */}}
{{- if dig "admission" "enabled" true .Values.AsMap }}
{{- $volumeFields := cat
  "['name', 'configMap', 'csi', 'downwardAPI', 'emptyDir', 'ephemeral', 'image', 'persistentVolumeClaim',"
  "'projected', 'secret']" }}
{{- $restrictedTemplates := cat
  "variables.templates.all(template,"
  "template.?pod.?volumes.orValue([]).all(volume, volume.all(field, field in variables.volumeFields)) &&"
  "template.?pod.?annotations.orValue({}).all(key,"
  "!key.startsWith('container.apparmor.security.beta.kubernetes.io/') ||"
  "template.pod.annotations[key] == 'runtime/default' || template.pod.annotations[key].startsWith('localhost/')))" }}
{{- $mayCreatePods := cat
  "authorizer.group('').resource('pods').namespace(request.namespace).check('create').allowed() ||"
  "authorizer.group('apps').resource('deployments').namespace(request.namespace).check('create').allowed()" }}
{{- $notRestricted := cat
  "spec.pod has a volume or an AppArmor profile that a restricted pod may not have, so only someone who may"
  "create pods in this namespace may change this spec" }}
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata:
  name: slicewise
  labels: {{- include "slicewise.labels" . | nindent 4 }}
spec:
  failurePolicy: Fail
  matchConstraints:
    resourceRules:
      - {apiGroups: [slicewise.dev], apiVersions: ["*"], resources: [inferenceservices], operations: [CREATE, UPDATE]}
  # Whoever may edit a service may still label, promote or delete it.
  matchConditions:
    - {name: spec-changes, expression: "oldObject == null || object.spec != oldObject.spec"}
  variables:
    # A variant runs the author's choice of image with the pod settings of a revision that is already there.
    - name: revisions
      expression: >-
        has(object.spec.experiment) && oldObject != null ? oldObject.?status.?revisions.orValue([]) : []
    # Status has a revision's template until a ControllerRevision holds it, and after that only a summary.
    - name: templates
      expression: >-
        [object.spec] + variables.revisions.filter(revision, has(revision.template)).map(revision, revision.template)
    - name: volumeFields
      expression: {{ $volumeFields | quote }}
    - name: keepsFailover
      expression: >-
        !object.spec.?traffic.?failover.hasValue() ||
        oldObject != null && oldObject.spec.?traffic.?failover == object.spec.?traffic.?failover
    - name: restricted
      expression: >-
        {{ $restrictedTemplates }} &&
        variables.revisions.all(revision,
        revision.?volumeTypes.orValue([]).all(field, field in variables.volumeFields) &&
        revision.?appArmorProfiles.orValue([]).all(profile, profile == 'runtime/default' || profile.startsWith('localhost/')))
  validations:
    - expression: variables.restricted || {{ $mayCreatePods }}
      reason: Forbidden
      message: {{ $notRestricted | quote }}
    - expression: >-
        !object.spec.?traffic.?gateway.hasValue() ||
        oldObject != null && oldObject.spec.?traffic.?gateway == object.spec.?traffic.?gateway ||
        authorizer.group('gateway.networking.k8s.io').resource('httproutes').namespace(request.namespace)
        .check('create').allowed()
      reason: Forbidden
      message: only someone who may create HTTPRoutes in this namespace may set spec.traffic.gateway
    # The router calls that URL with that Secret. Whoever may create pods can call whatever a router can.
    - expression: variables.keepsFailover || {{ $mayCreatePods }}
      reason: Forbidden
      message: only someone who may create pods in this namespace may set spec.traffic.failover
    - expression: >-
        variables.keepsFailover || !has(object.spec.traffic.failover.secretName) ||
        authorizer.group('').resource('secrets').namespace(request.namespace)
        .name(object.spec.traffic.failover.secretName).check('get').allowed()
      reason: Forbidden
      message: only someone who may read its Secret may set spec.traffic.failover
    {{- with .Values.watchNamespaces }}
    - expression: {{ printf "request.namespace in %s" (toJson .) | quote }}
      message: Slicewise does not serve this namespace; see the chart's value watchNamespaces
    {{- end }}
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicyBinding
metadata:
  name: slicewise
  labels: {{- include "slicewise.labels" . | nindent 4 }}
spec: {policyName: slicewise, validationActions: [Deny]}
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata:
  name: slicewise-model-pools
  labels: {{- include "slicewise.labels" . | nindent 4 }}
spec:
  failurePolicy: Fail
  matchConstraints:
    resourceRules:
      - {apiGroups: [slicewise.dev], apiVersions: ["*"], resources: [modelpools], operations: [CREATE, UPDATE]}
  matchConditions:
    - {name: spec-changes, expression: "oldObject == null || object.spec != oldObject.spec"}
  variables:
    - name: templates
      expression: "[object.spec]"
    - name: volumeFields
      expression: {{ $volumeFields | quote }}
    - name: restricted
      expression: {{ $restrictedTemplates | quote }}
  validations:
    - expression: variables.restricted || {{ $mayCreatePods }}
      reason: Forbidden
      message: {{ $notRestricted | quote }}
    {{- with .Values.watchNamespaces }}
    - expression: {{ printf "request.namespace in %s" (toJson .) | quote }}
      message: Slicewise does not serve this namespace; see the chart's value watchNamespaces
    {{- end }}
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicyBinding
metadata:
  name: slicewise-model-pools
  labels: {{- include "slicewise.labels" . | nindent 4 }}
spec: {policyName: slicewise-model-pools, validationActions: [Deny]}
---
# A service without a status takes its revisions from this annotation, and a revision can have any pod settings.
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata:
  name: slicewise-checkpoint
  labels: {{- include "slicewise.labels" . | nindent 4 }}
spec:
  failurePolicy: Fail
  matchConstraints:
    resourceRules:
      - {apiGroups: [slicewise.dev], apiVersions: ["*"], resources: [inferenceservices], operations: [CREATE, UPDATE]}
  matchConditions:
    - name: checkpoint-is-written
      expression: >-
        object.metadata.?annotations[?'slicewise.dev/checkpoint'].hasValue() && (oldObject == null ||
        oldObject.metadata.?annotations[?'slicewise.dev/checkpoint'] !=
        object.metadata.?annotations[?'slicewise.dev/checkpoint'])
  validations:
    - expression: {{ $mayCreatePods }}
      reason: Forbidden
      message: >-
        only someone who may create pods in this namespace may write the annotation slicewise.dev/checkpoint;
        remove it from the manifest
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicyBinding
metadata:
  name: slicewise-checkpoint
  labels: {{- include "slicewise.labels" . | nindent 4 }}
spec: {policyName: slicewise-checkpoint, validationActions: [Deny]}
{{- end }}
