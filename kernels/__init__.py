"""Triton and Gluon kernels, their launchers and their PyTorch twins. Plain tensors in and out."""
