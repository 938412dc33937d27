"""The compiled runner on a GPU: whole steps in a few fixed shapes, which CUDA graphs replay."""
