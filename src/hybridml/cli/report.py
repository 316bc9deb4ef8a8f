"""Rebuild report.html for a run or a sweep, from the files in its directory.

hybridml report run=outputs/mine
"""

from collections.abc import Sequence
from json import JSONDecodeError
from pathlib import Path

from hybridml.cli.arguments import parse_options
from hybridml.config.section import Section
from hybridml.errors import InputError
from hybridml.reporting.records import read_manifest, read_record


class ReportOptions(Section):
    run: Path


def main(arguments: Sequence[str]) -> int:
    directory = parse_options(ReportOptions, arguments).run
    from hybridml.reporting.pages import write_run_page
    from hybridml.runs.sweep import check_summaries, write_summaries

    record = read_record(directory)
    try:
        if read_manifest(directory):
            check_summaries(directory, overwrite=False)
            write_summaries(directory)
        elif record.get("status") == "finished":
            write_run_page(directory, record)
        else:
            raise InputError(f"{directory} holds neither a finished run nor a sweep")
    except (JSONDecodeError, KeyError) as error:
        raise InputError(
            f"a file in {directory} is damaged, or from another version ({error}); train again"
        ) from None
    print(f"Wrote {directory / 'report.html'}")
    return 0
