"""The keys of a config. This module loads neither JAX nor pandas."""

from collections.abc import Iterable
from typing import Annotated, Any, ClassVar, Literal, Self

import pydantic
from pydantic import Field, NonNegativeFloat, NonNegativeInt, PositiveFloat, PositiveInt

from jgprior import _catalog as catalog
from jgprior import _defaults as defaults
from jgprior.data.sources import NAMES
from jgprior.errors import suggest

Share = Annotated[float, Field(gt=0, lt=1)]
_ONE_WORD = r"^\S+$"
TABLE_PRIORS = ("auto", "wide")
Objective = Literal["bayes", "pac2", "pac2_tight"]


class Section(pydantic.BaseModel):
    model_config = pydantic.ConfigDict(
        extra="forbid", frozen=True, allow_inf_nan=False, use_attribute_docstrings=True, coerce_numbers_to_str=True
    )

    @pydantic.model_validator(mode="before")
    @classmethod
    def _known_keys(cls, given: Any) -> Any:
        if isinstance(given, str) and "name" in cls.model_fields:
            return {"name": given}
        for key in given if isinstance(given, dict) else ():
            if key not in cls.model_fields:
                raise ValueError(f"there is no key {key!r}. {suggest(str(key), cls.model_fields)}")
        return given


class Code(Section):
    """Something to call."""

    built_in: ClassVar[tuple[str, ...]] = ()
    name: str
    """A built-in name, `module:function` or `file.py:function`."""
    args: dict[str, Any] = {}
    """Keyword arguments for it."""

    @pydantic.model_validator(mode="after")
    def _known_name(self) -> Self:
        if not self._is_known():
            raise ValueError(
                f"{self.name!r} is not a built-in name, module:function or file.py:function. "
                f"{suggest(self.name, self.built_in) if self.built_in else ''}"
            )
        return self

    def _is_known(self) -> bool:
        return self.name in self.built_in or catalog.is_import_path(self.name)


class Read(Section):
    """How a table's file is laid out, where it cannot be worked out."""

    delimiter: str | None = Field(default=None, min_length=1, max_length=3)
    """One character, or `tab`."""
    decimal: Literal[".", ",", "point", "comma"] | None = None
    """The decimal mark."""
    encoding: str | None = None
    """Of the text, such as `utf-8` or `cp1250`."""
    header_row: NonNegativeInt | None = None
    """The line of the column names, from 1. With 0 there is none, and the columns are c1, c2, …"""
    sheet: str | None = None
    """Of an Excel workbook."""
    missing: list[str] | None = None
    """The texts that mean a missing value, beside an empty cell."""
    quotes: Literal["enclose", "text"] | None = None
    """`text`: a quotation mark is an ordinary character. `enclose`: quotes hold one cell, whatever is in them."""
    dates: Literal["dmy", "mdy", "ymd", "text"] | None = None
    """The order of day, month and year in a date such as 01/02/2024. `text` reads dates and durations as words."""


class Data(Code):
    """The rows, and how each seed splits them."""

    built_in = (*NAMES, *catalog.SIMULATORS)
    name: str
    """A built-in data set or simulator, an import path, or a table: CSV, TSV, Parquet, Excel or .npz."""
    files: list[str] = []
    """Further tables with the same columns. Each file is then one group."""
    target: str | None = None
    """The table's column to predict."""
    group: str | None = None
    """The column that says which task a row belongs to. No group is split between training and testing."""
    split_groups: bool = False
    """Split the rows of each group after all, so that the test rows come from the groups that were trained on."""
    by: list[str] = []
    """The columns that name each row's groups, for a model of all of them; `batch/cask` nests one in another."""
    types: dict[str, Literal["number", "category", "ignore"]] = {}
    """How to read a column, where the guess is wrong."""
    exposure: str | None = None
    """The column of each count's exposure."""
    trials: str | None = None
    """The column of the binomial's trials."""
    event: str | None = None
    """The column that is 1 where a time's event was seen, and 0 where it is censored."""
    stderr: str | None = None
    """The column of each estimate's known standard error."""
    weight: str | None = None
    """The column that says how many times each row counts."""
    levels: list[str] = []
    """The target's classes, from the lowest: for `ordinal`, or for a certificate."""
    standardise: bool | None = None
    """False gives a model a table's columns in their own units and order. By default they are standardised, unless a
    `prior.file` was learned otherwise."""
    read: Read = Read()
    n: PositiveInt | None = None
    """Training rows. The default is all that are left."""
    test: NonNegativeFloat = 0.2
    """Test rows: a count, or a share if below 1. A simulator draws 2,000 unless given a count."""
    validation: NonNegativeFloat = 0.0
    """Rows held out to score a fit as it trains, and to stop it: a count, or a share of all rows if below 1."""
    pool: NonNegativeInt = 0
    """Rows set aside for a prior's reference."""
    train_on_pool: bool = False
    """Add the pool to the training rows: the baseline that reads the same labels as a prior built on it."""

    @pydantic.field_validator("by", mode="before")
    @classmethod
    def _one_or_several(cls, given: Any) -> Any:
        return [given] if isinstance(given, str) else given

    @property
    def roles(self) -> dict[str, str]:
        columns = {role: getattr(self, role) for role in ("exposure", "trials", "event", "stderr", "weight")}
        return {role: name for role, name in columns.items() if name is not None}

    @property
    def is_table(self) -> bool:
        return not catalog.is_import_path(self.name) and any(mark in self.name for mark in "./\\")

    def _is_known(self) -> bool:
        return self.is_table or super()._is_known()


