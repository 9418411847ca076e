"""`cutlass-conv bench`. Importing this package, or `command`, does not import torch."""
