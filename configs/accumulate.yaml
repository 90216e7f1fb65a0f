# A step's paragraphs, as eight micro-batches.
plot: runs/accumulate.png
data:
  init_args:
    batch_size: 2
trainer:
  accumulate_grad_batches: 8
