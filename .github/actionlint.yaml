self-hosted-runner:
  labels: [cpu, weekly, gpu-quick, gpu, multi-gpu]
