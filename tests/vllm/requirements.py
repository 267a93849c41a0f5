"""Prints the installed vLLM's requirements that a CPU needs. The others are CUDA's, and take gigabytes."""

import re
from importlib.metadata import requires

LEFT_OUT = re.compile(
    r"torch|nvidia|cuda|flash|triton|tilelang|quack|tokenspeed|humming|fastsafetensors|instanttensor|nvtx|pynvv"
    r"|.*extra =="
)

if __name__ == "__main__":
    print(*(line for line in requires("vllm") if not LEFT_OUT.match(line.lower())), sep="\n")
