"""Find the best settings for each row of a table, or for balances each run.

hybridml optimize run=outputs/mine input=cases.csv maximize=yield "vary.T=[60,110]" \\
    "subject_to=[impurity <= 0.5]" output=best.csv

run        a run's directory, or its model/ directory
maximize, minimize   a formula of inputs, targets and named terms; for balances, at the last row
vary.NAME  an input to choose: its range as [60,110], or its labels as [water,ethanol]
input      the cases, which give the other inputs; without it, those are typical of training
profile    for balances, the varied inputs that take a value on each row, as [feed]
subject_to conditions; one on a target must hold at the unfavourable end of its interval
extrapolate   true, to let the optimum leave the domain
output     .csv, .tsv, .xlsx or .parquet; a page with plots is written beside it as .html
overwrite  true, to replace files that hold values which optimize did not write
level, side, confidence, group_offsets, always_correct, mechanism, network   as for predict
sheet, header, delimiter, decimal, encoding   likewise

The exit status is 1 if some cases have no feasible setting, and 2 if all have none.
"""

import sys
from collections.abc import Sequence

from hybridml.cli.decision_options import DecisionOptions, parse_decision_options
from hybridml.files import write_text
from hybridml.runs.earlier_outputs import has_recorded_checksum, record_file_checksum

MAX_PRINTED_CASES = 10


def main(arguments: Sequence[str]) -> int:
    options = parse_decision_options(DecisionOptions, arguments)
    options.check_inputs(options.input)
    page_path = options.output.with_suffix(".html")
    options.model_copy(update={"output": page_path}).check_output("optimize", has_recorded_checksum)
    model = options.load()
    from hybridml.decisions.optimization import optimize
    from hybridml.decisions.summary import summarize
    from hybridml.reporting.decisions import describe_optimum
    from hybridml.reporting.optimum_page import render_optimum_page

    table = options.read_table(model, options.input)
    result = optimize(model.create_simulator(), options.create_request(), table)
    summary, count = summarize(result), len(result.optima)
    descriptions = [describe_optimum(result, summary, k, model.level) for k in range(count)]
    page = render_optimum_page(result, descriptions)
    options.write_table("optimize", [options.join_outputs(model, result.table, result.outputs)])
    write_text(page_path, page)
    record_file_checksum(page_path)

    for lines in descriptions[:MAX_PRINTED_CASES]:
        print("\n  ".join(lines))
    for note in result.notes:
        print(note)
    print(f"Wrote {count:,} case{'s' * (count > 1)} to {options.output}, and plots to {page_path}.")
    for failure in result.failures:
        print(f"error: {failure}", file=sys.stderr)
    return int(bool(result.failures))
