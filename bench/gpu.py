#!/usr/bin/env python3
"""compare.py for an NVIDIA GPU: the same flags and method, with the GPU's rows. Needs nvidia-smi."""

import compare

if __name__ == "__main__":
    compare.main("cuda")
