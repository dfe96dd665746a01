"""From torch's objects to records."""
