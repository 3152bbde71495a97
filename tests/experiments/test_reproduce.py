"""The declared cells, their search, and the command that runs them."""

import importlib
import json
import re

import numpy as np
import pytest
from helpers import ROOT

import metadeconf as md
from experiments import sinusoid
from experiments.harness import learners
from experiments.harness.launch import all_flags
from experiments.harness.methods import DataFacts
from experiments.harness.processes import Processes, RunFailed
from experiments.reproduce import command as reproduce
from experiments.reproduce import published
from experiments.reproduce.budgets import BUDGETS
from experiments.reproduce.cells import Cell, TunedCell
from experiments.reproduce.claims import CLAIMS, verdict_in_words
from experiments.reproduce.markdown import table_text
from experiments.reproduce.methods import METHODS, NOT_THE_PAPERS, READINGS
from experiments.reproduce.pages import regenerated
from experiments.reproduce.plots import curves_plot
from experiments.reproduce.records import Record, read_record, write_record
from experiments.reproduce.running import run_cell
from experiments.reproduce.searches import spelled
from experiments.reproduce.study import Study
from experiments.reproduce.tables import TABLES
from metadeconf.base.errors import InputError

COMMITTED = Study("cpu", ROOT / "experiments" / "cells")


def parsed(cell):
    name = "sinusoid" if cell.experiment == "bayes_limit" else cell.experiment
    module = importlib.import_module(f"experiments.{name}")
    value = cell.values[-1] if cell.values else None
    if isinstance(cell, TunedCell):
        value = spelled(dict(pair for change in cell.values for pair in change))
    return all_flags(name, module.define_flags).parse(cell.arguments(value, 1), "")


@pytest.mark.parametrize("budget", BUDGETS)
def test_every_declared_cells_flags_parse(budget):
    study = Study(budget, ROOT)
    cells = {
        study.under(row.reading).cell(panel.setting, row.method)
        for table in TABLES.values()
        for panel in table.panels
        for row in panel.rows
    }
    assert (None in cells) == (budget != "paper")  # FS-Mol has one split, and pQSAR four.
    cells.discard(None)
    assert {parsed(cell).seed for cell in cells} == {1}
    assert len({cell.name for cell in cells}) == len(cells) > 200


@pytest.mark.parametrize("reading", ["primary", "equal_steps"])
def test_the_parts_of_every_cell_go_together(reading, monkeypatch):
    monkeypatch.setattr(learners, "abstract_state", lambda *_: None)  # Tracing takes minutes.
    model = md.models.mlp((4,))
    for cell in COMMITTED.under(reading).cells(TABLES.values()):
        flags = parsed(cell)
        columns = {"fingerprint" if cell.experiment == "fsmol" else "code": range(4)}
        facts = DataFacts(md.regression(), (4,), (0, 1), columns)
        if "ways" in flags:
            facts = DataFacts(md.classification(flags.ways), (4,), pretrained=lambda: model)
        assert f"Method: {flags.backbone}" in learners.build_learner(flags, model, facts)[1]


def test_the_primary_reading_overrides_the_experiments_own_variants():
    for budget in BUDGETS:
        for setting in BUDGETS[budget]:
            flags = parsed(Study(budget, ROOT).cell(setting, "maml+cures"))
            assert (flags.dropout_sites, flags.bins) == (["hidden"], 5)
            assert not (flags.dropout_per_row or flags.bins_keep_head_rate)
            rate, weight = {"si": (0.3, 1), "na": (0.3, 1), "po": (0.2, 0.6)}.get(
                setting[:2], (0.1, 0.2)
            )
            assert (flags.dropout_rate, flags.bin_weight) == (rate, weight)
            parts = ["dropout", "query_mixup" if setting.startswith("drug") else "bins"]
            assert flags.regularizers == parts


def test_every_method_may_try_as_many_values():
    for budget in ("cpu", "paper"):
        study = Study(budget, ROOT)
        cells = {study.cell(setting, method) for setting in study.settings for method in METHODS}
        for cell in (cell for cell in cells if len(cell.values) > 1):
            trials = 2 if cell.experiment == "miniimagenet" else 12
            assert len(set(cell.values)) == {Cell: 13, TunedCell: trials}[type(cell)]


