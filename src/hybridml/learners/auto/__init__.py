"""`model=auto`: several candidates, blended by their out-of-fold error."""
