"""The real runtime, on several workers, under a storm of faults that one seed decides.

    python -m tests.simulation --seeds 20000     # many seeds
    python -m tests.simulation --seed 7          # one, with its topology, faults and log

`scenario` draws a topology out of `steps`, and its input. `world` runs that on the in-memory broker in virtual time,
with the faults of `machine` and `network`. Then the faults stop and the workers must drain. `verdict` holds what they
wrote to the serial `model`, through the checkers.
"""
