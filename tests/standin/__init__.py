"""A stand-in for the CUDA driver, which the CUDA device reaches through real cuda-python.

cuda-python keeps the first driver that it finds, so `Driver()` belongs in a process of its own,
before anything else has used CUDA. PyTorch sees no GPU in that process.

    driver = Driver()
    device = RelayDevice(driver, 0)  # or CudaDevice(0), whose launches compute nothing
    stream = driver.stream(0)
    with bind(device, lambda: stream):
        output = conv2d(input, weight)  # CPU tensors
    driver.launches[0].grid

`tests/devices/test_cuda.py` runs each file of `scenarios/` in such a process. To run one alone:

    python -m pytest --noconftest -p tests.standin.plugin tests/standin/scenarios/device.py
"""
