# No logger. The report still has its curves.
