"""`python -m hybridml.report` is `hybridml report`."""

from hybridml.cli.arguments import run_command

if __name__ == "__main__":
    run_command("report")
