"""Where kernels run: a GPU through cuda-python, or the PTX simulator."""