class Model(Code):
    """The function from inputs to outputs."""

    built_in = ("auto", *catalog.MODELS)
    name: str = "auto"
    """`auto` (by the target: logistic, softmax or linear), a built-in name, or an import path. A function that takes
    `key` is called for each seed, and for each member or chain."""


class Prior(Code):
    """The prior, which sits on a normal base."""

    built_in = (*catalog.PRIORS, *TABLE_PRIORS, "ml")
    name: str = "none"
    """A built-in name or an import path. `none` is the base alone. `auto` and `wide` are the estimators' priors,
    and `ml` is maximum likelihood under `data.by`."""
    strength: float = Field(default=1.0, ge=-1)
    """In the prior's own unit; for the priors that the theory sizes, 1 is the theory's value. With `jensen_gap` and
    `map` it may go down to −1, which gives a training objective for wrong labels."""
    reference: Literal["simulator", "pool", "held_out", "unlabelled", "teacher", "perturbed", "train"] = "train"
    """What stands in for the distribution of the data."""
    across_groups: bool = False
    """Take `jensen_gap` or `variance` across the mean losses of the data's groups. Each group then counts equally in
    the likelihood too, so a strength of 0 is balanced training."""
    lam: float | None = None
    """Across groups, J's own λ. It may be negative: −t with a strength of 1/t tends to the worst group's loss."""
    held_out: Share = 0.5
    """The share of the training rows that `reference: held_out` takes away."""
    noise: PositiveFloat = 0.1
    """The standard deviation of what `reference: perturbed` adds to the training inputs."""
    copies: PositiveInt = 4
    """Noisy copies of each row, for `reference: perturbed`."""
    base: Literal["normal", "informative", "learned"] = "normal"
    """`informative` (π_I) and `learned` (by the `learn` section) come from the simulator or the pool."""
    file: str | None = None
    """A prior file to use as the base. It brings its encoding, and with `none` its learned λ and tilt weight."""
    tilt_weight: NonNegativeFloat | None = None
    """The weight of J under the training rows, with a `file`. The default is the file's own."""
    vague: float = Field(default=0.0, ge=0, lt=1)
    """The weight of a vague component to add to a `file`, so that a fit can leave a prior that conflicts."""
    allow_code: bool = False
    """Import the curve that a `file` names."""
    base_scale: PositiveFloat = 10.0
    """The standard deviation of the normal base."""
    spare: list[str] = []
    """Parameters that keep the base alone, such as `bias` or `log_scale`."""


class Trained(Section):
    """The keys of a training script. With any but a bare `optimizer`, the fit keeps a history."""

    optimizer: str | dict[str, Any] | None = None
    """Any of Optax's, by name or as `{name: sgd, momentum: 0.9}`; or `file.py:function`, which is offered the schedule
    as `learning_rate`. The default is Adam; but with all rows in each step, Newton's method or L-BFGS."""
    schedule: str | dict[str, Any] | None = None
    """The learning rate's share of its peak: `cosine` (the default), `constant`, `linear`, `exponential`, or
    `{name: warmup_cosine, warmup_steps: 20}`; or `file.py:function`, which is offered `num_steps`."""
    epochs: PositiveInt | None = None
    """Passes through the shuffled rows, in place of a number of steps."""
    eval_every: PositiveInt | None = None
    """Steps between two rows of the history. The default is an epoch, or a fiftieth of the steps."""
    patience: PositiveInt | None = None
    """Stop after this many evaluations without a lower validation loss, and keep the best one's parameters."""

    @pydantic.field_validator("optimizer", "schedule")
    @classmethod
    def _named(cls, given: Any) -> Any:
        if isinstance(given, dict) and not isinstance(given.get("name"), str):
            raise ValueError("it needs a `name` beside its arguments, as in {name: sgd, momentum: 0.9}.")
        return given["name"] if isinstance(given, dict) and len(given) == 1 else given

    @pydantic.model_validator(mode="after")
    def _one_length(self) -> Self:
        fields = type(self).model_fields
        for name in {"max_steps", "num_steps"} & fields.keys():
            if self.epochs and getattr(self, name) != fields[name].default:
                raise ValueError(f"epochs and {name} both say how long to train. Keep one.")
        return self

    @property
    def has_training_keys(self) -> bool:
        is_bare = self.optimizer is None or (isinstance(self.optimizer, str) and ":" not in self.optimizer)
        return bool(self.schedule or self.epochs or self.eval_every or self.patience or not is_bare)


