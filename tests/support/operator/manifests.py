"""Lists valid and invalid manifests. Both `slicewise validate` and the API server are tested with them."""


def manifest(name="m", **spec):
    head = {"apiVersion": "slicewise.dev/v1alpha1", "kind": "InferenceService", "metadata": {"name": name}}
    return head | {"spec": {"model": {"uri": "hf://org/name"}} | spec}


def pool(name="p", **spec):
    return {"apiVersion": "slicewise.dev/v1alpha1", "kind": "GPUPool", "metadata": {"name": name}, "spec": spec}


def model_pool(name="p", **spec):
    return pool(name, **spec) | {"kind": "ModelPool"}


def claim(name):
    spec = {"accessModes": ["ReadWriteMany"], "resources": {"requests": {"storage": "1Gi"}}}
    return {"apiVersion": "v1", "kind": "PersistentVolumeClaim", "metadata": {"name": name}, "spec": spec}


def variant(name, percent):
    return {"name": name, "percent": percent, "model": {"uri": f"hf://org/{name}"}}


VALID = {
    "minimal": manifest(),
    "longest name": manifest("a" * 63),
    "dotted name": manifest("a.b"),
    "nulls": manifest(gpu=None, scaling={"minReplicas": None}, pod={"labels": {"a": None}}),
    **{
        uri: manifest(model={"uri": uri})
        for uri in ("s3://b/k", "gs://b", "https://h/m.zip?s=1", "pvc://c", "pvc://c/p", "oci://r.io/m:v1")
    },
    "an objective": manifest(slo={"latency": "200ms", "percentile": 99.9}, server={"compile": False}),
    "another engine": manifest(server={"image": "e", "args": ["$(MODEL)"], "port": 80, "readinessPath": "/up"}),
    "an engine": manifest(server={"engine": "tensorrt", "precision": "int8", "compile": False}, gpu={"count": 1}),
    "a feature cache": manifest(server={"featureCache": {"maxSize": "1Gi"}}),
    "streams": manifest(slo={"latency": "1s", "timePerToken": "50ms"}, server={"parallelism": "pipeline"}),
    "adapters": manifest(adapters=[{"name": "a", "uri": "s3://b/a"}], server={"image": "own-build"}),
    "a member": manifest(modelPool="p", server={"engine": "tensorrt", "batching": {"maxSize": 4}}, adapters=[]),
    "a model pool": model_pool(gpu={"count": 1}, memory="2Gi", hostMemory="8Gi", scaling={"maxReplicas": 4}),
    "an empty model pool": model_pool(),
    "cards in order": manifest(gpu={"products": ["L4", "Tesla T4"], "shared": True}),
    "whole float": manifest(replicas=3.0),
    "minimum above the default maximum": manifest(scaling={"minReplicas": 20}),
    "replicas beside scaling": manifest(replicas=0, scaling={"maxReplicas": 2}),
    "misspelt profile, which status reports": manifest(gpu={"profile": "1g.10g"}),
    "durations": manifest(rollout={"deadline": "1h30m", "steps": [{"percent": 5, "hold": "1.5s"}]}),
    "quantities": manifest(pod={"resources": {"limits": {"cpu": 2, "memory": "1.5Gi"}, "requests": {"cpu": "0.5"}}}),
    "all users in variants": manifest(experiment={"variants": [variant("a", 50), variant("b", 50)]}),
    "all of traffic": manifest(
        traffic={
            "timeout": "10m",
            "rateLimit": {"requestsPerSecond": 0.5},
            "cache": {"ttl": "0s", "maxSize": 2**28},
            "apiKeySecretName": "keys",
            "gateway": {"name": "public", "hostnames": ["*.example.com"]},
        }
    ),
    "every metric, from zero": manifest(
        scaling={
            "minReplicas": 0,
            "idleAfter": "30s",
            "metrics": [
                {"type": "Query", "target": 1, "query": "jobs"},
                *({"type": kind, "target": 100} for kind in ("QueueLength", "GPUUtilization", "GPUMemory")),
            ],
        }
    ),
    "by memory": manifest(gpu={"memory": "8Gi"}),
    "by measurement": manifest(gpu={"profile": "auto"}, experiment={"variants": [variant("a", 5)]}),
    "a pool": pool(nodeSelector={"a": "b"}, mode="Apply", maxUnavailable=2, pricePerHour=2.5),
    "a pool with no spec": {key: value for key, value in pool().items() if key != "spec"},
    "all of rollout": manifest(
        rollout={
            "shadow": {},
            "steps": [{"percent": 5, "approval": True}],
            "gates": {"maxRewardDrop": 0, "queries": [{"name": "q", "query": 'q{r="$revision"}', "maxDrop": 0}]},
            "whenFull": "Replace",
        }
    ),
    "a cache with its defaults": manifest(traffic={"cache": {}}),
    "a status from another cluster": manifest() | {"status": {"replicas": 1}},
}

