"""Propose the next experiments: those that promise the best objective, or else the most knowledge.

hybridml suggest run=outputs/mine count=5 maximize=yield "vary.T=[60,110]" output=next.csv

run        a run's directory, or its model/ directory
count      how many experiments; for balances, each is a run
maximize, minimize   a formula of inputs, targets and named terms; with neither, the experiments
           are those that most reduce the uncertainty of the constants and of what is learned
vary.NAME  an input to choose: its range as [60,110], or its labels as [water,ethanol]
input      one row or run that gives the other inputs; without it, those are typical of training
profile    for balances, the varied inputs that take a value on each row, as [feed]
candidates a table to choose from, in place of vary
pending    a table of the experiments that are already under way
subject_to conditions; one on a target holds at the unfavourable end of its interval if it can
extrapolate   false, to keep the experiments in the domain
seed       of the search
output     .csv, .tsv, .xlsx or .parquet
overwrite  true, to replace a file that holds values which suggest did not write
level, side, confidence, group_offsets, always_correct, mechanism, network   as for predict
sheet, header, delimiter, decimal, encoding   likewise
"""

from collections.abc import Sequence

from hybridml.cli.arguments import Patterns
from hybridml.cli.decision_options import DecisionOptions, parse_decision_options
from hybridml.config.section import Count, Seed


class SuggestOptions(DecisionOptions):
    count: Count = 1
    candidates: Patterns | None = None
    pending: Patterns | None = None
    extrapolate: bool = True
    seed: Seed = 0


def main(arguments: Sequence[str]) -> int:
    options = parse_decision_options(SuggestOptions, arguments)
    files = options.input, options.candidates, options.pending
    options.check_inputs(*files)
    model = options.load()
    from hybridml.decisions.suggestion import suggest
    from hybridml.reporting.decisions import describe_standard_errors

    table, candidates, pending = (options.read_table(model, patterns) for patterns in files)
    request, count = options.create_request(), options.count
    result = suggest(
        model.create_simulator(), request, count, table, candidates, pending, options.seed
    )
    options.write_table("suggest", [options.join_outputs(model, result.table, result.outputs)])
    print(f"Wrote {count:,} experiment{'s' * (count > 1)} to {options.output}.")
    for line in [*result.notes, *describe_standard_errors(result)]:
        print(line)
    return 0
