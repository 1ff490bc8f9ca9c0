"""Plots the simulated speed of Hocket's default allreduce on several machines with 16 GPUs.

python examples/python/sweep_topologies.py sweep.png
"""

import argparse

import matplotlib.pyplot as plt

import hocket

TOPOLOGIES = ["dgx-h100:2", "dgx-a100:2", "torus:4x4", "ring:16"]
SIZES = [2**power for power in range(12, 31, 2)]


def main() -> None:
    parser = argparse.ArgumentParser()
    parser.add_argument("plot", help="the image to write")
    path = parser.parse_args().plot

    figure, axes = plt.subplots(layout="constrained")
    for topology in TOPOLOGIES:
        calls = hocket.simulate("allreduce", SIZES, topology=topology)
        axes.plot(SIZES, [call["busbw_gbps"] for call in calls], marker="o", label=topology)
        print(f"{topology}: {calls[-1]['busbw_gbps']:.0f} GB/s, by {calls[-1]['algorithm']}")
    axes.set_xscale("log", base=2)
    axes.set(xlabel="size (bytes)", ylabel="simulated bus bandwidth (GB/s)", title="allreduce")
    axes.legend()
    figure.savefig(path)


if __name__ == "__main__":
    main()
