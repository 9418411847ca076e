"""Figures that the docs quote. Run each from the checkout: python -m benchmarks.NAME"""
