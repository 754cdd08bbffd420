import jax.numpy as jnp
import numpy as np
import pytest
from problems import logistic_loss, logistic_rows
from scipy import special

import jgprior as jg
from jgprior.inference.selection import _reference_folds
from jgprior.runner import config
from jgprior.runner.recipes.problem import make_batches, make_problem

ROWS = logistic_rows(0, 40)
MODEL = jg.models.Logistic(2, intercept=False)
TEACHER = {"weight": jnp.array([[3.0, 0.0], [-1.0, 0.0]])}


def test_perturbed_rows_keep_their_labels_and_their_folds(key):
    x, y = reference = jg.models.perturbed_reference(key, ROWS, np.array([0.1, 2.0]), copies=50)
    np.testing.assert_allclose((x - np.tile(ROWS[0], (50, 1))).std(0), [0.1, 2.0], rtol=0.05)
    np.testing.assert_array_equal(y, np.tile(ROWS[1], 50))
    folds, data = np.arange(40) % 3, jg.Posterior(logistic_loss, jg.priors.Flat(), ROWS).data
    np.testing.assert_array_equal(_reference_folds(data, reference, folds), np.tile(folds, 50))
    with pytest.raises(jg.InputError, match="from `data` itself"):
        jg.cross_validate(key, logistic_loss, jg.priors.Flat(), logistic_rows(1, 40), jnp.zeros(2), reference=reference)


def test_a_teachers_labels_follow_its_model_average(key):
    _, y = reference = jg.models.teacher_reference(key, MODEL, TEACHER, jnp.ones((20_000, 2)))
    assert y.mean() == pytest.approx(special.expit([3, -1]).mean(), abs=0.012)
    with pytest.raises(jg.InputError, match="has seen the validation rows"):
        jg.cross_validate(key, MODEL.loss, jg.priors.Flat(), ROWS, MODEL.init(), reference=reference)


def test_a_bound_on_a_reference_made_from_the_data_is_only_an_objective(key):
    def kind(reference):
        posterior = jg.Posterior.with_jensen_gap(MODEL.loss, jg.priors.Discrete(TEACHER), ROWS, reference)
        return jg.bounds.high_probability_bound(key, posterior).kind

    x = logistic_rows(1, 40)[0]
    assert kind(jg.models.perturbed_reference(key, ROWS, 0.1, copies=1)) == "objective"
    assert kind(jg.models.teacher_reference(key, MODEL, TEACHER, x)) == "objective"
    assert kind(jg.models.teacher_reference(key, MODEL, TEACHER, x, saw_data=False)) == "estimate"


def test_in_configs():
    def problem(reference, **more):
        data, prior = {"name": "iris", "n": 30, "pool": 60}, {"name": "jensen_gap", "reference": reference}
        settings = config.build({"name": "c", "data": data, "prior": prior, **more}).trials[0].settings
        return make_problem(settings, batches := make_batches(settings)), batches

    training = np.arange(30) % 3 != 0
    weights = problem("perturbed")[0].prior(1.0, 1.0, training).regularizer.rows.weights
    np.testing.assert_array_equal(weights, np.tile(training, 4))
    taught, batches = problem("teacher")
    np.testing.assert_allclose(taught.reference[0], batches.pool[0])
    assert np.mean(taught.reference[1] == batches.pool[1]) > 0.8
    with pytest.raises(jg.InputError, match="validation rows too"):
        problem("teacher", select={"strength": [1]})
