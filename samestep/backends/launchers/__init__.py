"""Ranks that someone else started: torchrun, horovodrun, mpirun or srun."""
