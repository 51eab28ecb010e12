"""What is trained: datasets, batches, models and recipes. Nothing here knows of parallelism."""
