"""Our stand-in for the kubelet, kube-proxy and the device plugin of NVIDIA. Pods run as local processes."""
