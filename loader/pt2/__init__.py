"""All that knows torch's .pt2 archives."""
