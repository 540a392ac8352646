# Two processes over gloo, to try a distributed run without GPUs.
trainer:
  strategy: ddp
  accelerator: cpu
  devices: 2
