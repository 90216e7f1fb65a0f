# Refining noisy backbones. Name your own files under data.files, or chains are generated.
seed_everything: 0
plot: runs/structure.png
drift_steps: 10
data:
  files: []
  noise: 1.0
  crops: 8000
  batch_size: 8
model:
  width: 64
  steps: 3
  learning_rate: 3e-3
trainer:
  accelerator: cpu
  devices: 1
  max_epochs: 2
  accumulate_grad_batches: 2
  gradient_clip_val: 1.0
  logger: false
  enable_checkpointing: false
  enable_model_summary: false