@pytest.mark.parametrize("budget", BUDGETS)
def test_the_customary_rate_is_the_published_protocols_and_changes_nothing_else(budget):
    study = Study(budget, ROOT, "customary_rate")
    for setting in study.settings:
        cell = study.cell(setting, "maml+cures")
        name = "sinusoid_yin_maml" if cell.experiment == "sinusoid" else f"{cell.experiment}_paper"
        protocol = (ROOT / "experiments" / "flagfiles" / f"{name}.cfg").read_text("utf-8")
        (rate,) = cell.values
        assert f"--inner_learning_rate={rate}" in protocol.splitlines()
        primary = study.under("primary").cell(setting, "maml+cures")
        assert parsed(cell)["head_rate_factor"].value == 1
        changed = set(cell.flags) ^ set(primary.flags)
        assert all(flag.startswith("--head_rate_factor=") for flag in changed)
        assert study.cell(setting, "gp") == study.under("primary").cell(setting, "gp")


def test_the_long_runs_carry_the_settings_that_were_chosen_on_the_small_pool():
    sources = {"maml": "maml:tuned", "maml+cures": "cures:tuned", "protonet": "protonet"}
    for method, source in sources.items():
        cell, chosen = (
            COMMITTED.cell("omniglot_full", method),
            COMMITTED.record("omniglot_1", source).chosen,
        )
        expected = [f"--{cell.searched}={chosen}"] if method == source else chosen.split()
        assert set(expected) <= set(cell.arguments(*cell.values, 0))


def test_tables_and_readings_share_the_cells_that_they_do_not_change():
    plain, cured = (COMMITTED.cell("sinusoid_10", name) for name in ("maml", "dropout"))
    assert COMMITTED.under("per_row").cell("sinusoid_10", "maml") == plain
    assert COMMITTED.under("inner_bins").cell("sinusoid_10", "dropout") == cured
    assert COMMITTED.cell("sinusoid_10", "dropout=0.3") == cured
    others = {COMMITTED.under(name).cell("sinusoid_10", "maml+cures") for name in READINGS}
    assert len(others) == len(READINGS) - 2  # "last_state" and "five_steps" leave it alone.


@pytest.mark.parametrize(
    ("reading", "expected"),
    [
        ("customary_rate", {"inner_learning_rate": 0.1, "head_rate_factor": 1}),
        ("features", {"dropout_sites": ["features"]}),
        ("per_row", {"dropout_per_row": True}),
    ],
)
def test_no_trial_undoes_a_reading(reading, expected):
    cell = COMMITTED.under(reading).cell("omniglot_1", "cures:tuned")
    for count in range(1, len(cell.values) + 1):
        flags = parsed(cell._replace(values=cell.values[:count]))
        assert {name: flags[name].value for name in expected} == expected


