# kubectl apply -f configs/rayjob.yaml
# Set the image (see Dockerfile), with a tag other than latest, which is pulled for every pod.
# Set the two URLs. The secret holds the AWS_* variables.
apiVersion: ray.io/v1
kind: RayJob
metadata:
  name: raydecode-extract
spec:
  entrypoint: >-
    python /home/ray/app/jobs/extract.py s3://bucket/manifest/ s3://bucket/frames/
    --config /home/ray/app/configs/extract.yaml
  backoffLimit: 3  # A new attempt carries on where the last stopped.
  shutdownAfterJobFinishes: true
  rayClusterSpec:
    rayVersion: "2.61.0"
    enableInTreeAutoscaling: true
    headGroupSpec:
      rayStartParams:
        num-cpus: "0"
      template:
        spec:
          containers:
            - name: head
              image: raydecode:0.2.0
              envFrom:
                - secretRef: {name: raydecode-storage}
              resources:
                requests: {cpu: "2", memory: 8Gi}
                limits: {cpu: "2", memory: 8Gi}
    workerGroupSpecs:
      - groupName: decoders
        replicas: 1
        minReplicas: 0
        maxReplicas: 32
        rayStartParams: {}
        template:
          spec:
            containers:
              - name: worker
                image: raydecode:0.2.0
                envFrom:
                  - secretRef: {name: raydecode-storage}
                resources:
                  requests: {cpu: "8", memory: 24Gi}
                  limits: {cpu: "8", memory: 24Gi}
