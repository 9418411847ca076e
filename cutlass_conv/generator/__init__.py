"""Kernel specs, their C++ source, and the compilers and cache that build them."""
