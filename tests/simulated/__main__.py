"""`tests.launch` on the simulated device."""

import sys

from tests.launch import run_cases
from tests.simulated import device

device.install()
run_cases(*sys.argv[1:])
