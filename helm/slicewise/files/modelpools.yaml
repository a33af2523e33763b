# Generated from operator/slicewise/api by `make crds`. Do not edit.
apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata:
  name: modelpools.slicewise.dev
  annotations:
    helm.sh/resource-policy: keep
spec:
  group: slicewise.dev
  scope: Namespaced
  names:
    kind: ModelPool
    plural: modelpools
    singular: modelpool
    shortNames: []
  versions:
  - name: v1alpha1
    served: true
    storage: true
    subresources:
      status: {}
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
    - name: Members
      type: integer
      jsonPath: .status.members
    - name: Age
      type: date
      jsonPath: .metadata.creationTimestamp
    - name: GPU
      type: string
      jsonPath: .status.pods.device.kind
      priority: 1
    - name: Message
      type: string
      jsonPath: .status.conditions[?(@.type=="Ready")].message
      priority: 1
    schema:
      openAPIV3Schema:
        description: Pods that serve many small models. An InferenceService joins it with spec.modelPool.
        properties:
          spec:
            description: The pool's pods. Changing anything but scaling replaces them, one at a time.
            properties:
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
              scaling:
                description: The pool scales on the load of all its members, and on the time that it spends on loading them
                  again.
                properties:
                  minReplicas:
                    default: 1
                    description: The minimum number of pods.
                    maximum: 1000
                    minimum: 1
                    type: integer
                  maxReplicas:
                    maximum: 1000
                    minimum: 1
                    type: integer
                    description: The maximum number of pods. By default 10, or minReplicas if that is higher.
                  scaleDownAfter:
                    default: 5m
                    description: How long fewer pods must have been enough before any is removed.
                    maxLength: 32
                    pattern: ^([0-9]{1,5}(\.[0-9]+)?(ms|s|m|h))+$
                    type: string
                type: object
                x-kubernetes-validations:
                - fieldPath: .minReplicas
                  message: minReplicas must not be above maxReplicas
                  rule: '!has(self.maxReplicas) || self.minReplicas <= self.maxReplicas'
                default: {}
              memory:
                pattern: ^[0-9]+(\.[0-9]+)?([KMGTPE]i|[mkMGTPE]|[eE][0-9]{1,2})?$
                x-kubernetes-int-or-string: true
                description: The memory for loaded models in each pod. By default 80% of what the GPU has free or, without
                  a GPU, 1Gi.
              hostMemory:
                pattern: ^[0-9]+(\.[0-9]+)?([KMGTPE]i|[mkMGTPE]|[eE][0-9]{1,2})?$
                x-kubernetes-int-or-string: true
                description: With a GPU, the pod's own memory for tokenizers, and for models that are evicted from the GPU.
                  Default 1Gi.
              allowCode:
                type: boolean
                description: Allow members with a handler, allowPickle or trustRemoteCode. Their code can read all that the
                  pod has.
              cache:
                description: A PVC that caches downloaded models. Pods and services may share it, and a cached model needs
                  no network.
                properties:
                  claimName:
                    description: The name of a PersistentVolumeClaim. It must be ReadWriteMany if the pods may run on several
                      nodes.
                    maxLength: 253
                    pattern: ^[a-z0-9]([-a-z0-9.]*[a-z0-9])?$
                    type: string
                  maxSize:
                    pattern: ^[0-9]+(\.[0-9]+)?([KMGTPE]i|[mkMGTPE]|[eE][0-9]{1,2})?$
                    x-kubernetes-int-or-string: true
                    description: Above this size, unused models are evicted, the least recently used first. By default 80%
                      of the volume.
                required:
                - claimName
                type: object
                x-kubernetes-validations:
                - fieldPath: .maxSize
                  message: must be at least 1Mi, with its unit, as in 50Gi
                  rule: '!has(self.maxSize) || !quantity(string(self.maxSize)).isLessThan(quantity(''1Mi''))'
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
            type: object
            x-kubernetes-validations:
            - fieldPath: .memory
              message: must be at least 1Mi, with its unit, as in 2Gi
              rule: '!has(self.memory) || !quantity(string(self.memory)).isLessThan(quantity(''1Mi''))'
            - fieldPath: .hostMemory
              message: must be at least 1Mi, with its unit, as in 8Gi
              rule: '!has(self.hostMemory) || !quantity(string(self.hostMemory)).isLessThan(quantity(''1Mi''))'
            - fieldPath: .hostMemory
              message: needs spec.gpu; without a GPU, set memory
              rule: '!has(self.hostMemory) || has(self.gpu)'
            - fieldPath: .gpu
              message: each pod of a pool has one GPU or slice, of a size that you name; for more, raise scaling.minReplicas
              rule: '!has(self.gpu) || (!has(self.gpu.count) || self.gpu.count == 1) && (!has(self.gpu.profile) || self.gpu.profile
                != ''auto'')'
            - fieldPath: .gpu
              message: a pool's models do not span nodes; remove gpu.nodes
              rule: '!has(self.gpu) || !has(self.gpu.nodes)'
            default: {}
          status:
            description: What the pool is doing, and why.
            properties:
              observedGeneration:
                default: -1
                description: The generation of the spec that this status describes.
                type: integer
              conditions:
                description: Ready while a pod is; Reconciling while pods start; Stalled when they cannot; and ScalingLimited.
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
              replicas:
                default: 0
                description: How many pods it has.
                type: integer
              readyReplicas:
                default: 0
                description: How many of them are ready.
                type: integer
              members:
                default: 0
                description: How many services have a revision in it.
                type: integer
              cards:
                items:
                  type: string
                type: array
                description: The models of GPU that its pods have.
              pods:
                description: What the operator chose for the pool's pods. It is fixed until the spec changes, so an upgrade
                  restarts none.
                properties:
                  subject:
                    description: A hash of the settings that it was chosen for.
                    type: string
                  image:
                    description: The server's image.
                    type: string
                  tracingEndpoint:
                    type: string
                    description: Where the pods send traces.
                  device:
                    description: The GPU resource that each pod of a revision requests. It stays fixed while the cluster offers
                      it.
                    properties:
                      kind:
                        description: A MIG profile such as 1g.10gb, `whole` for whole GPUs, or `shared` for a share of a card.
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
                        description: The requests and limits that the namespace's quotas and LimitRanges call for, where pod.resources
                          has none.
                        properties:
                          requests:
                            additionalProperties:
                              pattern: ^[0-9]+(\.[0-9]+)?([KMGTPE]i|[mkMGTPE]|[eE][0-9]{1,2})?$
                              x-kubernetes-int-or-string: true
                            description: Resource requests. By default 1Gi of memory and 250m of CPU; a GPU pod requests one
                              core per GPU, and disk.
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
                required:
                - subject
                - image
                type: object
              scaling:
                description: The latest scaling decision.
                properties:
                  replicas:
                    description: How many pods the pool should have.
                    type: integer
                  reason:
                    description: Why it should have that many.
                    type: string
                  changedAt:
                    description: When that number last changed.
                    format: date-time
                    type: string
                  lowSince:
                    format: date-time
                    type: string
                    description: Since when fewer pods would have done.
                  lowPeak:
                    type: integer
                    description: The most pods needed since then.
                  isCapped:
                    default: false
                    description: Whether more than maxReplicas are needed.
                    type: boolean
                  thrashing:
                    description: The last time that the pods were too few to hold the members in demand.
                    properties:
                      replicas:
                        description: How many pods there were.
                        type: integer
                      requestRate:
                        description: The requests per second. The pool goes back to so few pods only once this has fallen.
                        type: number
                    required:
                    - replicas
                    - requestRate
                    type: object
                required:
                - replicas
                - reason
                - changedAt
                type: object
            type: object
            default: {}
          apiVersion:
            type: string
          kind:
            type: string
          metadata:
            type: object
        required: []
        type: object
        x-kubernetes-validations:
        - message: metadata.name must be at most 48 characters, since it becomes part of a label
          rule: size(self.metadata.name) <= 48
