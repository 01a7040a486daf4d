"""Networks, each written once against an array module `xp`.

With `jax.numpy` they are trained and compiled with envs. With NumPy they act in host envs, where a
small network runs several times faster than a call into JAX, and they load without JAX at all.
"""
