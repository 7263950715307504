"""From work items to requests, and from results to the journal."""
