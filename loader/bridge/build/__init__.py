"""From records to an ExportedProgram."""
