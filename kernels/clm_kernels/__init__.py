"""Tensor operations behind one small interface: see `clm_kernels.backend`."""
