"""`python -m hybridml.export` is `hybridml export`."""

from hybridml.cli.arguments import run_command

if __name__ == "__main__":
    run_command("export")
