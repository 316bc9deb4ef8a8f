"""What the search for the wrong term reports."""

from dataclasses import dataclass
from typing import Self

from hybridml.estimation.term_search.factors import EquationEditor
from hybridml.estimation.term_search.screening import MIN_EVIDENCE, RankedTerm
from hybridml.physics.expressions.text import to_text

MIN_EVIDENCE_GAP = 0.01  # as a fraction of the best term's; allows for the polynomial's own error


@dataclass(frozen=True)
class TermShare:
    term: str
    arguments: list[str]
    share: float  # of the equations' RMS error
    equivalent: list[str]  # the terms on which a factor has exactly the same effect


@dataclass(frozen=True)
class TermFindings:
    """`wrong_term` in metrics.json."""

    ranking: list[TermShare]
    indistinguishable: list[str]  # the terms that fit the data as well as the first
    lines: list[str]  # of the equations, which change to learn the first
    mechanism: str  # the equations with those lines
    applied: bool = False  # the saved model has those equations, and no output correction

    @classmethod
    def from_ranking(cls, ranking: list[RankedTerm], editor: EquationEditor) -> Self:
        shares = [
            TermShare(
                x.factor.term or "the result",
                list(map(to_text, x.factor.arguments)),
                x.share,
                [name for name in x.equivalent if name],
            )
            for x in ranking
        ]
        best = ranking[0]
        min_evidence = best.evidence * (1 - MIN_EVIDENCE_GAP) - MIN_EVIDENCE
        tied = [s for s, x in zip(shares, ranking, strict=True) if x.evidence >= min_evidence]
        # A constant with the same effect as a term is a factor of that term, and no alternative.
        names = [
            n for x in tied for n in (x.term, *x.equivalent) if n == x.term or n in editor.terms
        ]
        text = editor.write_mechanism(best.factor, []).text
        return cls(shares, names[1:], editor.list_changed_lines(best.factor), text)

    def list_notes(self) -> list[str]:
        """A note of several lines is a heading and a preformatted block."""
        labels = [" or ".join([x.term, *x.equivalent]) for x in self.ranking]
        rows = [
            f"{x.share:4.0%}  {label}, as a function of {', '.join(x.arguments)}"
            for x, label in zip(self.ranking, labels, strict=True)
        ]
        first = self.ranking[0].term
        blocks = [
            ["The share of the equations' error that a learned factor on each term explains:"],
            [f"To learn the factor on {first}, write in data.mechanism:", *self.lines],
        ]
        blocks[0] += rows
        notes = ["\n  ".join(block) for block in blocks]
        if self.indistinguishable:
            notes.append(
                f"the data cannot tell {first} apart from {', '.join(self.indistinguishable)}"
            )
        if self.applied:
            return [*notes, f"auto chose the learned factor on {first}, and no output correction"]
        return [*notes, f"a correction of the output fits better than the factor on {first}"]
