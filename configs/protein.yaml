# Secondary structure from FLIP's splits.zip. docs/examples.md says where to get it.
plot: runs/protein.png
data:
  class_path: examples.tagger.protein.SecondaryStructure
  init_args:
    path: data/splits.zip
    batch_size: 16
model:
  kernel: 9
