# A training job for Kubernetes with the KubeRay operator: kubectl apply -f workers/rayjob.yaml
# Replace the image by one that has vecrt[ray,torch] and your env, and the claim by one of yours.
apiVersion: ray.io/v1
kind: RayJob
metadata:
  name: vecrt-cartpole
spec:
  # With --resume, a retry goes on from the last checkpoint.
  entrypoint: >-
    vecrt train CartPole-v1 --ray auto --num-envs 64 --num-actors 2 --cpus-per-actor 4
    --out /runs/cartpole --resume
  backoffLimit: 2
  shutdownAfterJobFinishes: true
  rayClusterSpec:
    headGroupSpec:
      rayStartParams:
        num-cpus: "0" # The head's cores are for the learner.
      template:
        spec:
          containers:
            - name: head
              image: your-image:latest
              env:
                - { name: RAY_USAGE_STATS_ENABLED, value: "0" }
              resources:
                limits: { cpu: "2", memory: 8Gi }
              volumeMounts:
                - { name: runs, mountPath: /runs }
          volumes:
            - name: runs
              persistentVolumeClaim: { claimName: your-claim }
    workerGroupSpecs:
      - groupName: envs
        replicas: 2
        minReplicas: 2
        maxReplicas: 2
        rayStartParams: {}
        template:
          spec:
            containers:
              - name: worker
                image: your-image:latest
                resources:
                  limits: { cpu: "4", memory: 8Gi }
