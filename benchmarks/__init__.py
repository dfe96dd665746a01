import os

# The tests' helpers would otherwise simulate GPUs, which say nothing of speed.
os.environ.setdefault("SIMCUDA_SM", "")
