# Hidden characters in Python's documentation. The other configs change these defaults.
seed_everything: 0
plot: runs/text.png
drift_steps: 20
data:
  class_path: examples.tagger.text.HiddenCharacters
  init_args:
    batch_size: 16
model:
  width: 48
  kernel: 5
  learning_rate: 3e-3
trainer:
  accelerator: cpu
  devices: 1
  max_epochs: 1
  gradient_clip_val: 1.0
  logger: false
  enable_checkpointing: false
  enable_model_summary: false
