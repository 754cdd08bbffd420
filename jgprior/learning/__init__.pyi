from .conflict import check_conflict as check_conflict
from .conflict import with_vague_component as with_vague_component
from .informative import informative_prior as informative_prior
from .informative import iterate_prior as iterate_prior
from .informative import optimal_prior as optimal_prior
from .objective import prior_objective as prior_objective
from .tasks import Tasks as Tasks
