"""hybridml: a mechanistic model, plus a network that learns its error.

  hybridml init      look at a table and write a starter config
  hybridml train     fit and score a correction, or with -m a sweep of them
  hybridml predict   add a saved model's predictions to a table
  hybridml optimize  find the best settings, or the best recipe for a run
  hybridml suggest   propose the next experiments
  hybridml report    rebuild a run's or a sweep's report
  hybridml export    write a saved model for Excel, C, Fortran, Python, FMI or ONNX

Each command takes --help.
"""

import sys

COMMANDS = ("init", "train", "predict", "optimize", "suggest", "report", "export")


def main() -> None:
    name, *arguments = sys.argv[1:] or ["--help"]
    if name in ("-h", "--help"):
        print(__doc__)
    elif name in COMMANDS:
        from hybridml.cli.arguments import run_command

        run_command(name, arguments)
    else:
        sys.exit(f"error: unknown command '{name}'; choose from {', '.join(COMMANDS)}")


if __name__ == "__main__":
    main()
