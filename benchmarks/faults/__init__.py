"""Does `samestep compare` find a planted fault, and keep quiet about a sound backend?

python -m benchmarks.faults planted [NAME ...]
python -m benchmarks.faults xla        # XLA's own faults, with the rewrites turned off
python -m benchmarks.faults healthy    # pairs that differ by rounding alone
python -m benchmarks.faults cost       # time and memory, on GPT-2 small
"""
