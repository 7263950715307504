"""What each request asks of the next step's logits: free text, thinking, fields or JSON."""
