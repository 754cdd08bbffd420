"""Defaults that both a function and a config key have. They stand here because configs load no JAX."""

NUM_FOLDS = 5
NUM_AVERAGED = 1000
"""The draws of θ that a prediction averages over."""
DELTA = 0.05
MASS = 0.9
"""Of an interval."""


class MAP:
    max_steps = 5000


class Ensemble:
    num_members = 8


class VI:
    num_steps = 2000
    num_draws = 8
    learning_rate = 0.03


class NUTS:
    num_samples = 1000
    num_warmup = 500
    num_chains = 4
    target_accept = 0.8
    max_tree_depth = 10


class MCLMC:
    num_samples = 250
    num_warmup = 125
    num_chains = 4
    thinning = 32
    energy_error = 1e-3
    descent_steps = 2000


class SGMCMC:
    batch_size = 256
    num_samples = 1000
    num_warmup = 100
    num_chains = 4
    thinning = 10
    step_size = 0.1


class Annealing:
    num_runs = 16
    num_particles = 64
    num_moves = 3
    max_stages = 1000


class Certify:
    prior_fraction = 0.3
    test_fraction = 0.5
    floor = 1e-3
    num_steps = 300
    learning_rate = 0.03
    num_draws = 200_000


class Learn:
    task_rows = 10
    tilt_weights = (0.0, 0.3, 1.0)
    num_tasks = 64
    validation = 0.25
    num_steps = 1000
    learning_rate = 0.03


class LearnLastLayer(Learn):
    tilt_weights = (0.0,)  # type: ignore[assignment]
    num_steps = 2000
    learning_rate = 0.005


class LearnNewClasses(LearnLastLayer):
    tilt_weights = (1.0,)


class Trial:
    threshold = 0.95
    margin = 0.0
    better = "higher"
    power = 0.8
