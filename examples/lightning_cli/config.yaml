seed_everything: 0
model:
  width: 32
optimizer:
  class_path: torch.optim.Adam
  init_args:
    lr: 0.01
trainer:
  max_epochs: 1
  log_every_n_steps: 5
  callbacks:
    - class_path: lightning_inplace.InplaceGuard
      init_args:
        steps: 5
        fix: false
