"""`python -m hybridml.train` is `hybridml train`."""

from hybridml.cli.arguments import run_command

if __name__ == "__main__":
    run_command("train")
