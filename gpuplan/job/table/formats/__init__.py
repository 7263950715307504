"""Readers and writers of the file formats: delimited text, JSON, Parquet and Excel."""