class MAP(Trained):
    """The mode."""

    name: Literal["map"] = "map"
    learning_rate: PositiveFloat = 0.01
    """The peak of the schedule."""
    max_steps: PositiveInt = defaults.MAP.max_steps
    """L-BFGS stops sooner once it has converged."""
    batch_size: PositiveInt | None = None
    """Rows per step, from the data and from any reference."""


class Ensemble(MAP):
    """Several modes, from different starts."""

    name: Literal["ensemble"]  # type: ignore[assignment]
    num_members: PositiveInt = defaults.Ensemble.num_members
    """Fits from different starts."""
    objective: Objective = "bayes"
    """`pac2` and `pac2_tight` train the members together, and reward their diversity."""


class Auto(Section):
    """The estimators' own methods, for a table under the prior `auto`, `wide` or a file."""

    name: Literal["auto"]


class Newton(Section):
    """The mode by Newton's method, which `map` also takes for a small linear model."""

    name: Literal["newton"]
    max_steps: PositiveInt = defaults.MAP.max_steps
    """It stops sooner once it has converged."""


class Laplace(Section):
    """A Gaussian at the mode."""

    name: Literal["laplace", "laplace_diagonal", "laplace_last_layer"]
    """The last is for a large network. Any network predicts through its linearisation."""
    max_steps: PositiveInt = defaults.MAP.max_steps
    """L-BFGS stops sooner once it has converged."""


class VI(Trained):
    """A variational Gaussian. With a training key, it starts from the model's `init` and not from the mode."""

    name: Literal["vi", "vi_full_rank"]
    num_steps: PositiveInt = defaults.VI.num_steps
    """Of Adam."""
    num_draws: PositiveInt = defaults.VI.num_draws
    """Draws of θ per step."""
    learning_rate: PositiveFloat = defaults.VI.learning_rate
    """The peak of the schedule."""
    batch_size: PositiveInt | None = None
    """Rows per step, from the data and from any reference."""
    objective: Objective = "bayes"
    """`pac2` and `pac2_tight` reward the diversity of the draws."""


class NUTS(Section):
    """The No-U-Turn sampler."""

    name: Literal["nuts"]
    num_samples: int = Field(default=defaults.NUTS.num_samples, ge=4)
    """Draws kept from each chain."""
    num_warmup: NonNegativeInt = defaults.NUTS.num_warmup
    """Draws discarded from each chain."""
    num_chains: PositiveInt = defaults.NUTS.num_chains
    """Independent chains."""
    target_accept: Share = defaults.NUTS.target_accept
    """Raise it if transitions diverge."""
    max_tree_depth: PositiveInt = defaults.NUTS.max_tree_depth
    """A draw takes at most 2 to this power of gradients."""
    whiten: bool = True
    """Sample in the coordinates of the Laplace fit."""


class MCLMC(Section):
    """Microcanonical Langevin dynamics: the sampler for networks."""

    name: Literal["mclmc"]
    num_samples: int = Field(default=defaults.MCLMC.num_samples, ge=4)
    """Draws kept from each chain."""
    num_warmup: NonNegativeInt = defaults.MCLMC.num_warmup
    """Draws discarded from each chain."""
    num_chains: PositiveInt = defaults.MCLMC.num_chains
    """Each starts from its own mode."""
    thinning: PositiveInt = defaults.MCLMC.thinning
    """Steps per draw."""
    energy_error: PositiveFloat = defaults.MCLMC.energy_error
    """The target for a step's squared energy error, per dimension. Lower is slower and less biased."""
    descent_steps: NonNegativeInt = defaults.MCLMC.descent_steps
    """Of Adam, by which each chain first finds a mode."""


