"""`gpuplan run`: a table's rows, the steps that answer them, the journal, and the report."""
