# Every visible GPU of one machine. data.batch_size is per GPU.
trainer:
  strategy: ddp
  devices: auto
