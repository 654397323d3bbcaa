# A KubeRay RayJob for configs/8b-one-node.yaml. Not yet run on Kubernetes.
# It needs KubeRay 1.6 or later.
# Build an image with prefray and its `jobs` extra installed, and this repository at /opt/prefray.
apiVersion: ray.io/v1
kind: RayJob
metadata:
  name: prefray-8b
spec:
  entrypoint: python -m prefray train /opt/prefray/configs/8b-one-node.yaml cluster.wait=1800
  backoffLimit: 3  # If the head is lost, the same command runs again and resumes.
  shutdownAfterJobFinishes: true
  runtimeEnvYAML: |
    env_vars:
      RAY_JOB_STOP_WAIT_TIME_S: "600"  # Time to save when the job is stopped.
      HF_HOME: /mnt/shared/huggingface
  rayClusterSpec:
    rayVersion: "2.61.0"
    authOptions:
      mode: token  # KubeRay makes the token, and gives it to the cluster's pods and the submitter.
    headGroupSpec:
      rayStartParams:
        num-cpus: "0"  # The head runs only the driver.
      template:
        spec:
          containers:
            - name: head
              image: prefray:0.1.0
              resources:
                limits: {cpu: "8", memory: 32Gi}
              volumeMounts:
                - {name: shared, mountPath: /mnt/shared}
          volumes:
            - name: shared
              persistentVolumeClaim: {claimName: prefray-shared}  # ReadWriteMany
    workerGroupSpecs:
      - groupName: gpus
        replicas: 1
        minReplicas: 1
        maxReplicas: 1
        rayStartParams: {}
        template:
          spec:
            containers:
              - name: worker
                image: prefray:0.1.0
                resources:
                  limits: {cpu: "64", memory: 512Gi, nvidia.com/gpu: "8"}
                volumeMounts:
                  - {name: shared, mountPath: /mnt/shared}
            volumes:
              - name: shared
                persistentVolumeClaim: {claimName: prefray-shared}
