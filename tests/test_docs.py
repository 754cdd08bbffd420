"""The examples in the README and the manual."""

import re
import shlex
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

from jgprior.runner import config
from jgprior.runner.config import yaml_text

pytestmark = pytest.mark.quick_compile

ROOT = Path(__file__).parents[1]
PAGES = {path.name: path for path in [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]}


def blocks(name, language):
    return re.findall(rf"```{language}\n(.*?)```", PAGES[name].read_text("utf-8"), re.DOTALL)


@pytest.mark.parametrize("name", [name for name in PAGES if blocks(name, "python")])
def test_python_examples_run_and_their_assertions_hold(name, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    code = "\n".join(blocks(name, "python"))
    assert "assert " in code
    exec(compile(code, name, "exec"), {"__name__": "example"})


@pytest.mark.parametrize("name", PAGES)
def test_configs_are_valid_and_links_lead_somewhere(name, cli):
    text = PAGES[name].read_text("utf-8")
    for block in blocks(name, "yaml"):
        assert config.build({"name": "example", **yaml_text.parse(block, name)}).trials
    for command in re.findall(r"jgprior (run [a-z_]+[^`\n#]*)", text):
        cli(*shlex.split(command), "--dry-run")
    for target in re.findall(r"\]\((?!http)([^)#]+)", text):
        assert (PAGES[name].parent / target).exists()


def test_the_commands_for_a_table(cli):
    x = np.random.default_rng(0).normal(size=200).round(3)
    for name in ("patients", "new_patients", "registry"):
        pd.DataFrame({"x": x, "outcome": np.where(np.sin(9 * x) < 2 * x, "well", "ill")}).to_csv(
            f"{name}.csv", index=False
        )
    for line in "".join(blocks("tables.md", "sh")).splitlines():
        effort = ["learn.num_steps=50"] * ("learn-prior" in line) + ["certify.base_scale=3"] * ("--certify" in line)
        printed = cli(*shlex.split(line.partition(" > ")[0])[1:], *effort)
        assert re.search("p_well|trials", printed.out)
