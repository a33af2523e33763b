crds:
  # The CRD is upgraded with the chart, and kept when the chart is uninstalled.
  install: true

operator:
  # Also the routers' image.
  image: slicewise-operator:0.1.0
  # One leads; any others stand by.
  replicas: 1
  resources:
    requests: {cpu: 100m, memory: 128Mi}
    limits: {memory: 512Mi}

server:
  # For new revisions. Running ones keep the image that they started with.
  image: slicewise-server:0.1.0

router:
  replicas: 2
  # The port of each namespace's slicewise-router Service.
  port: 80
  # Put the Service's address into status.url, for a cluster without DNS.
  urlByIP: false

prometheus:
  # Your own Prometheus. If this is empty, the chart runs a small one.
  url: ""
  # How often it scrapes the routers. By default 5s for the chart's own, and 30s for yours.
  scrapeInterval: ""
  image: prom/prometheus:v3.5.0
  retention: 24h
  resources:
    requests: {cpu: 100m, memory: 256Mi}
    limits: {memory: 1Gi}

# Names of Secrets, for the chart's pods and the routers. Each namespace with a router needs its own copy.
imagePullSecrets: []
# For the operator and the chart's Prometheus.
nodeSelector: {}
tolerations: []
