"""All that happens before the first step: checking the job, planning its memory, loading the model and resuming."""
