"""The job file, the input and output tables, and the prompts that are built from them."""
