"""The device, precision, compiling and CUDA graphs."""
