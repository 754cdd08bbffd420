"""The examples in the README and the manual."""

import re
import shlex
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from simulated import printed_table

from jgprior.priors import files
from jgprior.runner import config
from jgprior.runner.config import schema, yaml_text
from jgprior.store import folder, models

ROOT = Path(__file__).parents[1]
PAGES = {path.name: path for path in [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]}


def blocks(name, language):
    return re.findall(rf"```{language}\n(.*?)```", PAGES[name].read_text("utf-8"), re.DOTALL)


def with_marks(name):
    runs_long = name in ("curves.md", "learning.md", "networks.md", "tutorial.md")
    return pytest.param(name, marks=[pytest.mark.long] * (name != "README.md") + [pytest.mark.optimised] * runs_long)


@pytest.mark.filterwarnings("ignore::jgprior.errors.FitNote")
@pytest.mark.parametrize("name", [with_marks(name) for name in PAGES if blocks(name, "python")])
def test_python_examples_run_and_their_assertions_hold(name, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    code = "\n".join(blocks(name, "python"))
    assert "assert " in code
    exec(compile(code, name, "exec"), {"__name__": "example"})
    if shown := "".join(blocks(name, "text")):
        numbers = lambda text: list(map(float, re.findall(r"-?\d+\.?\d*", text)))
        assert numbers(capsys.readouterr().out) == pytest.approx(numbers(shown), rel=0.1, abs=0.015)


@pytest.mark.parametrize("name", PAGES)
def test_configs_are_valid_and_links_lead_somewhere(name, cli):
    text = PAGES[name].read_text("utf-8")
    for block in blocks(name, "yaml"):
        assert config.build({"name": "example", **yaml_text.parse(block, name)}).trials
    for command in re.findall(r"jgprior (run [a-z_]+[^`\n#]*)", text):
        cli(*shlex.split(command), "--dry-run")
    for target in re.findall(r"\]\((?!http)([^)#]+)", text):
        assert (PAGES[name].parent / target).exists()


def test_the_manual_names_every_data_set_and_the_versions_that_are_written():
    configs, architecture = (PAGES[name].read_text("utf-8") for name in ("configs.md", "architecture.md"))
    assert [name for name in schema.Data.built_in if f"`{name}`" not in configs] == []
    assert (
        f"| prior file | {files.TABLE_VERSION} if learned from a table, else {files.FORMAT_VERSION} |" in architecture
    )
    assert f"| saved model | {models.FORMAT_VERSION} |" in architecture
    assert f"| run folder | {folder.FORMAT_VERSION} |" in architecture


@pytest.mark.long
@pytest.mark.parametrize(
    "name",
    [
        *(pytest.param(name, marks=pytest.mark.main_job) for name in ("tables.md", "groups.md")),
        "over-time.md",
        "bounds.md",
    ],
)
def test_the_commands_for_a_table(cli, name):
    rng = np.random.default_rng(0)
    x = pd.DataFrame({"x": rng.normal(size=200).round(3)})
    patients = x.assign(outcome=np.where(rng.logistic(size=200) < 2 * x.x, "well", "ill"))
    clinics = x.assign(clinic=np.arange(200) % 25, response=x.x + rng.normal(size=200))
    tables = {
        **dict.fromkeys(("patients", "new_patients"), patients),
        **{"north": patients[:100], "south": patients[100:], "visits": patients.assign(patient=np.arange(200) // 2)},
        **{"clinics": clinics, "new_clinic": clinics[:5].drop(columns="clinic")},
        "more_clinics": clinics[:60].assign(clinic=clinics.clinic + 20),
        "weighings": clinics.rename(columns={"clinic": "animal", "response": "weight"}).assign(
            day=pd.date_range("2024-01-01", periods=200)
        ),
        "wards": x.assign(years=2.5, falls=rng.poisson(np.exp(x.x))),
        "trial": x.assign(days=rng.exponential(300, 200), died=rng.integers(2, size=200)),
    }
    for stem, table in tables.items():
        table.to_csv(f"{stem}.csv", index=False)
    for line in "".join(blocks(name, "sh")).splitlines():
        printed = cli(*(words := shlex.split(line.partition(" > ")[0])[1:]))
        if words[0] == "predict":
            assert len(printed_table(printed)) == 200
        else:
            assert "intercept" in printed.out if words[0] == "summary" else "Report:" in printed.err
