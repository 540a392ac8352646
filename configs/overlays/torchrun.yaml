# Under torchrun, which supplies the node count and the processes per node.
trainer:
  strategy: ddp
  plugins:
    - class_path: pytorch_lightning.plugins.environments.TorchElasticEnvironment
