"""Reads images, molecules and pretrained checkpoints, and caches what is computed from them."""
