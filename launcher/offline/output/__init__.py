"""The output table and the report."""
