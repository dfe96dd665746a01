"""Where bytes live: folders, zips, URLs and the Hub; and how a save replaces them atomically."""
