"""Finding the API server, for the operator and the router alike."""

import os

from kubernetes.aio import client, config


async def load_credentials(kubeconfig: str | None = None) -> client.Configuration:
    """From the named kubeconfig, else $KUBECONFIG, else the pod's service account, else ~/.kube/config."""
    configuration = client.Configuration()
    kubeconfig = kubeconfig or os.environ.get("KUBECONFIG")
    if not kubeconfig and "KUBERNETES_SERVICE_HOST" in os.environ:
        config.load_incluster_config(configuration)
    else:
        await config.load_kube_config(kubeconfig, client_configuration=configuration, persist_config=False)
    return configuration
