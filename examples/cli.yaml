seed_everything: 0
trainer:
  accelerator: cpu
  devices: 2
  strategy: ddp
  max_epochs: 2
  callbacks:
    - class_path: lightning_collguard.CollGuard
      init_args:
        warn_after: 60
        stall_timeout: auto
    - class_path: lightning_collguard.Recovery
      init_args:
        dirpath: checkpoints
        every: 20
