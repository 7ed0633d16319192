"""The commands, each in a file or a folder."""
