"""The architectures, one a file, as plain torch modules."""