class SGMCMC(Section):
    """Langevin dynamics on minibatches."""

    name: Literal["sgmcmc"]
    batch_size: PositiveInt = defaults.SGMCMC.batch_size
    """Rows per step, from the data and from any reference."""
    num_samples: int = Field(default=defaults.SGMCMC.num_samples, ge=4)
    """Draws kept from each chain."""
    num_warmup: NonNegativeInt = defaults.SGMCMC.num_warmup
    """Draws discarded from each chain."""
    num_chains: PositiveInt = defaults.SGMCMC.num_chains
    """Independent chains."""
    thinning: PositiveInt = defaults.SGMCMC.thinning
    """Steps per draw."""
    step_size: PositiveFloat = defaults.SGMCMC.step_size
    """In posterior standard deviations."""


Inference = MAP | NUTS | VI | SGMCMC | MCLMC | Ensemble | Laplace | Newton | Auto
METHODS = {name: method for method in Inference.__args__ for name in method.model_fields["name"].annotation.__args__}


def method_for(keys: Iterable[str]) -> str:
    """The first method that has all these keys, or failing that the most of them."""
    return max(METHODS, key=lambda name: len(METHODS[name].model_fields.keys() & set(keys)))


class Select(Section):
    """Choose the strength, and perhaps λ, from the training rows."""

    strength: list[NonNegativeFloat] = []
    """Candidates. Zero is always one of them."""
    lam: list[PositiveFloat] = []
    """Candidates for λ."""
    by: Literal["cross_validation", "marginal"] = "cross_validation"
    """How candidates are scored."""
    folds: int = Field(default=defaults.NUM_FOLDS, ge=2)
    """Of cross-validation."""
    average: bool = False
    """With `map`: average the candidates' fits by their validation likelihood, instead of keeping the best."""

    @pydantic.model_validator(mode="after")
    def _fixed_lam(self) -> Self:
        if self.by == "marginal" and self.lam:
            raise ValueError("the log-marginal cannot be compared across λ. Choose λ by cross_validation.")
        return self


class Annealing(Section):
    """The effort behind a log-marginal or a bound."""

    num_runs: int = Field(default=defaults.Annealing.num_runs, ge=2)
    """Independent runs, whose spread gives the error."""
    num_particles: int = Field(default=defaults.Annealing.num_particles, ge=2)
    """In each run."""
    num_moves: PositiveInt = defaults.Annealing.num_moves
    """Hamiltonian moves between two resamplings."""
    max_stages: PositiveInt = defaults.Annealing.max_stages
    """The most temperatures."""


class Certify(Section):
    """For `task: certify`."""

    method: Literal["pac_bayes", "hold_out"] = "pac_bayes"
    """`pac_bayes` trains a randomised predictor on its bound; `hold_out` tests an ordinary fit on rows set aside."""
    test_fraction: Share = defaults.Certify.test_fraction
    """For `hold_out`: the share of the rows that are set aside."""
    independent: bool = False
    """Vouch that rows are independent, although a column that repeats looks like an identifier."""
    loss: str = "error"
    """`error`, `log_loss`, or the import path of a loss in [0, 1]."""
    prior_fraction: Share = defaults.Certify.prior_fraction
    """The share of the training rows that the prior and the encoding are fitted to."""
    shape: Literal["isotropic", "cov_yx", "jensen_gap"] = "isotropic"
    """The prior's covariance."""
    scales: list[PositiveFloat] = []
    """The prior's spreads to try, all paid for. The default depends on the model."""
    base_scale: PositiveFloat | None = None
    """The L2 prior under which the prior's mean is fitted. A linear model's default is cross-validated."""
    floor: Share = defaults.Certify.floor
    """For `log_loss`: the least probability of any class."""
    num_steps: PositiveInt = defaults.Certify.num_steps
    """Of Adam."""
    learning_rate: PositiveFloat = defaults.Certify.learning_rate
    """Adam's first; it decays to zero."""
    num_draws: PositiveInt = defaults.Certify.num_draws
    """For the empirical risk, where that has no closed form."""
    reuse_rows: bool = False
    """Fit the prior to the certified rows themselves. The result is an `objective`, not a certificate."""


class Family(Code):
    """What is learned."""

    built_in = ("auto", *catalog.FAMILIES)
    name: str = "auto"
    """diagonal, low_rank, full, layerwise, mixture, or an import path that takes `loc`."""


FAMILY_KEYS = ("family", "inner", "num_tasks", "validation", "learning_rate", "learn_noise", "learn_lam")
"""Of `learn`: those that only the method `family` has."""


