# Under srun, one task per GPU. The node count and the tasks per node come from SLURM.
trainer:
  strategy: ddp
  plugins:
    - class_path: pytorch_lightning.plugins.environments.SLURMEnvironment
      init_args:
        auto_requeue: false  # heatbox requeues the job itself, and resumes from last.ckpt
