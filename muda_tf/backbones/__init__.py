"""Pretrained backbones, their registry, and the encoders that run them."""
