"""The modules, and converting a model to them."""
