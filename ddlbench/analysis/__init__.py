"""From records to tables, statistics, charts and the report. It reads records and nothing else."""
