"""On PYTHONPATH, this gives each new process the simulated GPUs."""

import sys
from pathlib import Path

sys.path.append(str(Path(__file__).parents[4]))

from tests.support import simcuda

simcuda.enable()
