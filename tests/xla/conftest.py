import os

os.environ["PJRT_DEVICE"] = "CPU"  # before torch_xla can look for a TPU
