"""torch's own graph JSON (schema 8, torch 2.7 and newer), read into our records."""
