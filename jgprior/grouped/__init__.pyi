from .convergence import Convergence as Convergence
from .evidence import log_evidence as log_evidence
from .fitting import fit as fit
from .hyperprior import Hyperprior as Hyperprior
from .model import NoiseLevels as NoiseLevels
from .model import Population as Population
from .rows import Rows as Rows
