"""`python -m hybridml.predict` is `hybridml predict`."""

from hybridml.cli.arguments import run_command

if __name__ == "__main__":
    run_command("predict")
