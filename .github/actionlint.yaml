self-hosted-runner:
  labels: [cpu, gpu, multi-gpu]
