"""Where arrays live: NumPy on the host, or CuPy on a GPU. Only `device.cuda` imports CuPy."""
