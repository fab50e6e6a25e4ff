seed: 0
model:
  code_size: 4
  noise: 0.05
trainer:
  max_epochs: 1
  log_every_n_steps: 5
guard:
  _target_: lightning_inplace.InplaceGuard
  enabled: true
  steps: 5
  fix: false
