"""`model=auto` on typed equations: ranks the terms that may be wrong."""
