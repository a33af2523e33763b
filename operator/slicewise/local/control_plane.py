"""Builds the command lines of the real etcd, API server, controller manager and scheduler."""

import json

from slicewise.local.host import tools
from slicewise.local.host.home import Home
from slicewise.local.host.network import Network

_POD_SECURITY = {
    "apiVersion": "pod-security.admission.config.k8s.io/v1",
    "kind": "PodSecurityConfiguration",
    "defaults": {"enforce": "restricted", "warn": "restricted"},
}
_ADMISSION = {
    "apiVersion": "apiserver.config.k8s.io/v1",
    "kind": "AdmissionConfiguration",
    "plugins": [{"name": "PodSecurity", "configuration": _POD_SECURITY}],
}


def _command(program: str, flags: dict[str, object]) -> list[str]:
    return [str(tools.path(program)), *(f"--{flag}={value}" for flag, value in flags.items())]


def etcd(home: Home, network: Network) -> list[str]:
    clients = f"https://{network.host}:{network.etcd_port}"
    peers = f"https://{network.host}:{network.etcd_peer_port}"
    tls = {
        "cert-file": home.pki("server.crt"),
        "key-file": home.pki("server.key"),
        "trusted-ca-file": home.pki("ca.crt"),
        "client-cert-auth": "true",
    }
    flags = {
        "data-dir": home.state / "etcd",
        "logger": "zap",
        "listen-client-urls": clients,
        "advertise-client-urls": clients,
        "listen-peer-urls": peers,
        "initial-advertise-peer-urls": peers,
        "initial-cluster": f"default={peers}",
        "enable-grpc-gateway": "false",
        # The cluster's state is thrown away with it.
        "unsafe-no-fsync": "true",
    }
    return _command("etcd", {**flags, **tls, **{f"peer-{flag}": value for flag, value in tls.items()}})


def api_server(home: Home, network: Network) -> list[str]:
    admission = home.state / "admission.json"
    admission.write_text(json.dumps(_ADMISSION))
    authority = home.pki("ca.crt")
    certificate = home.pki("server.crt")
    key = home.pki("server.key")
    flags = {
        "bind-address": network.host,
        "advertise-address": network.host,
        "secure-port": network.api_port,
        # Endpoints may not hold a loopback address.
        "endpoint-reconciler-type": "none",
        "service-cluster-ip-range": network.services,
        "etcd-servers": f"https://{network.host}:{network.etcd_port}",
        "etcd-cafile": authority,
        "etcd-certfile": certificate,
        "etcd-keyfile": key,
        # The first needs a newer etcd than conda-forge has. The second is on by default only from Kubernetes 1.35.
        "feature-gates": "SizeBasedListCostEstimate=false,ImageVolume=true",
        "authorization-mode": "RBAC",
        # OpenShift has this plugin on, so the chart's rights must suffice for it.
        "enable-admission-plugins": "OwnerReferencesPermissionEnforcement",
        "admission-control-config-file": admission,
        "client-ca-file": authority,
        "tls-cert-file": certificate,
        "tls-private-key-file": key,
        "kubelet-certificate-authority": authority,
        "kubelet-client-certificate": certificate,
        "kubelet-client-key": key,
        "kubelet-preferred-address-types": "InternalIP",
        "service-account-issuer": "https://kubernetes.default.svc",
        "service-account-key-file": home.pki("tokens.key"),
        "service-account-signing-key-file": home.pki("tokens.key"),
    }
    return _command("kube-apiserver", flags)


def controllers(home: Home) -> list[list[str]]:
    common = {"kubeconfig": home.kubeconfig, "leader-elect": "false", "secure-port": 0, "kube-api-qps": 200}
    manager = {
        "root-ca-file": home.pki("ca.crt"),
        "flex-volume-plugin-dir": home.state / "volume-plugins",
        "controllers": "*,-endpoints-controller,-endpointslice-controller,-endpointslice-mirroring-controller",
        "node-monitor-period": "1s",
    }
    return [_command("kube-controller-manager", common | manager), _command("kube-scheduler", common)]
