# The 16 paragraphs of a step, as eight micro-batches.
plot: runs/accumulate.png
data:
  init_args:
    batch_size: 2
trainer:
  accumulate_grad_batches: 8
