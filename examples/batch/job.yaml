# Scores a file in a bucket with the service of examples/sentiment.yaml. If the pod is killed, the next one goes on.
apiVersion: v1
kind: PersistentVolumeClaim
metadata:
  name: answers
spec:
  accessModes: [ReadWriteOnce]
  resources:
    requests: {storage: 1Gi}
---
apiVersion: batch/v1
kind: Job
metadata:
  name: score-reviews
spec:
  backoffLimit: 10
  podReplacementPolicy: Failed  # Only one pod at a time may write the file.
  template:
    spec:
      restartPolicy: Never
      securityContext:
        runAsNonRoot: true
        fsGroup: 65532
        seccompProfile: {type: RuntimeDefault}
      containers:
        - name: batch
          image: localhost/slicewise-operator:0.1.0  # the chart's operator.image
          args:
            - batch
            - http://slicewise-router.default.svc  # the service's status.url
            - --model=sentiment
            - --input=s3://your-bucket/reviews.parquet
            - --output=/answers/reviews.jsonl
          envFrom:
            - secretRef: {name: batch}  # the bucket's AWS_ variables and, if the service has keys, SLICEWISE_API_KEY
          resources:
            requests: {cpu: 250m, memory: 512Mi}
          securityContext:
            allowPrivilegeEscalation: false
            capabilities: {drop: [ALL]}
          volumeMounts:
            - {name: answers, mountPath: /answers}
      volumes:
        - name: answers
          persistentVolumeClaim: {claimName: answers}
