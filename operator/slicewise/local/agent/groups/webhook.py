"""Plays LeaderWorkerSet's admission webhook, which tells each pod its place in its group."""

import base64
import json
import ssl

from aiohttp import web

from slicewise.api.schema import Json
from slicewise.kube.client import Kubernetes
from slicewise.local.host.home import Home
from slicewise.local.host.network import Network
from slicewise.shared.groups import GROUP_INDEX_LABEL

NAME_LABEL = "leaderworkerset.sigs.k8s.io/name"
WORKER_INDEX_LABEL = "leaderworkerset.sigs.k8s.io/worker-index"
SIZE_ANNOTATION = "leaderworkerset.sigs.k8s.io/size"


async def serve_webhook(kubernetes: Kubernetes, home: Home, network: Network) -> None:
    context = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
    context.load_cert_chain(home.pki("server.crt"), home.pki("server.key"))
    app = web.Application()
    app.router.add_post("/", _review)
    runner = web.AppRunner(app, access_log=None)
    await runner.setup()
    await web.TCPSite(runner, network.host, network.webhook_port, ssl_context=context).start()
    webhook = {
        "name": "mpod.leaderworkerset.x-k8s.io",
        "admissionReviewVersions": ["v1"],
        "sideEffects": "None",
        "clientConfig": {
            "url": f"https://{network.host}:{network.webhook_port}/",
            "caBundle": base64.b64encode(home.pki("ca.crt").read_bytes()).decode(),
        },
        "objectSelector": {"matchExpressions": [{"key": NAME_LABEL, "operator": "Exists"}]},
        "rules": [{"apiGroups": [""], "apiVersions": ["v1"], "resources": ["pods"], "operations": ["CREATE"]}],
    }
    head = {"apiVersion": "admissionregistration.k8s.io/v1", "kind": "MutatingWebhookConfiguration"}
    await kubernetes.apply(head | {"metadata": {"name": "leaderworkerset"}, "webhooks": [webhook]})


async def _review(request: web.Request) -> web.Response:
    review = await request.json()
    asked = review.pop("request")
    pod = _with_its_place(asked["object"], asked["namespace"])
    patch = [{"op": "replace", "path": f"/{part}", "value": pod[part]} for part in ("metadata", "spec")]
    encoded = base64.b64encode(json.dumps(patch).encode()).decode()
    response = {"uid": asked["uid"], "allowed": True, "patchType": "JSONPatch", "patch": encoded}
    return web.json_response(review | {"response": response})


def _with_its_place(pod: Json, namespace: str) -> Json:
    metadata = pod["metadata"]
    labels = metadata["labels"]
    ordinal = metadata["name"].rpartition("-")[2]
    labels[GROUP_INDEX_LABEL if WORKER_INDEX_LABEL in labels else WORKER_INDEX_LABEL] = ordinal
    spec = pod["spec"]
    variables = {
        "LWS_LEADER_ADDRESS": f"{labels[NAME_LABEL]}-{labels[GROUP_INDEX_LABEL]}.{spec['subdomain']}.{namespace}",
        "LWS_GROUP_SIZE": metadata["annotations"][SIZE_ANNOTATION],
        "LWS_WORKER_INDEX": labels[WORKER_INDEX_LABEL],
    }
    for container in (*spec["containers"], *spec.get("initContainers", ())):
        container["env"] = [
            *({"name": name, "value": value} for name, value in variables.items()),
            *container.get("env", ()),
        ]
    return pod
