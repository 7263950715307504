"""From a job to what workers need: text to requests, results to answers, and weights to disk."""
