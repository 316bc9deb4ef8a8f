"""Jobs and sweeps: planning, execution, output directories and resumption."""
