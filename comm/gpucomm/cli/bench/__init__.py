"""`gpucomm bench`: its options, what it times, how it times it, and what it writes."""
