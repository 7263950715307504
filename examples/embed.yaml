# Embeddings, pooled and normalised as the model's own files say. Write them to Parquet: -o vectors.parquet
model: sentence-transformers/all-MiniLM-L6-v2
prompt: "{dialogue}"
