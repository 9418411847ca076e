"""The PyTorch side: operators, autograd and the functional API."""
