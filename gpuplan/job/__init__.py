"""What is asked: the job file, the table in and out, and prompts."""
