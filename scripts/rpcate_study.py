"""The RP-CATE paper's tables and figure, and its Table II again on measured data.

    python scripts/rpcate_study.py [table1 table2 table3 grid figure4 measured]

Writes to outputs/rpcate/. Finished runs are cached under outputs/cache/.
"""

import sys

import numpy as np
import pandas as pd
import torch
from common import OUTPUTS, Overrides, load_panel_tasks, load_split, publish_table, run_jobs
from matplotlib.figure import Figure
from paper_protocol import run_paper_protocol

from hybridml.data.features import to_numeric_tensors
from hybridml.estimation.fit import fit
from hybridml.evaluation.metrics import Scores, compute_scores
from hybridml.reporting.findings import compute_attention_maps
from hybridml.reporting.terminal import SCORE_LABELS
from hybridml.tables.table import Table

SEEDS = range(5)
PAPER = {"data": "paper"}
PAPER_LR = 0.001
MODELS = ["rbfnn", "gru", "lstm", "transformer", "tcn", "tgcns", "dgdl", "rada", "rpcate"]
# As printed in the paper: MAE and MIR.
TABLES_II_AND_III = {
    "rbfnn": (0.0601, -3.59),
    "gru": (0.0188, 57.76),
    "lstm": (0.0104, 60.77),
    "transformer": (0.0345, 25.58),
    "tcn": (0.0086, 78.24),
    "tgcns": (0.0192, 55.28),
    "dgdl": (0.0261, 44.96),
    "rada": (0.0143, 56.39),
    "rpcate": (0.0084, 84.15),
    "rpcate_no_rp": (0.0121, 67.81),
    "rpcate_no_attention": (0.0093, 61.50),
}
# MAE for N = 1 to 5.
TABLE_I = {
    ("rpcate", 9): [0.0104, 0.0092, 0.0097, 0.0077, 0.0079],
    ("rpcate", 25): [0.0065, 0.0067, 0.0072, 0.0066, 0.0067],
    ("transformer", 9): [0.0371, 0.0372, 0.0928, 0.0887, 0.0484],
    ("transformer", 25): [0.0279, 0.0846, 0.1011, 0.1330, 0.1352],
}


def score_defaults(job: Overrides) -> Scores:
    training, test, settings = load_split(job)
    result = fit(training, settings)
    outputs = result.model.with_options(always_correct=True).compute_outputs(Table(test.frame))
    columns = (outputs["prediction"].to_numpy(), test.truth, outputs["mechanism"].to_numpy())
    out_of_fold = result.targets[0].out_of_fold
    validation = float((out_of_fold["hybrid"] - out_of_fold["truth"]).abs().mean())
    return compute_scores(*map(torch.tensor, columns)) | {"validation": validation}


def format_spread(runs: list[Scores], key: str) -> str:
    """The median, and the range of the repeats."""
    values = [run[key] for run in runs]
    digits = ".0f" if key == "mir" else ".3g" if np.median(values) > 1 else ".4f"
    return f"{np.median(values):{digits}} ({min(values):{digits}} to {max(values):{digits}})"


def summarize_scores(runs: list[Scores]) -> dict[str, str]:
    medians = {SCORE_LABELS[key]: np.median([run[key] for run in runs]) for key in SCORE_LABELS}
    return medians | {"MAE": format_spread(runs, "mae"), "MIR %": format_spread(runs, "mir")}


def score_seeds(job: Overrides) -> list[Scores]:
    return run_jobs(score_defaults, [{**job, "seed": seed} for seed in SEEDS])


def compare_with_paper(models: list[str]) -> list[dict]:
    rows = []
    protocol = run_jobs(
        run_paper_protocol, [{**PAPER, "model": model, "lr": PAPER_LR} for model in models]
    )
    for model, protocol_scores in zip(models, protocol, strict=True):
        mae, mir = TABLES_II_AND_III[model]
        rows += [
            {"model": model, "by": "the paper", "MAE": f"{mae:.4f}", "MIR %": f"{mir:.0f}"},
            {"model": model, "by": "ours, its protocol", **summarize_scores(protocol_scores)},
            {
                "model": model,
                "by": "ours, defaults",
                **summarize_scores(score_seeds({**PAPER, "model": model})),
            },
        ]
    return rows


def score_lookups(job: Overrides, feature: str) -> dict[str, Scores]:
    """The formula alone, and the training residual looked up along one feature (ties averaged)."""
    training, test, _ = load_split(job)
    training_base, base = (
        rows.mechanism(to_numeric_tensors(rows.frame)).numpy() for rows in (training, test)
    )
    curve = (
        pd.Series(training.truth - training_base).groupby(training.frame[feature].to_numpy()).mean()
    )
    x = test.frame[feature].to_numpy()
    corrections = {
        "formula alone": 0,
        "nearest neighbour": curve.to_numpy()[curve.index.get_indexer(x, method="nearest")],
        "linear interpolation": np.interp(x, curve.index, curve),
    }
    return {
        name: compute_scores(*map(torch.tensor, (base + correction, test.truth, base)))
        for name, correction in corrections.items()
    }


