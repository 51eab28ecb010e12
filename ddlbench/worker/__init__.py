"""The program that a job runs. It reads a spec.json and leaves a result.json."""