@pytest.mark.parametrize("budget", BUDGETS)
@pytest.mark.parametrize("setting", ["sinusoid_10", "omniglot_1"])
def test_the_trials_start_where_the_search_does(budget, setting):
    plain, tuned = (Study(budget, ROOT).cell(setting, name) for name in ("maml", "maml:tuned"))
    assert dict(tuned.values[0])[plain.searched] == plain.values[len(plain.values) // 2]
    assert len(tuned.values) == (1 if budget == "smoke" else 12)


def test_claims_rest_on_core_cells_and_our_variants_never_count_for_the_paper():
    core = COMMITTED.cells(TABLES.values(), only_core=True)
    for number, claim in enumerate(CLAIMS, 1):
        used = {cell for check in claim.checks for cell in check.cells}
        assert all(COMMITTED.cell(*cell) in core for cell in used)
        references = {"hidden_code", "shuffled"} if number == 1 else set()
        assert {method for _, method in used} & NOT_THE_PAPERS.keys() == references


def test_the_tables_have_the_papers_rows():
    counts = [len(getattr(published, f"TABLE{number}")) for number in range(1, 9)]
    assert counts == [16, 8, 19, 18, 2, 4, 4, 4]
    assert {row.method for t in TABLES.values() for p in t.panels for row in p.rows} == {*METHODS}


def test_the_manual_is_generated_from_the_committed_results():
    page = (ROOT / "experiments" / "RESULTS.md").read_text("utf-8")
    assert regenerated(COMMITTED, page) == page
    for name in ("checks", *TABLES):
        assert f"<!-- generated: {name} -->" in page or f"(plots/{name}.png)" in page
    opening = re.findall(r"^\d\. \*\*(.*?)\*\* \*(.*?)\.\*", page, re.MULTILINE)
    assert opening == [
        (claim.words, verdict_in_words(COMMITTED, claim.checks).capitalize()) for claim in CLAIMS
    ]
    declared = {
        cell.name for name in READINGS for cell in COMMITTED.under(name).cells(TABLES.values())
    }
    assert {path.stem for path in COMMITTED.folder.iterdir()} <= declared


CELL = Cell("sinusoid", ("--steps=1",), "rate", (1, 2, 3), 2)


def runner(validation, diverges=(), metric="mse"):
    """Test scores favour the values that validation does not."""

    def run(experiment, arguments):
        rate, seed = (int(argument.split("=")[1]) for argument in arguments[1:])
        if (rate, seed) in diverges:
            return None
        scores = [10 - validation[rate] + seed, 20.0]
        return {
            "metric": metric,
            "validation": {"mean": validation[rate]},
            "test": {"mean": np.mean(scores)},
            "test_scores": scores,
        }

    return run


@pytest.mark.parametrize(("metric", "chosen", "first"), [("mse", 2, 9.5), ("accuracy", 3, 5.5)])
def test_the_search_chooses_on_validation_tasks(metric, chosen, first):
    record = run_cell(CELL, runner({1: 3, 2: 1, 3: 5}, metric=metric))
    assert (record.chosen, record.scores, len(record.seeds)) == (chosen, [first, 20], 2)
    assert record.search[-2:] == [(2, 1), (3, 5)]


@pytest.mark.parametrize("seed", [0, 1])
def test_a_value_that_diverges_under_any_seed_gives_way(seed):
    record = run_cell(CELL, runner({1: 5, 2: 1, 3: 3}, diverges={(2, seed)}))
    assert (record.chosen, record.search[-2:]) == (3, [(2, None), (3, 3)])


@pytest.mark.parametrize(
    ("best", "diverges", "tried"),
    [
        (4, [], [3, 4, 5]),
        (5, [], [4, 5, 6]),
        (7, [], [4, 5, 6, 7]),
        (2, [], [1, 2, 3, 4, 5]),
        (7, [3, 4, 5], [1, 2, 3, 4, 5]),
    ],
)
def test_the_search_goes_on_until_both_neighbours_are_worse(best, diverges, tried):
    cell = CELL._replace(values=tuple(range(1, 8)))
    errors = {value: abs(value - best) for value in cell.values}
    record = run_cell(cell, runner(errors, diverges={(value, 0) for value in diverges}))
    assert [value for value, _ in record.search] == tried
    assert record.chosen == (2 if diverges else best)


def test_tuning_keeps_each_change_that_gains_on_validation_tasks():
    changes = ((("a", 0), ("b", 0)), (("a", 1),), (("b", 1),), (("a", 2),), (("b", 2),))
    errors, calls = {(0, 0): 5, (1, 0): 4, (1, 1): 6, (2, 0): None, (1, 2): 3}, []

    def run(experiment, arguments):
        calls.append(tuple(int(argument.split("=")[1]) for argument in arguments))
        error = errors[calls[-1][:2]]
        test = {"test": {"mean": 0}, "test_scores": [-(error or 0)]}
        return error and {"metric": "mse", "validation": {"mean": error}, **test}

    record = run_cell(TunedCell("sinusoid", (), changes, 2), run)
    assert calls == [*((*pair, 0) for pair in errors), (1, 2, 1)]
    assert (record.chosen, record.scores) == ("--a=1 --b=2", [-3])


def test_a_cell_fails_if_every_value_diverges():
    record = run_cell(CELL, runner({1: 3, 2: 1, 3: 5}, diverges={(1, 0), (2, 1), (3, 0)}))
    assert "diverged" in record.failure


@pytest.mark.parametrize(("scores", "expected"), [([7.0, 9.0], [7, 9]), ([7.0, None], None)])
def test_the_last_state_is_a_reading_of_the_same_runs(scores, expected, tmp_path):
    def run(experiment, arguments):
        best = {"test": {"mean": 2}, "test_scores": [1.0, 3.0]}
        last = {"test": {"mean": 8}, "test_scores": scores}
        run = {"metric": "mse", "validation": {"mean": 1}, "history": [{"step": 5}, {"step": 10}]}
        return run | best | {"best_step": 5, "last": last}

    study = Study("smoke", tmp_path)
    cell = study.cell("narrow_5", "maml")
    write_record(study.folder, cell, run_cell(cell, run))
    best, last = (study.under(name).finished("narrow_5", "maml") for name in (None, "last_state"))
    assert (best.scores, best.seeds[0]["step"]) == ([1, 3], 5)
    assert (last and (last.scores, last.seeds[0]["step"])) == (expected and (expected, 10))


def test_a_tracked_runs_curves_are_kept_and_drawn(tmp_path):
    study, table = Study("cpu", tmp_path), TABLES["long_runs"]
    history = [
        {"step": 500, "test": 0.6, "train_before": 0.1},
        {"step": 1000},  # As after a resume without --track.
        {"step": 1500, "test": 0.5, "train_before": 0.9},
    ]
    untracked = runner({1: 1, 2: 2, 3: 1}, metric="accuracy")
    cell = study.cell("omniglot_full", "maml")
    write_record(study.folder, cell, run_cell(CELL, untracked))
    assert curves_plot(study, table) is None
    tracked = run_cell(CELL, lambda *command: untracked(*command) | {"history": history})
    write_record(study.folder, cell, tracked)
    drawn = [axes.lines[0].get_xydata() for axes in curves_plot(study, table).axes]
    np.testing.assert_allclose(drawn, [[[500, 60], [1500, 50]], [[500, 10], [1500, 90]]])


def test_another_cells_file_is_refused(tmp_path):
    other = CELL._replace(seeds=3)
    write_record(tmp_path, CELL, Record())
    (tmp_path / f"{CELL.name}.json").rename(tmp_path / f"{other.name}.json")
    with pytest.raises(InputError, match="another cell's result"):
        read_record(tmp_path, other)


@pytest.mark.parametrize("edit", [{"seeds": [{}]}, {"scores": [1.0]}, {"last": {"x": 1}}])
def test_an_edited_result_is_refused_and_a_reformatted_one_is_not(edit, tmp_path):
    record = run_cell(CELL, runner({1: 3, 2: 1, 3: 5}))
    write_record(tmp_path, CELL, record)
    path = tmp_path / f"{CELL.name}.json"
    fields = json.loads(path.read_bytes())
    path.write_text(json.dumps(fields, indent=4, sort_keys=True), "utf-8")
    assert read_record(tmp_path, CELL).scores == record.scores
    path.write_text(json.dumps(fields | edit), "utf-8")
    with pytest.raises(InputError, match="edited or damaged"):
        read_record(tmp_path, CELL)


@pytest.mark.parametrize(("errors", "marked"), [((3, 1, 5), False), ((3, 2, 1), True)])
def test_a_table_marks_a_rate_at_the_end_of_its_search(errors, marked, tmp_path):
    study = Study("smoke", tmp_path)
    record = run_cell(CELL, runner(dict(zip(CELL.values, errors, strict=True))))
    write_record(study.folder, study.cell("narrow_5", "maml"), record)
    assert ("at the limit" in table_text(study, TABLES["table1"])) == marked


def test_a_table_counts_the_means_within_the_papers_intervals(tmp_path):
    study = Study("cpu", tmp_path)
    # The paper has 0.59 ± 0.12, 0.47 ± 0.10 and 0.45 ± 0.08, and no row for feature swap.
    for method, mean in {"maml": 0.7, "maml+metamix": 0.36, "maml+cures": 0.4, "swap": 0.5}.items():
        seeds = [{"test": mean}]
        record = Record(metric="mse", seeds=seeds, scores=[mean - 0.1, mean + 0.1])
        write_record(study.folder, study.cell("narrow_5", method), record)
    assert "2 of 3 means lie within" in table_text(study, TABLES["table1"])


@pytest.fixture
def fake_runs(monkeypatch):
    """Scores follow the regularizers' names, and MetaMix alone fails."""
    calls = []

    def run(self, experiment, arguments):
        calls.append(tuple(arguments))
        if "--regularizers=metamix" in arguments:
            raise RunFailed("Out of memory.")
        mean = len(next(argument for argument in arguments if "--regularizers" in argument))
        return {
            "metric": "mse",
            "validation": {"mean": mean},
            "test": {"mean": mean},
            "test_scores": [mean - 1, mean + 1],
            "audit": {"train": {"before": {"mean": 0.5, "ci95": 0.1, "tasks": 2}}},
        }

    monkeypatch.setattr(Processes, "__call__", run)
    return calls


def test_a_failed_cell_stops_no_other_and_is_the_only_one_to_run_again(fake_runs, tmp_path):
    arguments = ["--table=table8", "--budget=cpu", f"--workdir={tmp_path}", "--jobs=2"]
    with pytest.raises(SystemExit, match="2 of 8 cells failed"):
        reproduce.main(arguments)
    page = (tmp_path / "cpu" / "table8.md").read_text("utf-8")
    assert "| MAML + MetaMix | 0.47 ± 0.10 | failed |" in page
    assert "| MAML + the cures | 0.45 ± 0.08 | 27.0 ± 12.7 ± 0.0 | −8.0 ± 0.0 |" in page
    assert (tmp_path / "cpu" / "table8.png").exists()
    fake_runs.clear()
    with pytest.raises(SystemExit):
        reproduce.main(arguments)
    assert len(fake_runs) == 2


def test_machines_split_the_cells_between_them(fake_runs, tmp_path):
    arguments = ["--table=head_rate", "--budget=cpu", f"--workdir={tmp_path}", "--machines=3"]
    folder, counts = tmp_path / "cells" / "cpu", []
    for machine in range(3):
        reproduce.main([*arguments, f"--machine={machine}"])
        counts.append(len(list(folder.iterdir())))
        assert ("not run" in (tmp_path / "cpu" / "head_rate.md").read_text("utf-8")) == (
            machine < 2
        )
    assert counts == [2, 3, 4]
    assert len(fake_runs) == len(set(fake_runs))


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ([], "Give --table"),
        (["--table=table9"], "choose from all, table1"),
        (["--table=table1", "--budget=gpu"], "smoke|cpu|paper"),
        (["--table=table1", "--machine=2", "--machines=2"], "below --machines"),
        (["--table=table1", "--report_only"], "check --results"),
        (["--table=head_rate", "--manual=absent.md"], "check --manual"),
        (["--table=head_rate", f"--manual={__file__}"], "no generated tables"),
    ],
)
def test_a_wrong_flag_gets_a_message_before_any_run(arguments, message, fake_runs, tmp_path):
    with pytest.raises(SystemExit) as stopped:
        reproduce.main([*arguments, f"--workdir={tmp_path}"])
    assert message in str(stopped.value)
    assert not fake_runs


