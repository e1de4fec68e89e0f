"""The file formats, read and written without torch."""
