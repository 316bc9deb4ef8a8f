"""`python -m hybridml.init` is `hybridml init`."""

from hybridml.cli.arguments import run_command

if __name__ == "__main__":
    run_command("init")