@pytest.mark.slow
def test_the_smoke_budget_gives_what_the_ordinary_experiment_gives(tmp_path):
    reproduce.main(["--table=table1", "--budget=smoke", f"--workdir={tmp_path}"])
    study = Study("smoke", tmp_path / "cells")
    cell, *others = study.cells([TABLES["table1"]])
    assert [len(read_record(study.folder, other).scores) for other in others] == [8, 8]
    sinusoid.main([*cell.arguments(cell.values[0], 0), f"--workdir={tmp_path}/alone"])
    alone = json.loads((tmp_path / "alone" / "results.json").read_bytes())
    assert np.mean(alone["test_scores"]) == pytest.approx(alone["test"]["mean"])
    assert read_record(study.folder, cell).scores == pytest.approx(alone["test_scores"], rel=0.01)
    assert "4 steps" in (tmp_path / "smoke" / "table1.md").read_text("utf-8")


@pytest.mark.slow
def test_a_process_tells_divergence_from_other_faults(tmp_path):
    run = Processes(tmp_path, jobs=1)
    short = [
        "--steps=3",
        "--inner_steps=2",
        "--inner_clip=0",
        "--regularizers=none",
        "--step_weights=last",
    ]
    assert run("sinusoid", [*short, "--inner_learning_rate=1e9"]) is None
    with pytest.raises(RunFailed, match="Unknown regularizer"):
        run("sinusoid", ["--regularizers=dropot"])


@pytest.mark.slow
def test_the_last_state_scores_as_if_it_had_been_selected(tmp_path):
    run = Processes(tmp_path, jobs=1)
    # So large a rate makes the first state the best.
    wild = ["--steps=6", "--regularizers=none", "--outer_learning_rate=0.3", "--test_tasks=12"]
    wild += ["--validation_tasks=12", "--inner_steps=1"]
    stopped, whole = (run("sinusoid", [*wild, f"--validate_every={every}"]) for every in (1, 6))
    assert stopped["best_step"] < 6
    assert stopped["test_scores"] != whole["test_scores"]
    assert stopped["last"] == whole["last"] == {name: whole[name] for name in whole["last"]}
    next(tmp_path.glob("*/results.json")).write_text("{")
    with pytest.raises(RunFailed, match="damaged"):
        for every in (1, 6):
            run("sinusoid", [*wild, f"--validate_every={every}"])
