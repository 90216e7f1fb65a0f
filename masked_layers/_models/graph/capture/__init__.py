"""Running a model on one sample with symbolic lengths, and recording its ATen calls."""
