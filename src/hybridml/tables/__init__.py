"""Files as people save them, to typed columns with units, and back."""
