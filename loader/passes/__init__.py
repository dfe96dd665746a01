"""Changes to the records of programs: the editor and the analyses, and the passes that use them."""
