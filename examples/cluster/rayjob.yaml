# A run on KubeRay: one node of learners and one of samplers. Fill in the image and the volume.
# The image needs Espalier with its ray extra, and vLLM. The token needs KubeRay 1.6 or later.
apiVersion: ray.io/v1
kind: RayJob
metadata:
  name: espalier
spec:
  shutdownAfterJobFinishes: true
  backoffLimit: 3  # a new attempt goes on from the last checkpoint
  entrypoint: >-
    espalier train sokoban --out /shared/runs/sokoban --resume
    cluster.address=auto cluster.scratch=/shared cluster.pools=separate
    cluster.learners=8 cluster.samplers=8 sampler.name=vllm
    rollout.staleness=1
  rayClusterSpec:
    rayVersion: "2.61.0"  # that of the image
    authOptions: {mode: token}  # KubeRay makes a token, and gives it to every pod and to the job's submitter
    headGroupSpec:
      rayStartParams: {num-gpus: "0"}
      template:
        spec:
          containers:
            - name: head
              image: &image IMAGE
              resources:
                limits: {cpu: 8, memory: 32Gi}
              volumeMounts: &mounts
                - {name: shared, mountPath: /shared}
          volumes: &volumes
            - name: shared
              persistentVolumeClaim: {claimName: SHARED_VOLUME}  # ReadWriteMany
    workerGroupSpecs:
      - groupName: gpus
        replicas: 2
        minReplicas: 2
        maxReplicas: 2
        rayStartParams: {}
        template:
          spec:
            containers:
              - name: worker
                image: *image
                resources:
                  limits: {cpu: 64, memory: 512Gi, nvidia.com/gpu: 8}
                volumeMounts: *mounts
            volumes: *volumes
