"""`DataParallel(graphs=True)`. Start at cache.py."""
