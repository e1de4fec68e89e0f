"""Gates and evidence."""
