"""EAGLE3: one decoder layer over three fused layers of the target."""
