# Generated from operator/slicewise/api by `make crds`. Do not edit.
apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata:
  name: inferenceservices.slicewise.dev
  annotations:
    helm.sh/resource-policy: keep
spec:
  group: slicewise.dev
  scope: Namespaced
  names:
    kind: InferenceService
    plural: inferenceservices
    singular: inferenceservice
    shortNames:
    - infsvc
  versions:
  - name: v1alpha1
    served: true
    storage: true
    subresources:
      status: {}
      scale:
        specReplicasPath: .spec.replicas
        statusReplicasPath: .status.replicas
        labelSelectorPath: .status.selector
    additionalPrinterColumns:
    - name: Ready
      type: string
      jsonPath: .status.conditions[?(@.type=="Ready")].status
    - name: Status
      type: string
      jsonPath: .status.conditions[?(@.type=="Ready")].reason
    - name: Available
      type: integer
      jsonPath: .status.readyReplicas
    - name: Rollout
      type: string
      jsonPath: .status.rollout.phase
    - name: URL
      type: string
      jsonPath: .status.url
    - name: Age
      type: date
      jsonPath: .metadata.creationTimestamp
    - name: Model
      type: string
      jsonPath: .status.revisions[0].modelUri
      priority: 1
    - name: GPU
      type: string
      jsonPath: .status.revisions[0].device.kind
      priority: 1
    - name: Card
      type: string
      jsonPath: .status.revisions[0].cards[0]
      priority: 1
    - name: Pool
      type: string
      jsonPath: .status.revisions[0].modelPool
      priority: 1
    - name: Message
      type: string
      jsonPath: .status.conditions[?(@.type=="Ready")].message
      priority: 1
    schema:
      openAPIV3Schema:
        description: A model that Slicewise serves, scales and rolls out.
        properties:
          spec:
            description: The model, and how to run, scale and roll it out. Only model.uri is required.
            properties:
              model:
                description: The model to serve.
                properties:
                  uri:
                    description: 'Where the model is: hf://org/name[@revision], s3://, gs://, https://, oci://, pvc://claim/path
                      or file:///path.'
                    maxLength: 2048
                    type: string
                  task:
                    enum:
                    - text-classification
                    - token-classification
                    - embedding
                    - reranking
                    - image-classification
                    - text2text-generation
                    - question-answering
                    - image-embedding
                    - audio-embedding
                    - tabular
                    - tensor
                    - pipeline
                    - audio-classification
                    - automatic-speech-recognition
                    - depth-estimation
                    - fill-mask
                    - image-feature-extraction
                    - image-segmentation
                    - image-text-to-text
                    - object-detection
                    - text-generation
                    - text-to-audio
                    - zero-shot-audio-classification
                    - zero-shot-classification
                    - zero-shot-image-classification
                    - zero-shot-object-detection
                    type: string
                    description: The model's task. By default it is detected from the model's files.
                  handler:
                    maxLength: 256
                    pattern: ^[A-Za-z0-9_./-]+\.py:[A-Za-z_]\w*$
                    type: string
                    description: Your own Python class, in a file stored with the model, such as handler.py:Model.
                  requirements:
                    maxLength: 256
                    pattern: ^[A-Za-z0-9_][A-Za-z0-9_./-]*$
                    type: string
                    description: A pip requirements file stored with the handler, such as requirements.txt. It is installed
                      once and cached.
                  secretName:
                    maxLength: 253
                    pattern: ^[a-z0-9]([-a-z0-9.]*[a-z0-9])?$
                    type: string
                    description: A Secret whose keys become environment variables for the download, such as HF_TOKEN.
                  cache:
                    description: A PVC that caches downloaded models. Pods and services may share it, and a cached model needs
                      no network.
                    properties:
                      claimName:
                        description: The name of a PersistentVolumeClaim. It must be ReadWriteMany if the pods may run on
                          several nodes.
                        maxLength: 253
                        pattern: ^[a-z0-9]([-a-z0-9.]*[a-z0-9])?$
                        type: string
                      maxSize:
                        pattern: ^[0-9]+(\.[0-9]+)?([KMGTPE]i|[mkMGTPE]|[eE][0-9]{1,2})?$
                        x-kubernetes-int-or-string: true
                        description: Above this size, unused models are evicted, the least recently used first. By default
                          80% of the volume.
                    required:
                    - claimName
                    type: object
                    x-kubernetes-validations:
                    - fieldPath: .maxSize
                      message: must be at least 1Mi, with its unit, as in 50Gi
                      rule: '!has(self.maxSize) || !quantity(string(self.maxSize)).isLessThan(quantity(''1Mi''))'
                  allowPickle:
                    type: boolean
                    description: Allow loading pickle files, which can run arbitrary code.
                  trustRemoteCode:
                    type: boolean
                    description: Allow running the Python code that comes with a transformers model.
                required:
                - uri
                type: object
                x-kubernetes-validations:
                - fieldPath: .uri
                  message: must be hf://org/name[@revision], s3://, gs://, https://, oci://registry/name:tag, pvc://claim/path
                    or file:///absolute/path
                  rule: self.uri.matches('^(hf://[^/]|s3://[^/]|gs://[^/]|https?://[^/]|pvc://[a-z0-9]([-a-z0-9.]*[a-z0-9])?(/|$)|file:///)')
                    || self.uri.matches('^oci://[A-Za-z0-9][-A-Za-z0-9_.:/@]*$')
                - fieldPath: .handler
                  message: 'set task or handler, not both: a handler replaces the built-in task'
                  rule: '!(has(self.task) && has(self.handler))'
                - fieldPath: .requirements
                  message: needs model.handler
                  rule: '!has(self.requirements) || has(self.handler)'
              server:
                description: How the model server runs the model.
                properties:
                  engine:
                    enum:
                    - torch
                    - onnxruntime
                    - openvino
                    - tensorrt
                    - vllm
                    type: string
                    description: The inference engine. By default torch, or what an ONNX file or an optimized model needs.
                      vllm runs vLLM.
                  precision:
                    enum:
                    - fp32
                    - fp16
                    - bf16
                    - int8
                    type: string
                    description: The precision to compute in. By default, the precision in which the weights are stored.
                  compile:
                    type: boolean
                    description: Use torch.compile and, on a GPU, CUDA graphs. The pods start more slowly. On by default for
                      vLLM.
                  startupTimeout:
                    maxLength: 32
                    pattern: ^([0-9]{1,5}(\.[0-9]+)?(ms|s|m|h))+$
                    type: string
                    description: How long a pod may take to download, load and warm up before it is restarted. Default 30m.
                  batching:
                    description: Upper limits for dynamic batching. The server chooses the batch size and the wait within
                      them.
                    properties:
                      maxSize:
                        maximum: 1024
                        minimum: 1
                        type: integer
                        description: The most rows in a batch. Default 32; for a language model, the sequences that fit its
                          KV cache, up to 512.
                      maxWait:
                        maxLength: 32
                        pattern: ^([0-9]{1,5}(\.[0-9]+)?(ms|s|m|h))+$
                        type: string
                        description: The longest time that a request waits for its batch to fill. Default 2ms.
                    type: object
                  featureCache:
                    description: Keeps each finished row in the pod's memory by its content, so that requests that overlap
                      share the work.
                    properties:
                      maxSize:
                        pattern: ^[0-9]+(\.[0-9]+)?([KMGTPE]i|[mkMGTPE]|[eE][0-9]{1,2})?$
                        x-kubernetes-int-or-string: true
                        description: The memory for it in each pod. Default 256Mi.
                    type: object
                    x-kubernetes-validations:
                    - fieldPath: .maxSize
                      message: must be at least 1Mi, with its unit, as in 256Mi
                      rule: '!has(self.maxSize) || !quantity(string(self.maxSize)).isLessThan(quantity(''1Mi''))'
                  parallelism:
                    enum:
                    - tensor
                    - pipeline
                    type: string
                    description: 'How a language model is split over gpu.count GPUs: tensor parallelism (the default) or pipeline
                      parallelism.'
                  image:
                    maxLength: 512
                    pattern: ^\S+$
                    type: string
                    description: Your own build of the Slicewise server or of vLLM; or, with command, args, port or readinessPath,
                      any server.
                  command:
                    items:
                      type: string
                    maxItems: 64
                    minItems: 1
                    type: array
                    description: The command of a custom server. By default, the image's entrypoint.
                  args:
                    items:
                      type: string
                    maxItems: 256
                    minItems: 1
                    type: array
                    description: More flags for vLLM, or a custom server's arguments, which may use $(MODEL), $(MODEL_REVISION),
                      $(MODEL_NAME).
                  port:
                    maximum: 65535
                    minimum: 1
                    type: integer
                    description: The HTTP port of a custom server. Default 8000.
                  readinessPath:
                    maxLength: 256
                    pattern: ^/\S*$
                    type: string
                    description: The path at which a custom server answers 200 once it is ready. Default /health.
                type: object
                x-kubernetes-validations:
                - fieldPath: .image
                  message: is needed with command, args, port or readinessPath, which describe a custom server
                  rule: '!(!(has(self.engine) && self.engine == ''vllm'') && (has(self.command) || has(self.args) || has(self.port)
                    || has(self.readinessPath))) || has(self.image)'
                - message: engine, precision, compile, batching and parallelism are only for the Slicewise server; use args
                  rule: '!(!(has(self.engine) && self.engine == ''vllm'') && (has(self.command) || has(self.args) || has(self.port)
                    || has(self.readinessPath))) || !(has(self.engine) || has(self.precision) || has(self.compile) || has(self.batching)
                    || has(self.parallelism))'
                - fieldPath: .compile
                  message: needs the engine torch or vllm
                  rule: '!(has(self.compile) && self.compile && has(self.engine) && !(self.engine in [''torch'', ''vllm'']))'
                - message: the operator writes vLLM's command, port and readinessPath; add flags with args
                  rule: '!(has(self.engine) && self.engine == ''vllm'') || !(has(self.command) || has(self.port) || has(self.readinessPath))'
                - fieldPath: .featureCache
                  message: is only for the Slicewise server
                  rule: '!has(self.featureCache) || !(has(self.engine) && self.engine == ''vllm'') && !(!(has(self.engine)
                    && self.engine == ''vllm'') && (has(self.command) || has(self.args) || has(self.port) || has(self.readinessPath)))'
              gpu:
                description: 'The GPU of each replica: one MIG partition, a share, or whole GPUs. Without it the model runs
                  on the CPU.'
                properties:
                  profile:
                    maxLength: 32
                    pattern: ^[A-Za-z0-9]([A-Za-z0-9.+-]*[A-Za-z0-9])?$
                    type: string
                    description: A MIG profile such as 1g.10gb, or auto to choose the size that meets the SLO with the least
                      GPU in total.
                  memory:
                    pattern: ^[0-9]+(\.[0-9]+)?([KMGTPE]i|[mkMGTPE]|[eE][0-9]{1,2})?$
                    x-kubernetes-int-or-string: true
                    description: The GPU memory needed. The pod gets the cheapest MIG partition or whole GPU that has that
                      much.
                  count:
                    maximum: 16
                    minimum: 1
                    type: integer
                    description: A number of whole GPUs. A language model is split over them, and a handler may use them all.
                  nodes:
                    maximum: 64
                    minimum: 1
                    type: integer
                    description: The nodes that one replica of a language model spans, with `count` GPUs on each. It needs
                      LeaderWorkerSet.
                  fabric:
                    description: The fast network between a group's nodes, such as InfiniBand, RoCE or EFA.
                    properties:
                      resources:
                        additionalProperties:
                          pattern: ^[0-9]+(\.[0-9]+)?([KMGTPE]i|[mkMGTPE]|[eE][0-9]{1,2})?$
                          x-kubernetes-int-or-string: true
                        description: 'The devices that each pod gets, under the names that your cluster gives them, as in
                          {rdma/hca: 1}.'
                        maxProperties: 16
                        type: object
                      networks:
                        description: The NetworkAttachmentDefinitions that each pod joins, as NAME or NAMESPACE/NAME.
                        items:
                          maxLength: 317
                          pattern: ^([a-z0-9][-a-z0-9]*/)?[a-z0-9][-a-z0-9.]*$
                          type: string
                        maxItems: 32
                        type: array
                    type: object
                  products:
                    items:
                      maxLength: 56
                      pattern: ^[A-Za-z0-9]([A-Za-z0-9 _.-]*[A-Za-z0-9])?$
                      type: string
                    maxItems: 8
                    minItems: 1
                    type: array
                    description: The cards that may be used, the preferred first, as in [L4, T4]. By default any, the cheapest
                      first.
                  shared:
                    type: boolean
                    description: Whether a time-sliced or MPS share of a card will do. The server then keeps within its share
                      of the memory.
                type: object
                x-kubernetes-validations:
                - message: 'set exactly one of profile, memory and count: a pod can use only one MIG slice, so if that is
                    not enough, ask for a larger profile or for whole GPUs'
                  rule: '[has(self.profile), has(self.memory), has(self.count)].exists_one(given, given) || !has(self.profile)
                    && !has(self.memory) && !has(self.count) && (has(self.products) || has(self.shared))'
                - fieldPath: .memory
                  message: must be from 1Mi to 1Ti, with its unit, as in 8Gi
                  rule: '!has(self.memory) || [quantity(string(self.memory))].all(q, !q.isLessThan(quantity(''1Mi'')) && !q.isGreaterThan(quantity(''1Ti'')))'
                - fieldPath: .shared
                  message: 'a pod can use only one share, of a whole card; use it with memory, or with count: 1'
                  rule: '!has(self.shared) || !self.shared || !has(self.profile) && (!has(self.count) || self.count == 1)'
                - fieldPath: .nodes
                  message: needs gpu.count, the number of whole GPUs on each node
                  rule: '!has(self.nodes) || self.nodes == 1 || has(self.count) && (!has(self.shared) || !self.shared)'
                - fieldPath: .fabric
                  message: connects the nodes of one replica, and so needs gpu.nodes above 1
                  rule: '!has(self.fabric) || has(self.nodes) && self.nodes > 1'
              pod:
                description: Settings for the model's pods. Each field has the same meaning as in a Pod.
                properties:
                  resources:
                    description: CPU, memory and other resources of the server's container. Ask for GPUs in spec.gpu.
                    properties:
                      requests:
                        additionalProperties:
                          pattern: ^[0-9]+(\.[0-9]+)?([KMGTPE]i|[mkMGTPE]|[eE][0-9]{1,2})?$
                          x-kubernetes-int-or-string: true
                        description: Resource requests. By default 1Gi of memory and 250m of CPU; a GPU pod requests one core
                          per GPU, and disk.
                        type: object
                      limits:
                        additionalProperties:
                          pattern: ^[0-9]+(\.[0-9]+)?([KMGTPE]i|[mkMGTPE]|[eE][0-9]{1,2})?$
                          x-kubernetes-int-or-string: true
                        description: Resource limits.
                        type: object
                    type: object
                  env:
                    description: Environment variables of the server's container.
                    items:
                      type: object
                      x-kubernetes-preserve-unknown-fields: true
                    type: array
                  envFrom:
                    description: ConfigMaps and Secrets to read environment variables from.
                    items:
                      type: object
                      x-kubernetes-preserve-unknown-fields: true
                    type: array
                  volumes:
                    description: Volumes of the pod, such as the one that holds a file:// model.
                    items:
                      type: object
                      x-kubernetes-preserve-unknown-fields: true
                    type: array
                  volumeMounts:
                    description: Where the server's container mounts the volumes.
                    items:
                      type: object
                      x-kubernetes-preserve-unknown-fields: true
                    type: array
                  nodeSelector:
                    additionalProperties:
                      type: string
                    description: Labels that a node must have.
                    type: object
                  tolerations:
                    description: Taints to tolerate. GPU pods already tolerate nvidia.com/gpu.
                    items:
                      type: object
                      x-kubernetes-preserve-unknown-fields: true
                    type: array
                  affinity:
                    type: object
                    x-kubernetes-preserve-unknown-fields: true
                    description: Node and pod affinity.
                  serviceAccountName:
                    maxLength: 253
                    pattern: ^[a-z0-9]([-a-z0-9.]*[a-z0-9])?$
                    type: string
                    description: The pods' service account. Its token is mounted only if this is set.
                  imagePullSecrets:
                    description: Secrets for pulling the server's image.
                    items:
                      type: object
                      x-kubernetes-preserve-unknown-fields: true
                    type: array
                  priorityClassName:
                    maxLength: 253
                    pattern: ^[a-z0-9]([-a-z0-9.]*[a-z0-9])?$
                    type: string
                    description: The pods' priority class.
                  runtimeClassName:
                    maxLength: 253
                    pattern: ^[a-z0-9]([-a-z0-9.]*[a-z0-9])?$
                    type: string
                    description: The pods' runtime class; some clusters need nvidia here.
                  securityContext:
                    description: The user and groups that the server runs as. The rest is fixed at the Pod Security level
                      `restricted`.
                    properties:
                      runAsUser:
                        maximum: 2147483647
                        minimum: 1
                        type: integer
                        description: The user ID. By default the image's, or 65532 if that is root or not numeric. OpenShift
                          assigns its own.
                      runAsGroup:
                        maximum: 2147483647
                        minimum: 0
                        type: integer
                        description: The group ID. By default, the user's own group.
                      fsGroup:
                        maximum: 2147483647
                        minimum: 0
                        type: integer
                        description: The group that owns the pod's volumes. With model.cache, by default 65532 or the one
                          that OpenShift assigns.
                    type: object
                  labels:
                    additionalProperties:
                      type: string
                    description: Extra labels for the pods.
                    type: object
                  annotations:
                    additionalProperties:
                      type: string
                    description: Extra annotations for the pods.
                    type: object
                type: object
              modelPool:
                maxLength: 253
                pattern: ^[a-z0-9]([-a-z0-9.]*[a-z0-9])?$
                type: string
                description: The name of a ModelPool in this namespace. Its pods then serve the model, which has none of its
                  own.
              adapters:
                description: LoRA adapters of a language model, for the bundled server or vLLM.
                items:
                  description: A LoRA adapter in PEFT's format. It is no part of the revision, so adding or removing one restarts
                    no pod.
                  properties:
                    name:
                      description: A request asks for the adapter with the model SERVICE:NAME.
                      maxLength: 32
                      pattern: ^[a-z0-9]([-a-z0-9]*[a-z0-9])?$
                      type: string
                    uri:
                      description: Where the adapter is, in any form that model.uri takes but oci://.
                      maxLength: 2048
                      type: string
                  required:
                  - name
                  - uri
                  type: object
                  x-kubernetes-validations:
                  - fieldPath: .uri
                    message: must be hf://org/name[@revision], s3://, gs://, https://, pvc://claim/path or file:///absolute/path
                    rule: self.uri.matches('^(hf://[^/]|s3://[^/]|gs://[^/]|https?://[^/]|pvc://[a-z0-9]([-a-z0-9.]*[a-z0-9])?(/|$)|file:///)')
                maxItems: 128
                type: array
                x-kubernetes-list-map-keys:
                - name
                x-kubernetes-list-type: map
              slo:
                description: The latency SLO, which autoscaling and batching aim for. Changing it restarts no pod.
                properties:
                  latency:
                    description: The time within which a request must be answered or, if the answer is streamed, the stream
                      must begin.
                    maxLength: 32
                    pattern: ^([0-9]{1,5}(\.[0-9]+)?(ms|s|m|h))+$
                    type: string
                  percentile:
                    default: 95
                    description: The percent of requests that must meet the latency. A canary's latency is also compared at
                      this percentile.
                    maximum: 99.99
                    minimum: 50
                    type: number
                  timePerToken:
                    maxLength: 32
                    pattern: ^([0-9]{1,5}(\.[0-9]+)?(ms|s|m|h))+$
                    type: string
                    description: The longest mean time between the tokens of a stream. A slower stream misses the SLO, also
                      in a canary.
                required:
                - latency
                type: object
              replicas:
                maximum: 1000
                minimum: 0
                type: integer
                description: A fixed number of replicas, which `kubectl scale` also sets. While it is set, autoscaling is
                  off.
              scaling:
                description: Autoscaling, based on metrics in Prometheus. It is off while spec.replicas is set.
                properties:
                  minReplicas:
                    default: 1
                    description: The minimum number of replicas. With 0, an idle service scales to zero, and the next request
                      starts it.
                    maximum: 1000
                    minimum: 0
                    type: integer
                  maxReplicas:
                    maximum: 1000
                    minimum: 1
                    type: integer
                    description: The maximum number of replicas. By default 10, or minReplicas if that is higher.
                  idleAfter:
                    default: 5m
                    description: 'With minReplicas 0: how long there must be no request before the service scales to zero.'
                    maxLength: 32
                    pattern: ^([0-9]{1,5}(\.[0-9]+)?(ms|s|m|h))+$
                    type: string
                  scaleDownAfter:
                    maxLength: 32
                    pattern: ^([0-9]{1,5}(\.[0-9]+)?(ms|s|m|h))+$
                    type: string
                    description: How long load must stay low before replicas are removed. By default this is learned or, with
                      metrics, 5m.
                  metrics:
                    description: Your own targets. The highest count of these and of slo wins. With neither, scaling keeps
                      queues short.
                    items:
                      description: A metric to scale on, and its target value for one replica.
                      properties:
                        type:
                          description: Requests in flight, per second or queued; the percent of GPU time or GPU memory in
                            use; or your own query.
                          enum:
                          - Concurrency
                          - RequestRate
                          - QueueLength
                          - GPUUtilization
                          - GPUMemory
                          - Query
                          type: string
                        target:
                          description: The target value for one replica.
                          exclusiveMinimum: true
                          type: number
                          minimum: 0
                        query:
                          maxLength: 2000
                          minLength: 1
                          type: string
                          description: 'For the type Query: PromQL whose results are summed. It sees only series with this
                            namespace''s label.'
                      required:
                      - type
                      - target
                      type: object
                      x-kubernetes-validations:
                      - fieldPath: .query
                        message: the type Query needs a query, and no other type takes one
                        rule: has(self.query) == (self.type == 'Query')
                      - fieldPath: .target
                        message: must be a percent, at most 100
                        rule: '!self.type.startsWith(''GPU'') || self.target <= 100'
                    maxItems: 8
                    type: array
                    x-kubernetes-list-map-keys:
                    - type
                    x-kubernetes-list-type: map
                type: object
                x-kubernetes-validations:
                - fieldPath: .minReplicas
                  message: minReplicas must not be above maxReplicas
                  rule: '!has(self.maxReplicas) || self.minReplicas <= self.maxReplicas'
                default: {}
              rollout:
                description: How a change to model, server, gpu or pod is rolled out.
                properties:
                  strategy:
                    default: Canary
                    description: Canary shifts traffic step by step. Immediate moves all traffic as soon as the new pods are
                      ready.
                    enum:
                    - Canary
                    - Immediate
                    type: string
                  replay:
                    description: 'Before a new revision gets any user, both revisions answer recent requests, and are compared
                      in pairs.


                      This is on by default. A handler or a custom image may have side effects, so for those `replay: {}`
                      turns it on.'
                    properties:
                      enabled:
                        default: true
                        description: With false, routers keep no requests, and a canary is judged only by live traffic.
                        type: boolean
                      minAgreement:
                        default: 0.8
                        description: With new weights, the rollout pauses for approval if less than this share of the answers
                          agree with stable's.
                        maximum: 1
                        minimum: 0
                        type: number
                      requests:
                        maxLength: 2048
                        type: string
                        description: A JSON Lines file of your own requests, which may have expected answers. It is a URI
                          such as model.uri takes.
                    type: object
                    x-kubernetes-validations:
                    - fieldPath: .requests
                      message: must be the URI of a file, such as s3://bucket/requests.jsonl or pvc://claim/requests.jsonl
                      rule: '!has(self.requests) || self.requests.matches(''^(hf://[^/]|s3://[^/]|gs://[^/]|https?://[^/]|pvc://[a-z0-9]([-a-z0-9.]*[a-z0-9])?(/|$)|file:///)'')'
                  shadow:
                    description: Before the first step, mirror requests to the canary and compare its answers with the stable
                      revision's.
                    properties:
                      percent:
                        default: 20
                        description: The percent of requests that are mirrored. Clients never see the canary's answers to
                          them.
                        maximum: 100
                        minimum: 1
                        type: integer
                      minAgreement:
                        default: 0.98
                        description: The share of answers that must agree, from 0 to 1.
                        maximum: 0.9999
                        minimum: 0
                        type: number
                      tolerance:
                        default: 0.05
                        description: Two vectors agree if the distance between them is at most this fraction of their length.
                        maximum: 1
                        minimum: 0
                        type: number
                      minSimilarity:
                        default: 0.99
                        description: Two embeddings agree if their cosine similarity is at least this.
                        maximum: 1
                        minimum: 0
                        type: number
                    type: object
                  steps:
                    default:
                    - percent: 10
                      hold: 1m
                      approval: false
                    - percent: 50
                      hold: 1m
                      approval: false
                    description: The canary's steps, in order.
                    items:
                      description: One step of a canary rollout. The canary is promoted after the last step.
                      properties:
                        percent:
                          description: The canary's percent of requests. It is below 100, because the stable revision is needed
                            for comparison.
                          maximum: 99
                          minimum: 1
                          type: integer
                        hold:
                          default: 1m
                          description: The minimum time to stay at this step.
                          maxLength: 32
                          pattern: ^([0-9]{1,5}(\.[0-9]+)?(ms|s|m|h))+$
                          type: string
                        approval:
                          default: false
                          description: After the step has passed its gates, stay at it until someone runs `slicewise promote`.
                          type: boolean
                      required:
                      - percent
                      type: object
                    maxItems: 20
                    minItems: 1
                    type: array
                  gates:
                    description: How much worse than the stable revision a canary may be. Narrow margins need more traffic
                      to decide.
                    properties:
                      maxErrorIncrease:
                        default: 0.01
                        description: 'How much higher the canary''s error rate may be: 0.01 is one percentage point.'
                        maximum: 1
                        minimum: 0
                        type: number
                      maxSlowdown:
                        default: 0.2
                        description: 'How much higher the canary''s latency at slo.percentile may be: 0.2 is 20%.'
                        minimum: 0
                        type: number
                      maxRewardDrop:
                        minimum: 0
                        type: number
                        description: How much lower the canary's mean reward may be. If this is set, each step waits for users'
                          feedback.
                      queries:
                        description: Further gates, on your own PromQL queries.
                        items:
                          description: A gate on your own metric. The query is run for the canary and for the stable revision,
                            and compared.
                          properties:
                            name:
                              description: The gate's name, which status shows as query/NAME.
                              maxLength: 32
                              pattern: ^[a-z0-9]([-a-z0-9]*[a-z0-9])?$
                              type: string
                            query:
                              description: PromQL with $revision for the revision's name and $window for a range. It sees
                                only this namespace's series.
                              maxLength: 2000
                              minLength: 1
                              type: string
                            maxIncrease:
                              minimum: 0
                              type: number
                              description: How much higher the canary's value may be, in the metric's own unit.
                            maxDrop:
                              minimum: 0
                              type: number
                              description: How much lower the canary's value may be, in the metric's own unit.
                          required:
                          - name
                          - query
                          type: object
                          x-kubernetes-validations:
                          - message: set exactly one of maxIncrease and maxDrop
                            rule: has(self.maxIncrease) != has(self.maxDrop)
                          - fieldPath: .query
                            message: must use $revision, or the canary and stable would get the same answer
                            rule: self.query.contains('$revision')
                        maxItems: 8
                        type: array
                        x-kubernetes-list-map-keys:
                        - name
                        x-kubernetes-list-type: map
                    type: object
                    default: {}
                  watch:
                    default: 10m
                    description: For how long after a promotion the gates can still go back, and the previous revision keeps
                      its pods.
                    maxLength: 32
                    pattern: ^([0-9]{1,5}(\.[0-9]+)?(ms|s|m|h))+$
                    type: string
                  deadline:
                    default: 30m
                    description: How long a rollout may wait for pods and for evidence, in addition to the holds of its steps.
                    maxLength: 32
                    pattern: ^([0-9]{1,5}(\.[0-9]+)?(ms|s|m|h))+$
                    type: string
                  onInconclusive:
                    default: Hold
                    description: What to do after the deadline. Promote still pauses if the canary looks worse or Prometheus
                      has no data.
                    enum:
                    - Hold
                    - Promote
                    - Rollback
                    type: string
                  whenFull:
                    default: Borrow
                    description: 'With no free GPU: Wait, Borrow the GPUs of all stable replicas but one, or Replace even
                      that one, untested.'
                    enum:
                    - Wait
                    - Borrow
                    - Replace
                    type: string
                type: object
                default: {}
              experiment:
                description: An A/B test. Users who are not assigned to a variant are served by spec.model.
                properties:
                  stickyHeader:
                    default: x-user-id
                    description: The request header that identifies the user. Requests without it are split at random.
                    maxLength: 64
                    pattern: ^[A-Za-z0-9_-]+$
                    type: string
                  variants:
                    description: The models to compare with spec.model.
                    items:
                      description: An alternative model for a share of the users. If server or gpu is not set, the stable
                        revision's is used.
                      properties:
                        name:
                          description: The variant's name. Users are assigned by name, so they stay with the variant when
                            its model changes.
                          maxLength: 32
                          pattern: ^[a-z0-9]([-a-z0-9]*[a-z0-9])?$
                          type: string
                        percent:
                          description: The percent of users that this variant serves.
                          maximum: 100
                          minimum: 0
                          type: integer
                        model:
                          description: The model to serve.
                          properties:
                            uri:
                              description: 'Where the model is: hf://org/name[@revision], s3://, gs://, https://, oci://,
                                pvc://claim/path or file:///path.'
                              maxLength: 2048
                              type: string
                            task:
                              enum:
                              - text-classification
                              - token-classification
                              - embedding
                              - reranking
                              - image-classification
                              - text2text-generation
                              - question-answering
                              - image-embedding
                              - audio-embedding
                              - tabular
                              - tensor
                              - pipeline
                              - audio-classification
                              - automatic-speech-recognition
                              - depth-estimation
                              - fill-mask
                              - image-feature-extraction
                              - image-segmentation
                              - image-text-to-text
                              - object-detection
                              - text-generation
                              - text-to-audio
                              - zero-shot-audio-classification
                              - zero-shot-classification
                              - zero-shot-image-classification
                              - zero-shot-object-detection
                              type: string
                              description: The model's task. By default it is detected from the model's files.
                            handler:
                              maxLength: 256
                              pattern: ^[A-Za-z0-9_./-]+\.py:[A-Za-z_]\w*$
                              type: string
                              description: Your own Python class, in a file stored with the model, such as handler.py:Model.
                            requirements:
                              maxLength: 256
                              pattern: ^[A-Za-z0-9_][A-Za-z0-9_./-]*$
                              type: string
                              description: A pip requirements file stored with the handler, such as requirements.txt. It is
                                installed once and cached.
                            secretName:
                              maxLength: 253
                              pattern: ^[a-z0-9]([-a-z0-9.]*[a-z0-9])?$
                              type: string
                              description: A Secret whose keys become environment variables for the download, such as HF_TOKEN.
                            cache:
                              description: A PVC that caches downloaded models. Pods and services may share it, and a cached
                                model needs no network.
                              properties:
                                claimName:
                                  description: The name of a PersistentVolumeClaim. It must be ReadWriteMany if the pods may
                                    run on several nodes.
                                  maxLength: 253
                                  pattern: ^[a-z0-9]([-a-z0-9.]*[a-z0-9])?$
                                  type: string
                                maxSize:
                                  pattern: ^[0-9]+(\.[0-9]+)?([KMGTPE]i|[mkMGTPE]|[eE][0-9]{1,2})?$
                                  x-kubernetes-int-or-string: true
                                  description: Above this size, unused models are evicted, the least recently used first.
                                    By default 80% of the volume.
                              required:
                              - claimName
                              type: object
                              x-kubernetes-validations:
                              - fieldPath: .maxSize
                                message: must be at least 1Mi, with its unit, as in 50Gi
                                rule: '!has(self.maxSize) || !quantity(string(self.maxSize)).isLessThan(quantity(''1Mi''))'
                            allowPickle:
                              type: boolean
                              description: Allow loading pickle files, which can run arbitrary code.
                            trustRemoteCode:
                              type: boolean
                              description: Allow running the Python code that comes with a transformers model.
                          required:
                          - uri
                          type: object
                          x-kubernetes-validations:
                          - fieldPath: .uri
                            message: must be hf://org/name[@revision], s3://, gs://, https://, oci://registry/name:tag, pvc://claim/path
                              or file:///absolute/path
                            rule: self.uri.matches('^(hf://[^/]|s3://[^/]|gs://[^/]|https?://[^/]|pvc://[a-z0-9]([-a-z0-9.]*[a-z0-9])?(/|$)|file:///)')
                              || self.uri.matches('^oci://[A-Za-z0-9][-A-Za-z0-9_.:/@]*$')
                          - fieldPath: .handler
                            message: 'set task or handler, not both: a handler replaces the built-in task'
                            rule: '!(has(self.task) && has(self.handler))'
                          - fieldPath: .requirements
                            message: needs model.handler
                            rule: '!has(self.requirements) || has(self.handler)'
                        server:
                          description: How the model server runs the model.
                          properties:
                            engine:
                              enum:
                              - torch
                              - onnxruntime
                              - openvino
                              - tensorrt
                              - vllm
                              type: string
                              description: The inference engine. By default torch, or what an ONNX file or an optimized model
                                needs. vllm runs vLLM.
                            precision:
                              enum:
                              - fp32
                              - fp16
                              - bf16
                              - int8
                              type: string
                              description: The precision to compute in. By default, the precision in which the weights are
                                stored.
                            compile:
                              type: boolean
                              description: Use torch.compile and, on a GPU, CUDA graphs. The pods start more slowly. On by
                                default for vLLM.
                            startupTimeout:
                              maxLength: 32
                              pattern: ^([0-9]{1,5}(\.[0-9]+)?(ms|s|m|h))+$
                              type: string
                              description: How long a pod may take to download, load and warm up before it is restarted. Default
                                30m.
                            batching:
                              description: Upper limits for dynamic batching. The server chooses the batch size and the wait
                                within them.
                              properties:
                                maxSize:
                                  maximum: 1024
                                  minimum: 1
                                  type: integer
                                  description: The most rows in a batch. Default 32; for a language model, the sequences that
                                    fit its KV cache, up to 512.
                                maxWait:
                                  maxLength: 32
                                  pattern: ^([0-9]{1,5}(\.[0-9]+)?(ms|s|m|h))+$
                                  type: string
                                  description: The longest time that a request waits for its batch to fill. Default 2ms.
                              type: object
                            featureCache:
                              description: Keeps each finished row in the pod's memory by its content, so that requests that
                                overlap share the work.
                              properties:
                                maxSize:
                                  pattern: ^[0-9]+(\.[0-9]+)?([KMGTPE]i|[mkMGTPE]|[eE][0-9]{1,2})?$
                                  x-kubernetes-int-or-string: true
                                  description: The memory for it in each pod. Default 256Mi.
                              type: object
                              x-kubernetes-validations:
                              - fieldPath: .maxSize
                                message: must be at least 1Mi, with its unit, as in 256Mi
                                rule: '!has(self.maxSize) || !quantity(string(self.maxSize)).isLessThan(quantity(''1Mi''))'
                            parallelism:
                              enum:
                              - tensor
                              - pipeline
                              type: string
                              description: 'How a language model is split over gpu.count GPUs: tensor parallelism (the default)
                                or pipeline parallelism.'
                            image:
                              maxLength: 512
                              pattern: ^\S+$
                              type: string
                              description: Your own build of the Slicewise server or of vLLM; or, with command, args, port
                                or readinessPath, any server.
                            command:
                              items:
                                type: string
                              maxItems: 64
                              minItems: 1
                              type: array
                              description: The command of a custom server. By default, the image's entrypoint.
                            args:
                              items:
                                type: string
                              maxItems: 256
                              minItems: 1
                              type: array
                              description: More flags for vLLM, or a custom server's arguments, which may use $(MODEL), $(MODEL_REVISION),
                                $(MODEL_NAME).
                            port:
                              maximum: 65535
                              minimum: 1
                              type: integer
                              description: The HTTP port of a custom server. Default 8000.
                            readinessPath:
                              maxLength: 256
                              pattern: ^/\S*$
                              type: string
                              description: The path at which a custom server answers 200 once it is ready. Default /health.
                          type: object
                          x-kubernetes-validations:
                          - fieldPath: .image
                            message: is needed with command, args, port or readinessPath, which describe a custom server
                            rule: '!(!(has(self.engine) && self.engine == ''vllm'') && (has(self.command) || has(self.args)
                              || has(self.port) || has(self.readinessPath))) || has(self.image)'
                          - message: engine, precision, compile, batching and parallelism are only for the Slicewise server;
                              use args
                            rule: '!(!(has(self.engine) && self.engine == ''vllm'') && (has(self.command) || has(self.args)
                              || has(self.port) || has(self.readinessPath))) || !(has(self.engine) || has(self.precision)
                              || has(self.compile) || has(self.batching) || has(self.parallelism))'
                          - fieldPath: .compile
                            message: needs the engine torch or vllm
                            rule: '!(has(self.compile) && self.compile && has(self.engine) && !(self.engine in [''torch'',
                              ''vllm'']))'
                          - message: the operator writes vLLM's command, port and readinessPath; add flags with args
                            rule: '!(has(self.engine) && self.engine == ''vllm'') || !(has(self.command) || has(self.port)
                              || has(self.readinessPath))'
                          - fieldPath: .featureCache
                            message: is only for the Slicewise server
                            rule: '!has(self.featureCache) || !(has(self.engine) && self.engine == ''vllm'') && !(!(has(self.engine)
                              && self.engine == ''vllm'') && (has(self.command) || has(self.args) || has(self.port) || has(self.readinessPath)))'
                        gpu:
                          description: 'The GPU of each replica: one MIG partition, a share, or whole GPUs. Without it the
                            model runs on the CPU.'
                          properties:
                            profile:
                              maxLength: 32
                              pattern: ^[A-Za-z0-9]([A-Za-z0-9.+-]*[A-Za-z0-9])?$
                              type: string
                              description: A MIG profile such as 1g.10gb, or auto to choose the size that meets the SLO with
                                the least GPU in total.
                            memory:
                              pattern: ^[0-9]+(\.[0-9]+)?([KMGTPE]i|[mkMGTPE]|[eE][0-9]{1,2})?$
                              x-kubernetes-int-or-string: true
                              description: The GPU memory needed. The pod gets the cheapest MIG partition or whole GPU that
                                has that much.
                            count:
                              maximum: 16
                              minimum: 1
                              type: integer
                              description: A number of whole GPUs. A language model is split over them, and a handler may
                                use them all.
                            nodes:
                              maximum: 64
                              minimum: 1
                              type: integer
                              description: The nodes that one replica of a language model spans, with `count` GPUs on each.
                                It needs LeaderWorkerSet.
                            fabric:
                              description: The fast network between a group's nodes, such as InfiniBand, RoCE or EFA.
                              properties:
                                resources:
                                  additionalProperties:
                                    pattern: ^[0-9]+(\.[0-9]+)?([KMGTPE]i|[mkMGTPE]|[eE][0-9]{1,2})?$
                                    x-kubernetes-int-or-string: true
                                  description: 'The devices that each pod gets, under the names that your cluster gives them,
                                    as in {rdma/hca: 1}.'
                                  maxProperties: 16
                                  type: object
                                networks:
                                  description: The NetworkAttachmentDefinitions that each pod joins, as NAME or NAMESPACE/NAME.
                                  items:
                                    maxLength: 317
                                    pattern: ^([a-z0-9][-a-z0-9]*/)?[a-z0-9][-a-z0-9.]*$
                                    type: string
                                  maxItems: 32
                                  type: array
                              type: object
                            products:
                              items:
                                maxLength: 56
                                pattern: ^[A-Za-z0-9]([A-Za-z0-9 _.-]*[A-Za-z0-9])?$
                                type: string
                              maxItems: 8
                              minItems: 1
                              type: array
                              description: The cards that may be used, the preferred first, as in [L4, T4]. By default any,
                                the cheapest first.
                            shared:
                              type: boolean
                              description: Whether a time-sliced or MPS share of a card will do. The server then keeps within
                                its share of the memory.
                          type: object
                          x-kubernetes-validations:
                          - message: 'set exactly one of profile, memory and count: a pod can use only one MIG slice, so if
                              that is not enough, ask for a larger profile or for whole GPUs'
                            rule: '[has(self.profile), has(self.memory), has(self.count)].exists_one(given, given) || !has(self.profile)
                              && !has(self.memory) && !has(self.count) && (has(self.products) || has(self.shared))'
                          - fieldPath: .memory
                            message: must be from 1Mi to 1Ti, with its unit, as in 8Gi
                            rule: '!has(self.memory) || [quantity(string(self.memory))].all(q, !q.isLessThan(quantity(''1Mi''))
                              && !q.isGreaterThan(quantity(''1Ti'')))'
                          - fieldPath: .shared
                            message: 'a pod can use only one share, of a whole card; use it with memory, or with count: 1'
                            rule: '!has(self.shared) || !self.shared || !has(self.profile) && (!has(self.count) || self.count
                              == 1)'
                          - fieldPath: .nodes
                            message: needs gpu.count, the number of whole GPUs on each node
                            rule: '!has(self.nodes) || self.nodes == 1 || has(self.count) && (!has(self.shared) || !self.shared)'
                          - fieldPath: .fabric
                            message: connects the nodes of one replica, and so needs gpu.nodes above 1
                            rule: '!has(self.fabric) || has(self.nodes) && self.nodes > 1'
                      required:
                      - name
                      - percent
                      - model
                      type: object
                      x-kubernetes-validations:
                      - fieldPath: .gpu
                        message: a variant cannot use profile auto; name a profile, or omit gpu to use the same size as spec.model
                        rule: '!has(self.gpu) || !has(self.gpu.profile) || self.gpu.profile != ''auto'''
                    maxItems: 10
                    minItems: 1
                    type: array
                    x-kubernetes-list-map-keys:
                    - name
                    x-kubernetes-list-type: map
                  missingReward:
                    type: number
                    description: The reward of a user who sends no feedback, such as 0 for clicks. By default such users are
                      left out.
                required:
                - variants
                type: object
                x-kubernetes-validations:
                - fieldPath: .variants
                  message: the variants' percents must not add up to more than 100
                  rule: self.variants.map(v, v.percent).sum() <= 100
              traffic:
                description: Timeouts, rate limits, caching, API keys, TLS, the payload log, exposure through a Gateway, and
                  failover.
                properties:
                  timeout:
                    default: 60s
                    description: The longest wait for an answer or, if the answer is streamed, for its next chunk. At most
                      10m.
                    maxLength: 32
                    pattern: ^([0-9]{1,5}(\.[0-9]+)?(ms|s|m|h))+$
                    type: string
                  rateLimit:
                    description: A limit on inference requests, for all routers together. Requests above the limit get status
                      429.
                    properties:
                      requestsPerSecond:
                        description: The sustained rate that is allowed.
                        maximum: 1000000
                        minimum: 0.001
                        type: number
                      burst:
                        maximum: 1000000
                        minimum: 1
                        type: integer
                        description: How many requests may arrive at once after a quiet period. By default, one second's worth.
                    required:
                    - requestsPerSecond
                    type: object
                  cache:
                    description: Caches answers by revision and input. Identical requests that are in flight together share
                      one answer.
                    properties:
                      ttl:
                        default: 5m
                        description: How long an answer is cached. With 0s nothing is kept, but identical requests in flight
                          are still merged.
                        maxLength: 32
                        pattern: ^([0-9]{1,5}(\.[0-9]+)?(ms|s|m|h))+$
                        type: string
                      maxSize:
                        default: 64Mi
                        description: The memory that each router may use for this cache, from 1Ki to 256Mi.
                        pattern: ^[0-9]+(\.[0-9]+)?([KMGTPE]i|[mkMGTPE]|[eE][0-9]{1,2})?$
                        x-kubernetes-int-or-string: true
                    type: object
                    x-kubernetes-validations:
                    - fieldPath: .maxSize
                      message: must be from 1Ki to 256Mi
                      rule: '[quantity(string(self.maxSize))].all(q, !q.isLessThan(quantity(''1Ki'')) && !q.isGreaterThan(quantity(''256Mi'')))'
                  apiKeySecretName:
                    maxLength: 253
                    pattern: ^[a-z0-9]([-a-z0-9.]*[a-z0-9])?$
                    type: string
                    description: A Secret with API keys, one on each line of any value. Requests must carry one of them as
                      a bearer token.
                  perKey:
                    description: Limits for each entry of the Secret of API keys, for all routers together. Requests above
                      them get status 429.
                    properties:
                      requestsPerSecond:
                        maximum: 1000000
                        minimum: 0.001
                        type: number
                        description: The sustained rate of inference requests.
                      tokensPerMinute:
                        maximum: 2000000000
                        minimum: 1
                        type: integer
                        description: The sustained rate of prompt and completion tokens together.
                    type: object
                    x-kubernetes-validations:
                    - message: set requestsPerSecond, tokensPerMinute or both
                      rule: has(self.requestsPerSecond) || has(self.tokensPerMinute)
                  tls:
                    description: Serves the model over HTTPS, and gRPC over TLS.
                    properties:
                      secretName:
                        description: A Secret with tls.crt and tls.key. A renewed certificate is picked up with no restart.
                        maxLength: 253
                        pattern: ^[a-z0-9]([-a-z0-9.]*[a-z0-9])?$
                        type: string
                    required:
                    - secretName
                    type: object
                  payloadLog:
                    description: Writes requests and their answers to a store.
                    properties:
                      uri:
                        description: 'The folder to write to: s3://, gs://, pvc://claim/path or file:///path. It is reached
                          as model.uri is.'
                        maxLength: 2048
                        type: string
                      percent:
                        default: 100
                        description: The percent of requests that are written.
                        exclusiveMinimum: true
                        maximum: 100
                        type: number
                        minimum: 0
                    required:
                    - uri
                    type: object
                    x-kubernetes-validations:
                    - fieldPath: .uri
                      message: must be s3://, gs://, pvc://claim/path or file:///absolute/path
                      rule: self.uri.matches('^(hf://[^/]|s3://[^/]|gs://[^/]|https?://[^/]|pvc://[a-z0-9]([-a-z0-9.]*[a-z0-9])?(/|$)|file:///)')
                        && self.uri.matches('^(s3|gs|pvc|file):')
                  gateway:
                    description: Exposes the model outside the cluster, through a Gateway of the Gateway API.
                    properties:
                      name:
                        description: The Gateway's name.
                        maxLength: 253
                        pattern: ^[a-z0-9]([-a-z0-9.]*[a-z0-9])?$
                        type: string
                      namespace:
                        maxLength: 63
                        pattern: ^[a-z0-9]([-a-z0-9]*[a-z0-9])?$
                        type: string
                        description: The Gateway's namespace. By default, the service's own.
                      sectionName:
                        maxLength: 253
                        pattern: ^[a-z0-9]([-a-z0-9.]*[a-z0-9])?$
                        type: string
                        description: The name of one of the Gateway's listeners. By default, all listeners that allow the
                          route.
                      hostnames:
                        description: The hostnames under which the model is served. By default, those of the listeners.
                        items:
                          maxLength: 253
                          pattern: ^(\*\.)?[a-z0-9]([-a-z0-9]*[a-z0-9])?(\.[a-z0-9]([-a-z0-9]*[a-z0-9])?)*$
                          type: string
                        maxItems: 16
                        type: array
                    required:
                    - name
                    type: object
                  failover:
                    description: Sends requests to the service of the same name in another cluster, while this one has no
                      room for them.
                    properties:
                      url:
                        description: The other cluster's router or Gateway, as in https://models.us.example.com.
                        maxLength: 300
                        type: string
                      secretName:
                        maxLength: 253
                        pattern: ^[a-z0-9]([-a-z0-9.]*[a-z0-9])?$
                        type: string
                        description: A Secret with an API key of the other service and, if its certificate is from your own
                          authority, ca.crt.
                    required:
                    - url
                    type: object
                    x-kubernetes-validations:
                    - fieldPath: .url
                      message: must be https://host or http://host, with a port if need be, and with no path, user or query
                      rule: self.url.matches('^https?://[A-Za-z0-9]([-A-Za-z0-9]{0,62}[.][A-Za-z0-9])*[-A-Za-z0-9]{0,62}[.]?(:([1-9][0-9]{0,3}|[1-5][0-9]{4}|6[0-4][0-9]{3}|65[0-4][0-9]{2}|655[0-2][0-9]|6553[0-5]))?/?$')
                type: object
                x-kubernetes-validations:
                - fieldPath: .timeout
                  message: must be from 1ms to 10m, which is the time that a terminating pod has to finish its requests
                  rule: '!has(self.timeout) || duration(self.timeout) >= duration(''1ms'') && duration(self.timeout) <= duration(''600s'')'
                - fieldPath: .perKey
                  message: needs traffic.apiKeySecretName
                  rule: '!has(self.perKey) || has(self.apiKeySecretName)'
                default: {}
            required:
            - model
            type: object
            x-kubernetes-validations:
            - fieldPath: .server
              message: the engine tensorrt needs spec.gpu, and the engine openvino runs without it
              rule: '!has(self.server) || !has(self.server.engine) || has(self.modelPool) || self.server.engine != (has(self.gpu)
                ? ''openvino'' : ''tensorrt'')'
            - fieldPath: .adapters
              message: 'a custom server cannot be given adapters; use the bundled server, or server.engine: vllm'
              rule: '!has(self.adapters) || size(self.adapters) == 0 || !has(self.server) || has(self.server.engine) || !(has(self.server.command)
                || has(self.server.args) || has(self.server.port) || has(self.server.readinessPath))'
            - fieldPath: .server
              message: TensorRT cannot be held to a share of the memory; remove gpu.shared, or use another engine
              rule: '!has(self.gpu) || !has(self.gpu.shared) || !self.gpu.shared || !has(self.server) || !has(self.server.engine)
                || self.server.engine != ''tensorrt'''
            - fieldPath: .adapters
              message: vLLM on several nodes cannot be given adapters; merge the adapter into the model
              rule: '!has(self.adapters) || size(self.adapters) == 0 || !has(self.gpu) || !has(self.gpu.nodes) || self.gpu.nodes
                == 1 || !has(self.server) || !has(self.server.engine) || self.server.engine != ''vllm'''
            - fieldPath: .modelPool
              message: a member has no pods of its own; set gpu, pod and cache in the ModelPool, and remove them here
              rule: '!has(self.modelPool) || !has(self.gpu) && !has(self.pod) && !has(self.model.cache)'
            - fieldPath: .modelPool
              message: members share a process, and so cannot have adapters, oci:// weights, model.requirements, or server.image,
                compile, parallelism or the engine vllm
              rule: '!has(self.modelPool) || !has(self.model.requirements) && !self.model.uri.startsWith(''oci:'') && (!has(self.adapters)
                || size(self.adapters) == 0) && (!has(self.server) || !has(self.server.image) && !has(self.server.parallelism)
                && (!has(self.server.compile) || !self.server.compile) && (!has(self.server.engine) || self.server.engine
                != ''vllm''))'
          status:
            description: What the service is doing, and why.
            properties:
              observedGeneration:
                default: -1
                description: The generation of the spec that this status describes.
                type: integer
              conditions:
                description: Ready while the model answers; Reconciling while a change is under way; Stalled when one needs
                  you.
                items:
                  description: One aspect of the service's state.
                  properties:
                    type:
                      description: Ready, Reconciling, Stalled, or one that tells of scaling, weights, adapters, restarts
                        and the like.
                      type: string
                    status:
                      description: Whether the condition holds.
                      enum:
                      - 'True'
                      - 'False'
                      - Unknown
                      type: string
                    reason:
                      description: Why, in one word.
                      type: string
                    message:
                      description: Why, in full.
                      type: string
                    lastTransitionTime:
                      description: When status last changed.
                      format: date-time
                      type: string
                    observedGeneration:
                      description: The generation of the spec that this describes.
                      type: integer
                    subject:
                      type: string
                      description: The revision that the reason is about, or `the router`.
                  required:
                  - type
                  - status
                  - reason
                  - message
                  - lastTransitionTime
                  - observedGeneration
                  type: object
                type: array
                x-kubernetes-list-map-keys:
                - type
                x-kubernetes-list-type: map
              url:
                type: string
                description: The base of the routes, as in URL/v2/models/NAME/infer.
              replicas:
                default: 0
                description: The pods of all revisions.
                type: integer
              readyReplicas:
                default: 0
                description: How many of those pods are ready.
                type: integer
              selector:
                type: string
                description: The label selector of the pods, for the scale subresource.
              revisions:
                description: The revisions in use, with their shares of traffic.
                items:
                  description: One version of the model's pods.
                  properties:
                    name:
                      description: The name of its Deployment or LeaderWorkerSet, and the value of the Slicewise-Revision
                        reply header.
                      type: string
                    role:
                      enum:
                      - Stable
                      - Canary
                      - Variant
                      - Previous
                      - Probe
                      type: string
                      description: 'Stable, Canary or Variant; Previous, which is kept warm; or Probe, which measures a slice
                        for `profile: auto`.'
                    variant:
                      type: string
                      description: The variant that it serves, in an experiment.
                    createdAt:
                      format: date-time
                      type: string
                      description: When its rollout began.
                    percent:
                      default: 0
                      description: Its share of all traffic.
                      type: integer
                    mirrorPercent:
                      type: integer
                      description: In shadow, the share of stable's requests that it gets a copy of.
                    replicas:
                      default: 0
                      description: How many pods it should have.
                      type: integer
                    readyReplicas:
                      default: 0
                      description: How many of them are ready.
                      type: integer
                    hasServed:
                      default: false
                      description: Whether it has ever had a ready pod.
                      type: boolean
                    capacity:
                      type: number
                      description: The requests per second that one of its replicas can serve within the objective, as measured.
                    weights:
                      description: 'What its pods loaded: a commit of the Hub, or a digest of the files. There should be only
                        one.'
                      items:
                        type: string
                      type: array
                    pin:
                      description: The weights that every pod of the revision must load. A revision of an earlier release
                        has no pin.
                      properties:
                        version:
                          type: string
                          description: What its first pod loaded. It is absent until then, and for a custom engine that is
                            not given a commit.
                        source:
                          type: string
                          description: What model.uri holds now, if that is something else.
                      type: object
                    refreshes:
                      type: integer
                      description: How often `retry` had read the source anew when the revision was made. This is part of
                        its name.
                    fallbacks:
                      items:
                        description: A fast path that failed its check at start-up. The server gives the same answers without
                          it, more slowly.
                        properties:
                          path:
                            description: Its name, such as cuda-graphs.
                            type: string
                          reason:
                            description: Why it is not used.
                            type: string
                        required:
                        - path
                        - reason
                        type: object
                      type: array
                      description: The fast paths that some of its pods do without.
                    startup:
                      description: The seconds that each phase of a pod's start took. They are those of the latest pod that
                        differed much.
                      properties:
                        container:
                          description: 'From being placed until the server was launched: mostly pulling images and mounting
                            volumes.'
                          type: number
                        imports:
                          description: Starting Python, and importing the model's libraries.
                          type: number
                        download:
                          description: Fetching the weights, beyond the time of the imports that ran meanwhile.
                          type: number
                        load:
                          description: Building the model on its device.
                          type: number
                        warmUp:
                          description: Checking fast paths, compiling, and running sample requests.
                          type: number
                      required:
                      - container
                      - imports
                      - download
                      - load
                      - warmUp
                      type: object
                    lastRestart:
                      description: A server that was restarted or replaced, and why.
                      properties:
                        pod:
                          description: The pod's name.
                          type: string
                        at:
                          description: When the server ended.
                          format: date-time
                          type: string
                        reason:
                          description: Why, in one word.
                          type: string
                        message:
                          description: Why, in full.
                          type: string
                      required:
                      - pod
                      - at
                      - reason
                      - message
                      type: object
                    device:
                      description: The GPU resource that each pod of a revision requests. It stays fixed while the cluster
                        offers it.
                      properties:
                        kind:
                          description: A MIG profile such as 1g.10gb, `whole` for whole GPUs, or `shared` for a share of a
                            card.
                          type: string
                        resource:
                          description: The name of the extended resource, such as nvidia.com/mig-1g.10gb, or of the DeviceClass.
                          type: string
                        count:
                          default: 1
                          description: How many units of that resource each pod requests.
                          type: integer
                        nodeSelector:
                          additionalProperties:
                            type: string
                          description: The node labels that select nodes on which the resource is this kind of GPU.
                          type: object
                        nodeRequirements:
                          description: Node affinity expressions, for conditions that a nodeSelector cannot express.
                          items:
                            type: object
                            x-kubernetes-preserve-unknown-fields: true
                          type: array
                        nodePreferences:
                          items:
                            type: object
                            x-kubernetes-preserve-unknown-fields: true
                          type: array
                          description: Preferred node affinity terms, which put the cards in order.
                        products:
                          items:
                            type: string
                          type: array
                          description: The cards to which the spec limits it.
                        share:
                          description: A card that several pods use at once.
                          properties:
                            method:
                              description: How the card is shared.
                              enum:
                              - time-slicing
                              - mps
                              type: string
                            memoryMib:
                              type: integer
                              description: The pod's part of the memory, within which the server keeps.
                          required:
                          - method
                          type: object
                        alternatives:
                          items:
                            description: One kind of device that a ResourceClaim accepts.
                            properties:
                              kind:
                                description: A MIG profile, or `whole` for whole GPUs.
                                type: string
                              product:
                                type: string
                                description: The driver's name for the card. Without it, any card will do.
                              leastMib:
                                type: integer
                                description: The memory that the device must have.
                            required:
                            - kind
                            type: object
                          type: array
                          description: Under Dynamic Resource Allocation, the devices that its claim asks for. The first that
                            is free is taken.
                      required:
                      - kind
                      - resource
                      type: object
                    cards:
                      items:
                        type: string
                      type: array
                      description: The models of GPU that its pods have, or last had.
                    nodes:
                      type: integer
                      description: The pods in each replica, if that is a group. All counts of replicas and pods are then
                        counts of groups.
                    transport:
                      type: string
                      description: 'How a group''s nodes really reach each other: TCP, or NCCL''s name for a fabric, such
                        as IB/GDRDMA.'
                    groupFailure:
                      description: The latest of its groups that crashed, or found no room. It is kept until all groups are
                        ready.
                      properties:
                        group:
                          description: The uid of that group's leader.
                          type: string
                        at:
                          description: When it failed.
                          format: date-time
                          type: string
                        reason:
                          description: Why, in one word.
                          type: string
                        message:
                          description: Why, in full.
                          type: string
                        count:
                          description: How many groups have failed in a row.
                          type: integer
                        retryAt:
                          description: No further group is scheduled before this time.
                          format: date-time
                          type: string
                      required:
                      - group
                      - at
                      - reason
                      - message
                      - count
                      - retryAt
                      type: object
                    modelPool:
                      type: string
                      description: The ModelPool that serves it. Its replicas are then the pods of that pool over which its
                        requests are spread.
                    image:
                      description: The server's image, fixed when the revision was made, so that an upgrade restarts no model.
                      type: string
                    tracingEndpoint:
                      type: string
                      description: Where its pods send traces; fixed like the image.
                    podDefaults:
                      description: What the installation adds to a revision's pods. It is fixed like the image. Without it,
                        nothing is added.
                      properties:
                        antiAffinity:
                          type: boolean
                          description: Whether the pods avoid each other's nodes, and one is moved when all are on the same
                            node.
                        env:
                          additionalProperties:
                            type: string
                          description: The chart's server.env.
                          type: object
                        imagePullSecrets:
                          description: The chart's server.imagePullSecrets.
                          items:
                            type: string
                          type: array
                        requests:
                          additionalProperties:
                            type: string
                          type: object
                          description: The CPU and disk that a GPU pod requests, and the memory that vLLM does, unless pod.resources
                            has its own.
                        namespaceResources:
                          description: The requests and limits that the namespace's quotas and LimitRanges call for, where
                            pod.resources has none.
                          properties:
                            requests:
                              additionalProperties:
                                pattern: ^[0-9]+(\.[0-9]+)?([KMGTPE]i|[mkMGTPE]|[eE][0-9]{1,2})?$
                                x-kubernetes-int-or-string: true
                              description: Resource requests. By default 1Gi of memory and 250m of CPU; a GPU pod requests
                                one core per GPU, and disk.
                              type: object
                            limits:
                              additionalProperties:
                                pattern: ^[0-9]+(\.[0-9]+)?([KMGTPE]i|[mkMGTPE]|[eE][0-9]{1,2})?$
                                x-kubernetes-int-or-string: true
                              description: Resource limits.
                              type: object
                          type: object
                        user:
                          enum:
                          - Image
                          - Namespace
                          - Fixed
                          type: string
                          description: 'Who gives the user id: the Image, or the Namespace as on OpenShift. Otherwise it is
                            Fixed at 65532.'
                        engineLiveness:
                          type: boolean
                          description: Whether a custom engine has a liveness probe.
                        sidecar:
                          description: The container that fetches the weights for vLLM, and reports its state.
                          properties:
                            image:
                              description: The Slicewise server's image.
                              type: string
                            resources:
                              description: Its requests and limits.
                              properties:
                                requests:
                                  additionalProperties:
                                    pattern: ^[0-9]+(\.[0-9]+)?([KMGTPE]i|[mkMGTPE]|[eE][0-9]{1,2})?$
                                    x-kubernetes-int-or-string: true
                                  description: Resource requests. By default 1Gi of memory and 250m of CPU; a GPU pod requests
                                    one core per GPU, and disk.
                                  type: object
                                limits:
                                  additionalProperties:
                                    pattern: ^[0-9]+(\.[0-9]+)?([KMGTPE]i|[mkMGTPE]|[eE][0-9]{1,2})?$
                                    x-kubernetes-int-or-string: true
                                  description: Resource limits.
                                  type: object
                              type: object
                          required:
                          - image
                          - resources
                          type: object
                        gpuSize:
                          description: What is known of the GPUs that a vLLM pod may get. Its limits on memory and on batches
                            follow from this.
                          properties:
                            leastMib:
                              type: integer
                              description: The memory of the smallest of them, or the pod's share of that.
                            mostMib:
                              type: integer
                              description: The same for the largest.
                            sharers:
                              default: 1
                              description: How many pods may get the same GPU, by time-slicing or MPS.
                              type: integer
                          type: object
                        adapters:
                          type: boolean
                          description: Whether the pods mount the service's list of adapters.
                        queue:
                          type: string
                          description: The LocalQueue of Kueue that admits its groups.
                        locksMemory:
                          type: boolean
                          description: Whether the pods have the capability IPC_LOCK, for gpu.fabric.
                      type: object
                      x-kubernetes-preserve-unknown-fields: true
                    controllerRevision:
                      type: string
                      description: The ControllerRevision that holds its template. The name ends in a digest of the content.
                    modelUri:
                      type: string
                      description: The model.uri that it was made from.
                    volumeTypes:
                      items:
                        type: string
                      type: array
                      description: The types of its pod.volumes, such as hostPath. The admission policy reads this.
                    appArmorProfiles:
                      items:
                        type: string
                      type: array
                      description: The AppArmor profiles in its pod.annotations. The admission policy reads this.
                    template:
                      type: object
                      x-kubernetes-preserve-unknown-fields: true
                      description: Its model, server, gpu and pod settings. They are here only until a ControllerRevision
                        holds them.
                  required:
                  - name
                  - role
                  - image
                  type: object
                type: array
              draining:
                description: The revisions that are finishing their requests before they are deleted.
                items:
                  description: A revision that gets no new traffic, and is deleted once no router has a request in flight
                    to it.
                  properties:
                    name:
                      description: The name of its Deployment.
                      type: string
                    since:
                      description: When its traffic was moved.
                      format: date-time
                      type: string
                    modelPool:
                      type: string
                      description: The ModelPool that serves it, if it has no Deployment.
                  required:
                  - name
                  - since
                  type: object
                type: array
              adapters:
                items:
                  description: How far the pods are with one adapter. They get their list from these entries.
                  properties:
                    name:
                      description: Its name in the spec.
                      type: string
                    uri:
                      description: Its URI in the spec.
                      type: string
                    id:
                      description: It changes when the adapter is added or its URI changes, which makes the pods read that
                        URI.
                      type: string
                    version:
                      type: string
                      description: 'What the first pod loaded: a commit of the Hub, or a digest of the files. Every other
                        pod loads the same.'
                    readyReplicas:
                      default: 0
                      description: How many ready pods serve that version.
                      type: integer
                    message:
                      type: string
                      description: Why a pod cannot load it.
                  required:
                  - name
                  - uri
                  - id
                  type: object
                type: array
                description: The adapters of the spec, and how many pods serve each.
              rollout:
                description: The current or latest rollout.
                properties:
                  revision:
                    description: The new revision that is being rolled out.
                    type: string
                  phase:
                    enum:
                    - Replaying
                    - Shadowing
                    - Progressing
                    - Paused
                    - Promoted
                    - RollingBack
                    - RolledBack
                    type: string
                    description: Replaying, Shadowing, Progressing, Paused, Promoted, RollingBack or RolledBack.
                  awaiting:
                    enum:
                    - Waking
                    - Pods
                    - Hold
                    - Evidence
                    - Approval
                    type: string
                    description: 'What the rollout waits for: Waking (a request, at zero replicas), Pods, Hold, Evidence or
                      Approval.'
                  message:
                    default: ''
                    description: What the rollout is waiting for or, once it has ended, the evidence for the verdict.
                    type: string
                  startedAt:
                    description: When the rollout began.
                    format: date-time
                    type: string
                  resumedAt:
                    format: date-time
                    type: string
                    description: When the rollout resumed after a scale to zero, an approval or a command. The deadline counts
                      from then.
                  step:
                    default: 0
                    description: The current step, counted from 1. It is 0 until the canary gets user traffic.
                    type: integer
                  percent:
                    default: 0
                    description: The canary's percent of requests when the current step began.
                    type: integer
                  stepStartedAt:
                    format: date-time
                    type: string
                    description: When traffic for the current step, or mirrored traffic for the shadow, began.
                  stepsPassed:
                    default: 0
                    description: How many steps the canary has passed.
                    type: integer
                  stepsApproved:
                    default: 0
                    description: The number of the last step that was approved with `slicewise promote`.
                    type: integer
                  stepsWaived:
                    default: 0
                    description: The number of the last step that `slicewise promote` passed without enough evidence.
                    type: integer
                  hasPassedShadow:
                    default: false
                    description: Whether the canary's answers to mirrored requests were shown to agree with the stable revision's.
                    type: boolean
                  isForced:
                    default: false
                    description: Whether `slicewise promote --full` has skipped the remaining steps.
                    type: boolean
                  room:
                    type: integer
                    description: 'When the cluster has no free GPU: how many GPUs or MIG partitions the stable revision and
                      the canary share.'
                  ledger:
                    type: string
                    description: The ID under which the operator stores the current step's rewards.
                  gates:
                    description: The result of each gate in the current step.
                    items:
                      description: The result of one gate, which compares the canary with the stable revision on one metric.
                      properties:
                        name:
                          description: 'The gate: such as agreement, errors, latency, tail, hangs, reward, or query/NAME.'
                          type: string
                        verdict:
                          description: NoWorse if the canary is shown to be within the gate's margin, Worse if beyond it,
                            and otherwise Unknown.
                          enum:
                          - NoWorse
                          - Worse
                          - Unknown
                          type: string
                        message:
                          description: The measurements behind the verdict.
                          type: string
                        estimate:
                          type: number
                          description: The share of answers that agree; the increase in errors, reward or a query; or the
                            slowdown (0.2 is 20%).
                        low:
                          type: number
                          description: The lower end of the estimate's 95% confidence interval, which stays valid when checked
                            repeatedly.
                        high:
                          type: number
                          description: The upper end of that interval.
                        moreNeeded:
                          type: integer
                          description: Roughly how many more requests, users or query results are needed for a verdict, if
                            the trend holds.
                      required:
                      - name
                      - verdict
                      - message
                      type: object
                    type: array
                  replay:
                    description: How the new revision's answers to replayed requests compare with those of the revision that
                      it replaces.
                    properties:
                      state:
                        enum:
                        - Running
                        - Finished
                        - Passed
                        - Incomplete
                        - Waived
                        type: string
                        default: Running
                        description: Running; Finished, which awaits approval; Passed; or Incomplete or Waived, which leave
                          it to the live gates.
                      startedAt:
                        description: When the routers were asked to begin.
                        format: date-time
                        type: string
                      endsBy:
                        format: date-time
                        type: string
                        description: When the replay will have a verdict at the latest. It is absent once it has one, and
                          while it cannot go on.
                      requests:
                        default: 0
                        description: How many distinct requests both revisions have answered.
                        type: integer
                      gates:
                        description: The results of the paired comparisons.
                        items:
                          description: The result of one gate, which compares the canary with the stable revision on one metric.
                          properties:
                            name:
                              description: 'The gate: such as agreement, errors, latency, tail, hangs, reward, or query/NAME.'
                              type: string
                            verdict:
                              description: NoWorse if the canary is shown to be within the gate's margin, Worse if beyond
                                it, and otherwise Unknown.
                              enum:
                              - NoWorse
                              - Worse
                              - Unknown
                              type: string
                            message:
                              description: The measurements behind the verdict.
                              type: string
                            estimate:
                              type: number
                              description: The share of answers that agree; the increase in errors, reward or a query; or
                                the slowdown (0.2 is 20%).
                            low:
                              type: number
                              description: The lower end of the estimate's 95% confidence interval, which stays valid when
                                checked repeatedly.
                            high:
                              type: number
                              description: The upper end of that interval.
                            moreNeeded:
                              type: integer
                              description: Roughly how many more requests, users or query results are needed for a verdict,
                                if the trend holds.
                          required:
                          - name
                          - verdict
                          - message
                          type: object
                        type: array
                    required:
                    - startedAt
                    type: object
                  difference:
                    enum:
                    - Answers
                    - EmbeddingSpace
                    type: string
                    description: 'What needs approval before any user gets the canary: other Answers, or a new EmbeddingSpace.'
                  approvedDifference:
                    enum:
                    - Answers
                    - EmbeddingSpace
                    type: string
                    description: The difference that was approved with `slicewise promote`.
                  promotedAt:
                    format: date-time
                    type: string
                    description: When the revision was promoted, if it was watched after that.
                  watchUntil:
                    format: date-time
                    type: string
                    description: After a promotion, the time until which the gates can still go back. It is removed then.
                  goingBackTo:
                    type: string
                    description: The earlier revision that gets all traffic as soon as its pods are ready.
                  subject:
                    type: string
                    description: After going back, a hash of the spec's model, server, gpu and pod. The result holds until
                      that changes.
                  shadow:
                    description: How well the canary's answers to mirrored requests agree with the stable revision's.
                    properties:
                      name:
                        description: 'The gate: such as agreement, errors, latency, tail, hangs, reward, or query/NAME.'
                        type: string
                      verdict:
                        description: NoWorse if the canary is shown to be within the gate's margin, Worse if beyond it, and
                          otherwise Unknown.
                        enum:
                        - NoWorse
                        - Worse
                        - Unknown
                        type: string
                      message:
                        description: The measurements behind the verdict.
                        type: string
                      estimate:
                        type: number
                        description: The share of answers that agree; the increase in errors, reward or a query; or the slowdown
                          (0.2 is 20%).
                      low:
                        type: number
                        description: The lower end of the estimate's 95% confidence interval, which stays valid when checked
                          repeatedly.
                      high:
                        type: number
                        description: The upper end of that interval.
                      moreNeeded:
                        type: integer
                        description: Roughly how many more requests, users or query results are needed for a verdict, if the
                          trend holds.
                    required:
                    - name
                    - verdict
                    - message
                    type: object
                required:
                - revision
                - phase
                - startedAt
                type: object
              replay:
                description: What the routers do for replay. While this is present, they keep a sample of requests in memory.
                properties:
                  run:
                    description: A replay that the routers are to carry out.
                    properties:
                      id:
                        description: A router begins anew when this changes.
                        type: string
                      baseline:
                        description: The revision that is known to be good.
                        type: string
                      candidate:
                        description: The revision that is compared with it.
                        type: string
                      pace:
                        description: Full uses all idle capacity, Background sends a few requests each minute, and Stopped
                          only keeps the results.
                        enum:
                        - Full
                        - Background
                        - Stopped
                        type: string
                    required:
                    - id
                    - baseline
                    - candidate
                    - pace
                    type: object
                type: object
              experiment:
                description: The results since the experiment's models, percents or stickyHeader last changed.
                properties:
                  ledger:
                    description: The ID under which the operator stores this experiment's users and rewards.
                    type: string
                  startedAt:
                    description: When counting began.
                    format: date-time
                    type: string
                  arms:
                    description: The control group (spec.model), unless the variants take all users, followed by the variants.
                    items:
                      description: The results of one group of users, who are all served by the same model.
                      properties:
                        variant:
                          type: string
                          description: The variant's name. It is absent for the control group, which spec.model serves.
                        revision:
                          description: The revision that serves this group.
                          type: string
                        percent:
                          description: The percent of users that this group should have.
                          type: integer
                        users:
                          default: 0
                          description: How many distinct users have been served. In a large experiment it is an estimate.
                          type: integer
                        ratedUsers:
                          default: 0
                          description: How many of those users have sent a reward.
                          type: integer
                        meanReward:
                          type: number
                          description: The mean reward. Each user counts once, with the mean of their own rewards.
                        effect:
                          description: A variant's mean reward minus spec.model's. All variants' intervals hold together with
                            95% confidence.
                          properties:
                            estimate:
                              description: The difference measured so far.
                              type: number
                            low:
                              description: The lower end of the confidence interval.
                              type: number
                            high:
                              description: The upper end of the confidence interval.
                              type: number
                          required:
                          - estimate
                          - low
                          - high
                          type: object
                      required:
                      - revision
                      - percent
                      type: object
                    type: array
                  isSplitOff:
                    default: false
                    description: 'True on a sample ratio mismatch: the groups'' sizes do not fit their percents. No winner
                      is declared then.'
                    type: boolean
                  winner:
                    type: string
                    description: The best variant's revision if it significantly beats spec.model, or spec.model's if that
                      beats them all.
                  message:
                    default: ''
                    description: A summary of the results.
                    type: string
                required:
                - ledger
                - startedAt
                - arms
                type: object
              history:
                description: The latest verdicts of rollouts and experiments, oldest first.
                items:
                  description: One past verdict of a rollout or an experiment.
                  properties:
                    time:
                      description: When the verdict was reached.
                      format: date-time
                      type: string
                    revision:
                      description: The revision that the verdict is about.
                      type: string
                    verdict:
                      description: ReplayPassed, ShadowPassed, StepPassed, Promoted, RolledBack, Cancelled or ExperimentEnded.
                      type: string
                    evidence:
                      description: The measurements or the reason behind the verdict.
                      type: string
                  required:
                  - time
                  - revision
                  - verdict
                  - evidence
                  type: object
                type: array
              pastRevisions:
                description: The latest revisions that have ended, oldest first.
                items:
                  description: A revision that was stable or a canary, and is no longer.
                  properties:
                    name:
                      description: The revision's name.
                      type: string
                    subject:
                      description: A hash of its model, server, gpu and pod settings, by which a spec that asks for it again
                        is recognised.
                      type: string
                    modelUri:
                      description: The model.uri that it was made from.
                      type: string
                    weights:
                      type: string
                      description: What its pods loaded.
                    createdAt:
                      format: date-time
                      type: string
                      description: When its rollout began.
                    endedAt:
                      description: When it stopped being stable or a canary.
                      format: date-time
                      type: string
                    ending:
                      enum:
                      - Replaced
                      - RolledBack
                      - Failed
                      - Cancelled
                      type: string
                      description: Replaced by a later revision, which makes it one to go back to; RolledBack; Failed while
                        stable; or Cancelled.
                    reason:
                      description: Why it ended.
                      type: string
                    controllerRevision:
                      type: string
                      description: The ControllerRevision that holds its template.
                  required:
                  - name
                  - subject
                  - modelUri
                  - endedAt
                  - ending
                  - reason
                  type: object
                type: array
              originalUid:
                type: string
                description: The uid with which the service was first created. A restore from a backup changes only metadata.uid.
              command:
                description: The latest command from the slicewise.dev/command annotation. Each is carried out once.
                properties:
                  text:
                    description: 'The annotation''s value: an action, a revision, and optionally any word that makes the command
                      unique.'
                    type: string
                  isAccepted:
                    description: Whether the command was carried out.
                    type: boolean
                  message:
                    description: What the command did, or why it was refused.
                    type: string
                required:
                - text
                - isAccepted
                - message
                type: object
              refresh:
                description: The latest `retry` that read model.uri anew, as long as the spec has not changed since.
                properties:
                  subject:
                    description: A hash of the model, server, gpu and pod settings that it was for.
                    type: string
                  count:
                    description: How many there have been.
                    type: integer
                required:
                - subject
                - count
                type: object
              scaling:
                description: The latest scaling decision.
                properties:
                  replicas:
                    description: How many replicas the service should have. A canary's come on top.
                    type: integer
                  reason:
                    description: Why it should have that many.
                    type: string
                  lowSince:
                    format: date-time
                    type: string
                    description: Since when fewer replicas would have done.
                  lowPeak:
                    type: integer
                    description: The most replicas needed since then.
                  isCapped:
                    default: false
                    description: Whether the load calls for more than maxReplicas.
                    type: boolean
                  learned:
                    description: What autoscaling has learned. It is written only when it changes much, or when the replica
                      count changes.
                    properties:
                      since:
                        description: When learning began.
                        format: date-time
                        type: string
                      coldStartSeconds:
                        type: number
                        description: How long a pod takes from being placed to being ready.
                      efficiency:
                        default: 1
                        description: The part of a replica's full speed that it can keep up within the objective.
                        type: number
                      peakRate:
                        default: 0
                        description: The worst burst so far, in requests per second.
                        type: number
                      forecast:
                        type: string
                        description: The method of forecasting the request rate that has done best.
                      headroom:
                        default: 1
                        description: What that forecast is multiplied by.
                        type: number
                      followsSurges:
                        default: false
                        description: Whether a sudden rise is expected to continue.
                        type: boolean
                    required:
                    - since
                    type: object
                required:
                - replicas
                - reason
                type: object
              sizing:
                description: 'The GPU size that `gpu.profile: auto` has chosen, and the measurements behind the choice.'
                properties:
                  subject:
                    description: A hash of the model and its settings. When it changes, all sizes are measured again.
                    type: string
                  kind:
                    description: The chosen MIG profile, or `whole` for a whole GPU.
                    type: string
                  reason:
                    description: Why this size was chosen.
                    type: string
                  isGuess:
                    type: boolean
                    description: Whether the size has yet to be compared with the others under traffic.
                  isReverted:
                    type: boolean
                    description: Whether the size was taken again because a rollout to another one failed.
                  leastMemoryMib:
                    default: 0
                    description: The GPU memory that the model is known to need, in MiB.
                    type: integer
                  measurements:
                    description: One measurement for each size that has been tried.
                    items:
                      description: The model's speed and memory use on one GPU size, measured when a pod started.
                      properties:
                        kind:
                          description: A MIG profile, or `whole` for a whole GPU.
                          type: string
                        seconds:
                          type: number
                          description: The latency of one sample request on an idle pod.
                        rate:
                          type: number
                          description: The throughput in sample requests per second, with full batches.
                        memoryMib:
                          type: integer
                          description: The GPU memory in use after those requests, in MiB.
                        unfit:
                          type: string
                          description: Why this size will not be chosen, if it has been ruled out.
                      required:
                      - kind
                      type: object
                    type: array
                  probe:
                    description: A temporary pod that gets no traffic, and only measures the model on one GPU size.
                    properties:
                      kind:
                        description: The MIG profile that is being measured, or `whole` for a whole GPU.
                        type: string
                      since:
                        description: When the pod was requested.
                        format: date-time
                        type: string
                    required:
                    - kind
                    - since
                    type: object
                  better:
                    type: string
                    description: A size that suits the current demand better. It is adopted if it stays better for long enough.
                  betterSince:
                    format: date-time
                    type: string
                    description: When that size first became the better one.
                  restingUntil:
                    format: date-time
                    type: string
                    description: No other size is tried before this time, unless the model runs out of GPU memory.
                required:
                - subject
                - kind
                - reason
                type: object
            type: object
            default: {}
          apiVersion:
            type: string
          kind:
            type: string
          metadata:
            type: object
        required:
        - spec
        type: object
        x-kubernetes-validations:
        - message: metadata.name must be at most 63 characters, since it becomes a label
          rule: size(self.metadata.name) <= 63