class Learn(Section):
    """For `task: learn` and `prior.base: learned`. `data.by` takes those from `flexible` to `spread_scale`."""

    method: Literal["family", "auto", "descent"] = "family"
    """`family` trains the family below, for any model. For a table, `auto` is `estimators.learn_prior`, and
    `descent` is the same with `num_steps` as a cap."""
    flexible: bool = False
    """Learn a mean, features and noise with a small network too."""
    varying: Literal["auto"] | list[str] | dict[str, list[str]] = "auto"
    """The columns whose slopes differ between groups; under `data.by`, they can be given by factor. `auto` is every one
    that varies within a group, or none if there are several factors."""
    time: str | None = None
    """The column along which a group's rows arrive. Each group then has a Gaussian process of its own."""
    time_origin: Literal["calendar", "first"] = "calendar"
    """`first` counts that time from each group's first row."""
    warp: Literal["auto"] | bool = "auto"
    """Whether a flexible prior learns a warp of a positive target. With `auto`, held-out groups decide."""
    curve: str | None = None
    """A mean of your own, as `file.py:function`. `varying` then names its parameters."""
    start: dict[str, float] = {}
    """A first value for each of the curve's parameters."""
    covariates: dict[str, list[str]] = {}
    """For some of those, the columns that describe a group and move that parameter's mean."""
    center_scale: PositiveFloat | None = None
    """Of the hyperprior on the groups' mean."""
    spread_scale: PositiveFloat | None = None
    """Of the hyperprior on the groups' spread."""
    family: Family = Family()
    """`auto` is full for a linear model of up to 40 parameters, diagonal past that, and layerwise otherwise."""
    task_rows: PositiveInt | None = None
    """The rows that a new task will have. The default is 10 for groups, else 50."""
    tilt_weight: NonNegativeFloat | Literal["search"] | None = None
    """w: 1 minimises the bound, 0 is empirical Bayes. With `search`, held-out tasks choose. That is the default of the
    method `family`; the others' is 0."""
    inner: Literal["auto", "conjugate", "laplace", "variational", "particles"] = "auto"
    """How each task's posterior is found."""
    num_tasks: PositiveInt = defaults.Learn.num_tasks
    """Data sets to draw from a pool or simulator."""
    validation: float = Field(default=defaults.Learn.validation, ge=0, le=0.9)
    """The share of tasks, or of the pool, that chooses w and when to stop."""
    num_steps: PositiveInt = defaults.Learn.num_steps
    """Of Adam. Under the method `descent`, also the most that the linear fit may take."""
    learning_rate: PositiveFloat = defaults.Learn.learning_rate
    """Adam's first; it decays to zero."""
    learn_noise: bool = False
    """Also learn the model's noise scale."""
    learn_lam: bool = False
    """Also learn λ. It needs a `tilt_weight` of 1."""
    vague: float = Field(default=0.0, ge=0, lt=1)
    """The weight of a vague component, which protects a task that conflicts with the prior."""

    @property
    def uses_estimators(self) -> bool:
        has_own_keys = self.flexible or self.varying != "auto" or self.center_scale or self.spread_scale
        has_time_keys = self.time or self.time_origin != "calendar" or self.warp != "auto"
        return self.method != "family" or bool(
            has_own_keys or has_time_keys or self.curve or self.start or self.covariates
        )


class Slurm(Section):
    """Submit the trials as a job array, through submitit."""

    partition: str | None = None
    """As for `sbatch`."""
    account: str | None = None
    """As for `sbatch`."""
    qos: str | None = Field(default=None, pattern=_ONE_WORD)
    """As for `sbatch`."""
    constraint: str | None = Field(default=None, pattern=_ONE_WORD)
    """As for `sbatch`: the features that a node must have."""
    gpu_type: str | None = Field(default=None, pattern=_ONE_WORD)
    """Such as `a100`. At least one is then asked for."""
    gpus: NonNegativeInt = 0
    """Per job. With `run.device: gpu`, at least one is asked for."""
    cpus: PositiveInt = 2
    """Per job."""
    memory_gb: PositiveFloat | None = None
    """Per job."""
    minutes: PositiveInt = 60
    """The time limit of each job."""
    setup: list[str] = []
    """Lines for bash that run before each attempt, such as `source .venv/bin/activate`."""
    trials_per_job: PositiveInt = 16
    """Sets the length of the array."""
    max_requeues: NonNegativeInt = 20
    """How often a job may run out of time. A pre-emption counts only in a job's last fifth or last ten minutes."""
    executor: Literal["slurm", "local"] = "slurm"
    """`local` runs the same jobs on this machine, as many at once as its CPUs or GPUs allow, and waits for them."""


