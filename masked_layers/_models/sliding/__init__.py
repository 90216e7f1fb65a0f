"""torch's convolutions, pools, padding and RNNs, each at a sample's own ends."""
