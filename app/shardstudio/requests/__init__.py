"""What users ask for: tasks, their options, prompts and batches."""
