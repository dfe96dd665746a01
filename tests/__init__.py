from tests.support import simcuda

# Here, because it must come before anything imports torch.
simcuda.enable()
