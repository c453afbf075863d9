"""DataParallel, and the parts of its step: inputs, replicas, execution and outputs."""