# The manifest, and the path that both verdicts must name.
INVALID = {
    "no spec": ({key: value for key, value in manifest().items() if key != "spec"}, "spec"),
    "no uri": (manifest(model={}), "spec.model.uri"),
    "unknown scheme": (manifest(model={"uri": "ftp://host/model"}), "spec.model.uri"),
    "claim in capitals": (manifest(model={"uri": "pvc://Claim/path"}), "spec.model.uri"),
    "switch as text": (manifest(server={"compile": "true"}), "spec.server.compile"),
    "an engine with no image": (manifest(server={"port": 8000}), "spec.server.image"),
    "our setting for another engine": (manifest(server={"image": "e", "port": 1, "compile": False}), "spec.server"),
    "a feature cache without a unit": (
        manifest(server={"featureCache": {"maxSize": 256}}),
        "spec.server.featureCache.maxSize",
    ),
    "a feature cache on vLLM": (manifest(server={"engine": "vllm", "featureCache": {}}), "spec.server.featureCache"),
    "adapters on another engine": (
        manifest(adapters=[{"name": "a", "uri": "s3://b/a"}], server={"image": "e", "port": 1}),
        "spec.adapters",
    ),
    "tensorrt with no GPU": (manifest(server={"engine": "tensorrt"}), "spec.server"),
    "openvino on a GPU": (manifest(server={"engine": "openvino"}, gpu={"count": 1}), "spec.server"),
    "compiling onnxruntime": (manifest(server={"engine": "onnxruntime", "compile": True}), "spec.server.compile"),
    "objective with no latency": (manifest(slo={"percentile": 99}), "spec.slo.latency"),
    "relative file": (manifest(model={"uri": "file://model"}), "spec.model.uri"),
    "unknown task": (manifest(model={"uri": "hf://a/b", "task": "telepathy"}), "spec.model.task"),
    "handler with no class": (manifest(model={"uri": "hf://a/b", "handler": "h.py"}), "spec.model.handler"),
    "task and handler": (
        manifest(model={"uri": "hf://a/b", "task": "text-classification", "handler": "h.py:M"}),
        "spec.model.handler",
    ),
    "minimum above maximum": (manifest(scaling={"minReplicas": 5, "maxReplicas": 2}), "spec.scaling.minReplicas"),
    "misspelt field": (manifest(scaling={"minReplica": 2}), "spec.scaling.minReplica"),
    "snake case": (manifest(scaling={"min_replicas": 2}), "spec.scaling.min_replicas"),
    "number as text": (manifest(replicas="3"), "spec.replicas"),
    "boolean as number": (manifest(replicas=True), "spec.replicas"),
    "fraction of a replica": (manifest(replicas=1.5), "spec.replicas"),
    "negative replicas": (manifest(replicas=-1), "spec.replicas"),
    "zero target": (
        manifest(scaling={"metrics": [{"type": "Concurrency", "target": 0}]}),
        "spec.scaling.metrics[0].target",
    ),
    "metric twice": (manifest(scaling={"metrics": [{"type": "Concurrency", "target": 1}] * 2}), "spec.scaling.metrics"),
    "query left out": (
        manifest(scaling={"metrics": [{"type": "Query", "target": 1}]}),
        "spec.scaling.metrics[0].query",
    ),
    "over 100 percent": (
        manifest(scaling={"metrics": [{"type": "GPUMemory", "target": 101}]}),
        "spec.scaling.metrics[0].target",
    ),
    "empty gpu": (manifest(gpu={}), "spec.gpu"),
    "memory with no unit": (manifest(gpu={"memory": 8}), "spec.gpu.memory"),
    "memory and a count": (manifest(gpu={"memory": "8Gi", "count": 1}), "spec.gpu"),
    "variant sized by itself": (
        manifest(experiment={"variants": [variant("a", 5) | {"gpu": {"profile": "auto"}}]}),
        "spec.experiment.variants[0].gpu",
    ),
    "misspelt mode": (pool(mode="apply"), "spec.mode"),
    "no node may ever close": (pool(maxUnavailable=0), "spec.maxUnavailable"),
    "two slices": (manifest(gpu={"profile": "1g.10gb", "count": 2}), "spec.gpu"),
    "duration in words": (manifest(rollout={"deadline": "5 minutes"}), "spec.rollout.deadline"),
    "duration with a newline": (manifest(rollout={"deadline": "5m\n"}), "spec.rollout.deadline"),
    "duration as number": (manifest(rollout={"deadline": 300}), "spec.rollout.deadline"),
    "no steps": (manifest(rollout={"steps": []}), "spec.rollout.steps"),
    "step with no stable": (manifest(rollout={"steps": [{"percent": 100}]}), "spec.rollout.steps[0].percent"),
    "misspelt gate": (manifest(rollout={"gates": {"maxErorIncrease": 0.1}}), "spec.rollout.gates.maxErorIncrease"),
    "agreement that no sample could show": (
        manifest(rollout={"shadow": {"minAgreement": 1}}),
        "spec.rollout.shadow.minAgreement",
    ),
    "one query for both sides": (
        manifest(rollout={"gates": {"queries": [{"name": "q", "query": "up", "maxDrop": 1}]}}),
        "spec.rollout.gates.queries[0].query",
    ),
    "query with no margin": (
        manifest(rollout={"gates": {"queries": [{"name": "q", "query": 'q{r="$revision"}'}]}}),
        "spec.rollout.gates.queries[0]",
    ),
    "variants over 100": (
        manifest(experiment={"variants": [variant("a", 60), variant("b", 60)]}),
        "spec.experiment.variants",
    ),
    "variant twice": (manifest(experiment={"variants": [variant("a", 1)] * 2}), "spec.experiment.variants"),
    "bad quantity": (manifest(pod={"resources": {"limits": {"memory": "1GB"}}}), "spec.pod.resources.limits.memory"),
    "bare fraction": (manifest(pod={"resources": {"limits": {"cpu": 0.5}}}), "spec.pod.resources.limits.cpu"),
    "label as number": (manifest(pod={"labels": {"version": 2}}), "spec.pod.labels.version"),
    "no time at all": (manifest(traffic={"timeout": "0s"}), "spec.traffic.timeout"),
    "timeout past the grace period": (manifest(traffic={"timeout": "10m1s"}), "spec.traffic.timeout"),
    "cache in thousandths": (manifest(traffic={"cache": {"maxSize": "64m"}}), "spec.traffic.cache.maxSize"),
    "negative cache": (manifest(traffic={"cache": {"maxSize": -1}}), "spec.traffic.cache.maxSize"),
    "cache too large": (manifest(traffic={"cache": {"maxSize": "1Gi"}}), "spec.traffic.cache.maxSize"),
    "no rate": (manifest(traffic={"rateLimit": {"burst": 5}}), "spec.traffic.rateLimit.requestsPerSecond"),
    "url as hostname": (
        manifest(traffic={"gateway": {"name": "g", "hostnames": ["https://a.b"]}}),
        "spec.traffic.gateway.hostnames[0]",
    ),
    "member with a GPU": (manifest(modelPool="p", gpu={"count": 1}), "spec.modelPool"),
    "member on vLLM": (manifest(modelPool="p", server={"engine": "vllm"}), "spec.modelPool"),
    "pool memory without its unit": (model_pool(memory=2), "spec.memory"),
    "host memory without a GPU": (model_pool(hostMemory="1Gi"), "spec.hostMemory"),
    "pool on two GPUs": (model_pool(gpu={"count": 2}), "spec.gpu"),
    "pool that sleeps": (model_pool(scaling={"minReplicas": 0}), "spec.scaling.minReplicas"),
    "long pool name": (model_pool("a" * 49), "metadata.name"),
    "two shares": (manifest(gpu={"count": 2, "shared": True}), "spec.gpu.shared"),
    "no cards": (manifest(gpu={"products": []}), "spec.gpu.products"),
    "TensorRT on a share": (manifest(gpu={"shared": True}, server={"engine": "tensorrt"}), "spec.server"),
    "long name": (manifest("a" * 64), "metadata.name"),
    "capital in name": (manifest("Sentiment"), "metadata.name"),
    "bad label": (manifest() | {"metadata": {"name": "m", "labels": {"team": "a b"}}}, "metadata.labels"),
    "bad annotation": (manifest() | {"metadata": {"name": "m", "annotations": {"a b": ""}}}, "metadata.annotations"),
}
