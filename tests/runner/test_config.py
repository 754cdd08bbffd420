import inspect
import subprocess
import sys

import pytest

import jgprior as jg
from jgprior.runner import config
from jgprior.runner.config import schema, yaml_text


def load(tmp_path, text, *overrides):
    (tmp_path / "c.yaml").write_bytes(text if isinstance(text, bytes) else text.encode())
    return config.load(str(tmp_path / "c.yaml"), overrides)


REFUSED = {
    "data: iris\nlamm: 1": "'lamm'. Did you mean 'lam'",
    "data: iris\nprior: {strenght: 1}": "Did you mean 'strength'",
    "data: iris\ngrid: {prior.strenght: [1]}": "Did you mean 'strength'",
    "data: iris\narms: {a: {inference: {name: nuts, num_chain: 2}}}": "arm 'a'.*Did you mean 'num_chains'",
    "data: iris\nprior: jensengap": "Did you mean 'jensen_gap'",
    "data: irsi": "Did you mean 'iris'",
    "data: iris\nlam: 1\nlam: 2": 'line 3: found duplicate key "lam"',
    "data: {name: iris, n: 5}\ndata.n: 6": "'data.n' is given twice",
    "data: iris\nlam: -1": "lam: .*greater than or equal to 0",
    "data: iris\nlam: 0,5": "lam: .*number",
    "data: iris\nlam: .nan": "lam: .*finite",
    "data: iris\nkind: certificate": "no key 'kind'",
    "data: iris\nprior: {name: cov_yx, reference: pool}": "data.pool is 0",
    "data: iris\nselect: {by: marginal, lam: [1, 2]}": "across λ",
    "data: iris\ntask: certify\ninference: nuts": "no effect",
    "data: iris\ngrid: {lam: [1]}\narms: {a: {lam: 2}}": "both the grid and the arm",
    "data: iris\ngrid: {seed: 0..999, data.n: 1..999}": "limit is 100,000",
    "data: !!python/object/apply:os.getcwd []": "constructor",
    "data: " + "[" * 50 + "]" * 50: "limit of 20 levels",
    "a: &a [*a]": "limit of 20 levels",
    "": "is empty",
}


@pytest.mark.parametrize(("text", "message"), REFUSED.items(), ids=range(len(REFUSED)))
def test_mistakes_are_named(tmp_path, text, message):
    with pytest.raises(jg.InputError, match=message):
        load(tmp_path, text)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "cp1252"])
def test_encodings_and_exponents(tmp_path, encoding):
    loaded = load(tmp_path, "description: café\r\ndata: iris\r\nlam: 1e-3\r\n".encode(encoding), "prior.args.x=1e-3")
    assert loaded.study.description == "café"
    assert loaded.trials[0].settings.lam == loaded.trials[0].settings.prior.args["x"] == 0.001


def test_overrides_reach_the_base_the_grid_and_the_arms(tmp_path):
    text = "data: iris\ninference: {name: nuts, num_chains: 2}\ngrid: {seed: 0..4, lam: [1, 2]}\n"
    text += "arms: {a: {prior: l2}, b: {prior: l1}}"
    assert len(load(tmp_path, text).trials) == 20
    trials = load(
        tmp_path, text, "seed=7", "grid.lam=[3]", "inference.num_steps=9", "inference=vi", "arms.b.prior.strength=5"
    ).trials
    found = [
        (t.settings.seed, t.settings.lam, t.settings.inference.num_steps, t.settings.prior.strength) for t in trials
    ]
    assert found == [(7, 3, 9, 1), (7, 3, 9, 5)]
    with pytest.raises(jg.InputError, match="Every arm sets"):
        load(tmp_path, text, "prior=none")


def test_bounds_on_the_same_rows_pay_for_their_grid(tmp_path):
    trials = load(
        tmp_path, "data: iris\ntask: certify\ngrid: {seed: [0, 1], certify.prior_fraction: [0.2, 0.3, 0.5]}"
    ).trials
    assert {trial.settings.choices for trial in trials} == {3}


@pytest.mark.parametrize("name", config.shipped())
def test_a_resolved_config_repeats_the_trials(tmp_path, name):
    shipped = config.load(name)
    assert load(tmp_path, yaml_text.dump(shipped.resolved())).trials == shipped.trials


@pytest.mark.parametrize(
    ("section", "function"),
    [
        (schema.NUTS, jg.sample_nuts),
        (schema.SGMCMC, jg.sample_sgmcmc),
        (schema.VI, jg.fit_vi),
        (schema.Ensemble, jg.fit_ensemble),
    ],
)
def test_configs_and_functions_have_the_same_defaults(section, function):
    parameters = inspect.signature(function).parameters
    shared = {name: field.default for name, field in section.model_fields.items() if name in parameters}
    assert len(shared) >= 4
    assert shared == {name: parameters[name].default for name in shared}


@pytest.mark.parametrize(
    ("code", "heavy"),
    [
        ("main(['--help'])", "jax numpy"),
        ("main(['run', 'mushroom_adult', '--dry-run'])", "jax pandas"),
        ("import jgprior as jg; jg.jensen_gap, jg.JensenGap", "numpyro optax pandas matplotlib"),
    ],
)
def test_light_paths_load_nothing_heavy(tmp_path, code, heavy):
    script = f"import atexit, sys; from jgprior.cli import main; atexit.register(lambda: print(*sys.modules)); {code}"
    printed = subprocess.run(
        [sys.executable, "-c", script], capture_output=True, text=True, check=True, cwd=tmp_path
    ).stdout
    assert not set(heavy.split()) & set(printed.splitlines()[-1].split())
    assert "--dry-run" not in code or len(printed.splitlines()) == 601
