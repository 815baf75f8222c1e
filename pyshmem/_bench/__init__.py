"""What `pyshmem bench` measures, and how. A checkout's benchmarks/ holds its targets with the same trials.

Importing `harness`, or anything that does, starts MPI. `command`, `plan`, `report`, `results` and `plots`
do not.
"""