class Plot(Section):
    """The main figure."""

    x: str | None = None
    """A key of the grid. The default is its first numeric one."""
    y: list[str] = []
    """Metrics. The default depends on the task."""
    log_y: bool = False
    """Draw the metrics on a logarithmic axis."""


class Run(Section):
    """How the work is done. Only `x64` and `matmul_precision` must stay the same when a run resumes."""

    device: Literal["auto", "cpu", "gpu", "tpu"] = "auto"
    """A device that is asked for and absent is an error."""
    x64: bool = True
    """Compute in float64."""
    matmul_precision: Literal["default", "high", "highest"] = "highest"
    """Of float32 products on accelerators; `default` is faster and less exact."""
    preallocate: bool = False
    """Let JAX reserve most of a GPU's memory at the start."""
    chunk_size: PositiveInt | None = None
    """Trials in one vmap. The default is what fits in `memory_gb`."""
    memory_gb: PositiveFloat | None = None
    """What one vmap of trials may use. The default is half of the accelerators' memory, or 2 on a CPU."""
    checkpoint_seconds: NonNegativeFloat = 60.0
    """The time between checkpoints."""
    compilation_cache: bool = True
    """Keep compiled programs in the user's cache folder."""


class Callback(Code):
    """A function that is called with each finished trial's record, which includes any `history`."""

    live: bool = False
    """Call it during training too, with the status `running` and the history's new rows."""


