"""The release of this library."""

VERSION = "0.1.0"
