"""The release of this library."""

VERSION = "0.2.0"