class Settings(Section):
    """Everything that decides one trial's result."""

    _imputes: bool = pydantic.PrivateAttr(default=True)
    task: Literal["fit", "bounds", "certify", "learn"] = "fit"
    """Fit and score a posterior; bound its loss; train a certified predictor; or learn a prior file."""
    seed: int = Field(default=0, ge=0, lt=2**31)
    """Chooses the split and every random key."""
    data: Data
    model: Model = Model()
    likelihood: Literal[
        "auto",
        "classes",
        "ordinal",
        "normal",
        "student_t",
        "poisson",
        "negative_binomial",
        "binomial",
        "weibull",
        "lognormal",
        "gamma",
    ] = "auto"
    """`auto` is the prior file's; else the first that takes a column named under `data`; else by the target."""
    prior: Prior = Prior()
    lam: NonNegativeFloat = 1.0
    """λ, the power of the likelihood, and the λ of the Jensen gap. With a `prior.file`, the default is the file's."""
    temperature: PositiveFloat = 1.0
    """Below 1, a cold posterior: prior and likelihood are sharpened together."""
    inference: Inference = MAP()
    """A method by name. Without one, a key such as `num_samples` selects the method that it belongs to."""
    select: Select = Select()
    draws: PositiveInt = defaults.NUM_AVERAGED
    """The most draws of θ that are averaged over and stored."""
    calibrate: bool = False
    """Stretch the draws to their sampling error, as `jg.calibrate` does. The units are the rows, or `data.group`."""
    log_marginal: bool = False
    """Also report the log-marginal, with the ELBO and Laplace values."""
    annealing: Annealing = Annealing()
    delta: Share = defaults.DELTA
    """The chance that a bound or certificate may fail."""
    choices: PositiveInt = 1
    """How many settings a bound may be picked from. A grid or arms over one data set raise it by themselves."""
    repeats: int | None = Field(default=None, ge=2)
    """For `bounds` and `certify` on a simulator: average over this many data sets, and count the failures."""
    certify: Certify = Certify()
    learn: Learn = Learn()
    metrics: list[Code] = []
    """Your own: functions of any of `model`, `thetas`, `test` and `train`."""

    @property
    def uses_estimators(self) -> bool:
        return self.task == "fit" and (
            self.inference.name == "auto" or self.prior.name in TABLE_PRIORS or bool(self.data.by)
        )

    @property
    def trains(self) -> bool:
        """Is the fit a training loop with a history?"""
        method = self.inference
        if isinstance(method, VI):
            return method.has_training_keys or method.optimizer is not None
        if not isinstance(method, MAP):
            return False
        return method.has_training_keys or bool(self.data.validation and (method.optimizer or method.batch_size))

    def _check_training(self) -> None:
        if self.task != "fit" or self.uses_estimators:
            self._refuse_if_set(["data.validation"], "unless the task is fit, under a prior other than auto or wide")
        if self.trains and self.uses_estimators:
            raise ValueError("the keys of a training loop need a prior other than auto or wide, such as l2.")
        if self.trains and (self.select.strength or self.select.lam):
            raise ValueError("`select` does not train with these keys. Use a grid, and compare its validation_loss.")
        if getattr(self.inference, "patience", None) and not self.data.validation:
            raise ValueError("inference.patience needs rows to judge by. Set data.validation, as in 0.15.")

    @pydantic.model_validator(mode="before")
    @classmethod
    def _fast_by_default(cls, given: Any) -> Any:
        prior = given.get("prior") if isinstance(given, dict) else None
        is_fast = isinstance(prior, dict) and prior.get("name") in TABLE_PRIORS
        return {"inference": "auto", **given} if is_fast else given

    def _refuse_if_set(self, keys: Iterable[str], where: str) -> None:
        for key in keys:
            *path, last = key.split(".")
            section = getattr(self, path[0]) if path else self
            if getattr(section, last) != type(section).model_fields[last].default:
                raise ValueError(f"{key} has no effect {where}. Remove it.")

    @pydantic.field_validator("inference", mode="before")
    @classmethod
    def _pick_method(cls, given: Any) -> Any:
        given = {"name": method_for(given), **given} if isinstance(given, dict) else given
        name = given["name"] if isinstance(given, dict) else getattr(given, "name", given)
        if not isinstance(name, str) or name not in METHODS:
            raise ValueError(f"there is no method {name!r}. {suggest(str(name), METHODS)}")
        return METHODS[name].model_validate(given)

    def _check_groups(self) -> None:
        prior, where = self.prior, "on a model of all groups (--by, data.by)"
        if self.task != "fit" or not self.data.is_table:
            raise ValueError("data.by (--by) is for fitting a table's file. A certificate or a prior takes data.group.")
        if prior.name not in ("none", "auto", "ml") or (prior.name == "ml" and prior.file):
            raise ValueError("under data.by (--by), the prior is the default, ml, or a file from learn-prior.")
        taken = ["flexible", "varying", "curve", "start", "covariates", "center_scale", "spread_scale"]
        taken += ["time", "time_origin", "warp"]
        unused = [f"learn.{key}" for key in Learn.model_fields if key not in taken]
        self._refuse_if_set([*unused, "data.group", *(["inference"] if self.inference.name != "auto" else [])], where)
        self._refuse_if_set([] if prior.file else ["lam", "prior.tilt_weight"], where)

    def _check_across_groups(self) -> None:
        prior, data = self.prior, self.data
        has_groups = bool(data.group or data.files) or not data.is_table
        if self.task != "fit" or self.uses_estimators or not has_groups:
            self._refuse_if_set(["data.split_groups"], "without data.group, or under the estimators' priors")
        if not prior.across_groups:
            self._refuse_if_set(["prior.lam"], "without prior.across_groups; the Jensen gap's λ is then `lam`")
            return
        if self.task != "fit" or prior.name not in ("jensen_gap", "variance") or prior.reference != "train":
            raise ValueError("prior.across_groups is for fitting under jensen_gap or variance, with reference: train.")
        if not has_groups:
            raise ValueError("prior.across_groups needs data.group, the column that names each row's group.")
        if prior.strength < 0:
            raise ValueError("across groups, prior.strength cannot be negative. For the worst group, negate prior.lam.")
        self._refuse_if_set(["data.train_on_pool"], "across groups")

    def _check_own_scales(self) -> None:
        learn, has_file = self.learn, bool(self.prior.file)
        is_learned_here = bool(self.data.by) or (self.task == "learn" and learn.uses_estimators)
        if learn.curve and not catalog.is_import_path(learn.curve):
            raise ValueError(f"learn.curve (--curve) must be file.py:function or module:function, not {learn.curve!r}.")
        if not is_learned_here:
            unused = ["learn.start", "learn.covariates", "learn.time", "learn.time_origin", "learn.warp"]
            unused += ["learn.curve"] if not has_file else []
            self._refuse_if_set(unused, "unless a population is learned, by learn-prior or with --by")
        if not has_file:
            self._refuse_if_set(["prior.allow_code"], "without a prior.file")
        if not has_file and (is_learned_here or self.uses_estimators or self.task == "certify"):
            self._refuse_if_set(["data.standardise"], "here, where the columns' scale is chosen for you")

    @pydantic.model_validator(mode="after")
    def _consistent(self) -> Self:
        prior, data = self.prior, self.data
        self._check_own_scales()
        self._check_across_groups()
        self._check_training()
        if data.by:
            self._check_groups()
        elif prior.name == "ml":
            raise ValueError("the prior ml is for a model of all groups. Name their column with --by (data.by).")
        reads = prior.reference if prior.name in catalog.PRIORS_WITH_REFERENCE else None
        if reads == "teacher" and self.select.by == "cross_validation" and (self.select.strength or self.select.lam):
            raise ValueError("the teacher is fitted to the validation rows too. Remove `select`, and use a grid.")
        is_objective = (reads, prior.name, self.task, self.inference.name) == ("train", "jensen_gap", "fit", "map")
        if prior.strength < 0 and (not is_objective or self.log_marginal):
            raise ValueError(
                "a negative prior.strength is a training objective, not a prior. It needs prior: jensen_gap on the "
                "training rows, and inference: map, with no bound or log-marginal."
            )
        if reads in ("pool", "unlabelled", "teacher") and not data.pool:
            raise ValueError(f"prior.reference is {prior.reference}, but data.pool is 0. Give the pool some rows.")
        if prior.name in catalog.PRIORS_WITH_LABELS and prior.reference == "unlabelled":
            raise ValueError(f"the prior {prior.name} reads labels. Use prior.reference: teacher to make some.")
        if data.is_table and data.target is None:
            raise ValueError("a table needs data.target, the column to predict.")
        if not data.is_table and (data.target or data.group or data.types or data.files or data.roles):
            raise ValueError(
                f"data.target, group, types, files and the other columns are for a table's file, which {data.name} is "
                "not."
            )
        if data.train_on_pool and not data.pool:
            raise ValueError("data.train_on_pool needs a data.pool.")
        if data.name in catalog.SIMULATORS and data.n is None:
            raise ValueError("a simulator needs data.n, the number of rows to draw.")
        if self.task != "fit":
            unused = ["inference", "select", "temperature", "calibrate", "log_marginal"]
            unused += ["prior.name", "prior.base", "data.train_on_pool"] if self.task != "bounds" else []
            unused += {"certify": ["lam"], "learn": ["prior.file"]}.get(self.task, [])
            self._refuse_if_set(unused, f"on the task {self.task}")
        if self.uses_estimators:
            if prior.name not in TABLE_PRIORS and not (prior.name == "none" and prior.file) and not data.by:
                raise ValueError("inference: auto needs the prior auto or wide, or a prior.file.")
            is_network = self.model.name == "mlp" and prior.name == "auto" and not (prior.file or data.by)
            unused = [
                *([] if is_network else ["model"]),
                "select",
                "temperature",
                "calibrate",
                "log_marginal",
                "metrics",
                "data.pool",
                "prior.strength",
            ]
            self._refuse_if_set(
                [*unused, "prior.base", "prior.base_scale", "prior.spare"], "under the estimators' priors"
            )
        if self.task == "learn" and self.learn.uses_estimators:
            unused = [f"learn.{key}" for key in FAMILY_KEYS]
            self._refuse_if_set([*unused, "model", "lam"], "unless learn.method is family")
        if self.task == "bounds" and (data.weight or prior.name in TABLE_PRIORS):
            raise ValueError("bounds need independent rows, with no weights, and a prior other than auto or wide.")
        if len(data.roles.keys() - {"weight"}) > 1:
            raise ValueError("a likelihood takes one of data.exposure, trials, event and stderr.")
        select = self.select
        if select.average and not (
            self.inference.name == "map" and select.by == "cross_validation" and (select.strength or select.lam)
        ):
            raise ValueError("select.average needs inference: map, and candidates to cross-validate.")
        if self.calibrate and self.inference.name in ("map", "newton", "ensemble"):
            raise ValueError("calibrate needs draws, and not modes. Use inference: nuts, mclmc, laplace, vi or sgmcmc.")
        if self.calibrate and data.group and data.train_on_pool:
            raise ValueError("calibrate by groups cannot be combined with data.train_on_pool.")
        if self.repeats and self.task not in ("bounds", "certify"):
            raise ValueError("repeats is for the tasks bounds and certify. Use a grid of seeds.")
        return self


class Study(Section):
    """What surrounds the trials."""

    name: str = Field(pattern=r"^[^/\\]*[^/\\.][^/\\]*$")
    """Names the default run folder, `runs/NAME`. The default is the config file's name."""
    description: str = ""
    """Shown in the report."""
    arms: dict[str, dict[str, Any]] = {}
    """Labelled variants to compare, each a set of overrides. The first is the baseline of paired differences."""
    grid: list[dict[str, Annotated[list[Any], Field(min_length=1)]]] = []
    """Values by dotted key; every combination runs in every arm. `0..9` is a range. A list of grids is their union."""
    plot: Plot = Plot()
    run: Run = Run()
    slurm: Slurm | None = None
    callbacks: list[Callback] = []
    prior_files: dict[str, tuple[float, float]] = {}
    """Filled in for you: the λ and the tilt weight that each `prior.file` held."""
