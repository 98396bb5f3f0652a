self-hosted-runner:
  labels: [cpu, weekly, trials, gpu-quick, gpu, multi-gpu]