def list_lookup_rows(job: Overrides, feature: str) -> list[dict]:
    return [
        {"model": name, **{SCORE_LABELS[key]: value for key, value in scores.items()}}
        for name, scores in score_lookups(job, feature).items()
    ]


def run_table1() -> None:
    cells = [
        (model, w, N) for w in (9, 25) for N in range(1, 6) for model in ("rpcate", "transformer")
    ]
    jobs = [{**PAPER, "model": model, "w": w, "N": N} for model, w, N in cells]
    # The paper ran this table with one seed, and so does this.
    protocol_scores = run_jobs(
        run_paper_protocol, [job | {"members": 1, "lr": PAPER_LR} for job in jobs]
    )
    rows = [
        {"w": w, "N": N, "model": model, "paper MAE": TABLE_I[model, w][N - 1]}
        | {
            "its protocol MAE": single_scores["mae"],
            "defaults MAE": default_scores["mae"],
            "defaults MIR %": default_scores["mir"],
        }
        for (model, w, N), (single_scores,), default_scores in zip(
            cells, protocol_scores, run_jobs(score_defaults, jobs), strict=True
        )
    ]
    publish_table("rpcate/table1", pd.DataFrame(rows))


def run_table2() -> None:
    table = pd.DataFrame(list_lookup_rows(PAPER, "Tbr") + compare_with_paper(MODELS))
    publish_table("rpcate/table2", table[["model", "by", *SCORE_LABELS.values()]])


def run_table3() -> None:
    table = pd.DataFrame(compare_with_paper(["rpcate_no_rp", "rpcate_no_attention", "rpcate"]))
    publish_table("rpcate/table3", table[["model", "by", *SCORE_LABELS.values()]])


def run_grid() -> None:
    cells = [
        {"w": w, "N": N, "lr": lr} for w in (9, 25) for N in range(1, 6) for lr in (0.01, 0.001)
    ]
    jobs = [PAPER | cell for cell in cells]
    protocol_scores = run_jobs(run_paper_protocol, [job | {"members": 1} for job in jobs])
    rows = [
        cell
        | {
            "validation MAE": default_scores["validation"],
            "test MAE": default_scores["mae"],
            "its protocol MAE": single_scores["mae"],
        }
        for cell, default_scores, (single_scores,) in zip(
            cells, run_jobs(score_defaults, jobs), protocol_scores, strict=True
        )
    ]
    publish_table("rpcate/grid", pd.DataFrame(rows).sort_values("validation MAE"))


def run_figure4() -> None:
    training, _, settings = load_split(PAPER | {"model.reads_mechanism": False})  # as the paper
    result = fit(training, settings)
    maps, names = compute_attention_maps(result), result.model.pipeline.features.names
    figure = Figure((8, 2 * len(maps)), layout="constrained")
    for block, axes in enumerate(figure.subplots(len(maps), squeeze=False)[:, 0]):
        figure.colorbar(axes.imshow(maps[block], aspect="auto", cmap="Blues", interpolation="none"))
        axes.set_yticks(range(len(names)), names)
        axes.set(title=f"block {block + 1}", xlabel="training rows in order of Tbr")
    means = pd.DataFrame([weights.mean(1) for weights in maps], columns=names, dtype=float)
    publish_table(
        "rpcate/figure4", means.rename_axis("block").rename(lambda i: i + 1).reset_index()
    )
    figure.savefig(OUTPUTS / "rpcate" / "figure4.png", dpi=150)


def run_measured() -> None:
    tasks = {
        "fluids": ({"data": "fluids"}, "Tbr"),
        "concrete": (load_panel_tasks()["concrete"], "water"),
        "pipe": (
            load_panel_tasks()["pipe"] | {"data.features": ["log10(Re)", "rel_roughness"]},
            "Re",
        ),
    }
    for name, (job, feature) in tasks.items():
        rows = [{"model": m, **summarize_scores(score_seeds({**job, "model": m}))} for m in MODELS]
        publish_table(f"rpcate/table2_{name}", pd.DataFrame(list_lookup_rows(job, feature) + rows))
    splits = run_jobs(
        score_defaults, [{"data": "fluids", "split.seed": seed} for seed in range(10)]
    )
    mean = np.mean([run["mir"] for run in splits])
    publish_table(
        "rpcate/fluids_splits",
        pd.DataFrame([{"mean MIR %": mean, "median": format_spread(splits, "mir")}]),
    )


STUDIES = {
    study.__name__.removeprefix("run_"): study
    for study in (run_table2, run_table3, run_table1, run_grid, run_figure4, run_measured)
}

if __name__ == "__main__":
    for part_name in sys.argv[1:] or STUDIES:
        STUDIES[part_name]()
