"""Whether a fit to groups arrived."""

import dataclasses
import warnings

from jgprior.errors import FitWarning

_GRAVE_BIAS = 0.5


@dataclasses.dataclass(frozen=True)
class Convergence:
    converged: bool
    num_steps: int
    gradient: float
    """Its length under the inverse Hessian: how many standard errors the optimum may still be away."""
    curvature: float
    """The Hessian's least eigenvalue, where about 1 is usual. Near 0, the rows leave some parameter open."""
    zero_variances: int
    """The directions in which the groups do not differ. That is an answer, and no failure."""
    failed_groups: tuple[int, ...]
    """Those where the search for the mode failed, numbered in the order of their labels."""
    num_nodes: int
    """Of the quadrature in each group. 1 is Laplace's approximation, or the exact value for normal noise."""
    bias: float
    """How many standard errors a finer quadrature would move a parameter; 0 if that is too little to matter."""
    has_mixed: bool = True
    """The draws of the population's parameters settled, if any were made."""
    overflowed: bool = False
    """A flexible prior's descent met a NaN or an infinity, and kept its best round before that."""

    def with_later_steps(self, *, has_mixed: bool, overflowed: bool) -> "Convergence":
        converged = self.converged and has_mixed and not overflowed
        return dataclasses.replace(self, converged=converged, has_mixed=has_mixed, overflowed=overflowed)

    def problems(self) -> list[str]:
        problems = []
        if self.failed_groups:
            problems.append(
                f"The fit did not converge: in {len(self.failed_groups)} group(s), the search for the group's own "
                "coefficients failed. Look for wild values, and check the likelihood."
            )
        elif not self.has_mixed:
            problems.append(
                "The fit did not converge: the draws of the groups' mean and sd had not settled, so the prior's "
                "width is rough. Let fewer slopes vary, or give a center_scale and a spread_scale."
            )
        elif self.overflowed:
            problems.append(
                "The flexible prior did not converge: its descent met a NaN or an infinity, and stopped there. Look "
                "for wild values, and check any network of your own."
            )
        elif not self.converged:
            problems.append(
                f"The fit did not converge in {self.num_steps} step(s): the optimum may be {self.gradient:.2g} "
                "standard errors away. Allow more steps, look for wild values, or let fewer slopes vary."
            )
        if self.bias > _GRAVE_BIAS:
            problems.append(
                f"The groups say too little for their evidence to be integrated well, which may bias the fit by "
                f"{self.bias:.2g} standard errors. Let fewer slopes vary, or drop a factor of very small groups."
            )
        return problems

    def report(self) -> None:
        for problem in self.problems():
            warnings.warn(problem, FitWarning, stacklevel=4)
