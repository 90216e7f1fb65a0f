# A step's paragraphs, as two micro-batches in each of two processes.
plot: runs/ddp.png
data:
  init_args:
    batch_size: 4
trainer:
  strategy: ddp
  devices: 2
  accumulate_grad_batches: 2
