"""The description length of a program in nats, and the entry points that fit and score one.

    temperature * (nll + validity_penalty) + parameter_cost + structure_cost

`nll` is the negative log-likelihood, `parameter_cost` is the Laplace term, and `structure_cost` is
the negative log prior. `temperature` is 1, except where a search flattens the likelihood.
"""

import math
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from bharal.data.table import Floats
from bharal.expression import tree as trees
from bharal.expression.tree import Expression
from bharal.formula.scoring import structure_prior
from bharal.formula.scoring.penalties import compute_validity_penalty
from bharal.formula.scoring.structure_prior import INFEASIBLE_COST, StructurePrior
from bharal.inference.deviance import standardize_residuals
from bharal.inference.estimation import compute_parameter_cost, estimate_parameters, initialize_fit
from bharal.inference.fit_data import Deviance, FitData, RowField
from bharal.inference.levenberg_marquardt import EnvelopeMatrix
from bharal.inference.program import NO_INDEX, ParameterRole, Program, decode_program
from bharal.inference.serial_correlation import TimeAxis
from bharal.inference.snapping import SnapCandidates, snap_parameters
from bharal.inference.workspace import FitContext, allocate_fit_workspace
from bharal.runtime.kernels.jit import Record, as_reference, jitable, kernel

NO_SNAP_CANDIDATES = SnapCandidates(np.zeros((2, 0)), np.zeros((2, 0)), 0.0)
SCORE = np.dtype(
    [
        ("description_length", np.float64),
        ("nll", np.float64),
        ("validity_penalty", np.float64),
        ("parameter_cost", np.float64),
        ("structure_cost", np.float64),
        ("is_singular", np.int64),
        ("size", np.int64),
        ("parameter_count", np.int64),
    ]
)


class FitSettings(NamedTuple):
    """The last arguments of `fit_program`."""

    snap_candidates: SnapCandidates = NO_SNAP_CANDIDATES
    max_steps: int = 30
    tolerance: float = 0.01

    def without_snapping(self) -> FitSettings:
        """Return a copy that snaps no parameter."""
        return self._replace(snap_candidates=NO_SNAP_CANDIDATES)


class ErrorDependence(NamedTuple):
    """The fitted dependence between the errors of different rows."""

    group_sd: float = 0.0  # of the groups' random effect
    is_group_sd_relative: bool = False  # whether that effect multiplies the formula
    time_axis: TimeAxis | None = None
    correlation: float = 0.0  # between neighbors on `time_axis`
    covariance_inflation: float = 1.0  # for a correlation that the information does not include


_INDEPENDENT = ErrorDependence()


@dataclass(frozen=True, eq=False)
class FitResult:
    """A fitted and scored program. Its row vectors omit the constraint rows."""

    nodes: Program
    data: FitData
    score: Record
    noise: Record
    predicted: Floats
    residuals: Floats  # standardized
    derivatives: Floats  # of the standardized predictions with respect to the predictions
    deviances: Floats  # which the dispersion does not divide
    parameters: NDArray[np.void]  # the free parameters, then the random effects
    effects: Floats  # each level's z-score
    information: EnvelopeMatrix  # the Fisher information of the levels, then the parameters
    gradient: Floats  # of the log-likelihood, by the same unknowns
    block_shape: tuple[int, int]  # the count and size of the diagonal blocks that it starts with
    dependence: ErrorDependence = _INDEPENDENT

    @property
    def variance_model(self) -> Record:
        """The selected `VARIANCE_MODEL` record."""
        return self.data.variance_models[self.noise["variance_model"]]

    @property
    def deviance(self) -> Deviance:
        """The kind of deviance of `variance_model`."""
        return Deviance(self.variance_model["deviance"])

    @property
    def is_exact(self) -> bool:
        """Whether the residuals are only floating-point error."""
        variance = np.mean(self.residuals**2) * self.noise["variance"]
        return bool(variance < self.variance_model["exact_variance"])

    @property
    def unexplained_fraction(self) -> float:
        """1 - R² on the standardized rows, which leave out the outliers."""
        weights = (self.derivatives / np.abs(self.derivatives).max()) ** 2
        signal = self.derivatives * (self.predicted - weights @ self.predicted / weights.sum())
        residual_sum = self.residuals @ self.residuals
        return float(np.nan_to_num(residual_sum / (residual_sum + signal @ signal)))

    def with_nll(self, nll: float) -> FitResult:
        """Return a copy whose score has the negative log-likelihood `nll`."""
        score = self.score.copy()
        score["description_length"] += nll - score["nll"]
        score["nll"] = nll
        return replace(self, score=score)

    def compute_level_offsets(self, node_index: int) -> Floats:
        """Return each level's offset from the mean of a random effect; in logs if lognormal."""
        random_effects = self.parameters[self.score["parameter_count"] :]
        [effect] = random_effects[random_effects["node"] == node_index]
        node = self.nodes[node_index]
        levels = np.arange(self.data.level_counts[node["factor_index"]])
        return node["random_effect_sd"] * self.effects[effect["start"] + effect["stride"] * levels]

    def compute_level_values(self, node_index: int) -> tuple[float, ...]:
        """Return the coefficient at each level, for the random effect at `node_index`."""
        node, offsets = self.nodes[node_index], self.compute_level_offsets(node_index)
        mean = node["values"][0]
        return (*(mean * np.exp(offsets) if node["lognormal"] else mean + offsets).tolist(),)

    def build_expression(self) -> Expression:
        """Return the fitted program as a tree, with the values of its levels."""
        is_random = (self.nodes["op"] < 0) & (self.nodes["factor_index"] != NO_INDEX)
        levels = {i: self.compute_level_values(i) for i in np.flatnonzero(is_random).tolist()}
        return decode_program(self.nodes, levels=levels)


def predict_rows(expression: Expression, data: FitData) -> Floats:
    """Return the prediction of `expression` for each observed row of `data`."""
    point_count = len(data.quadrature_weights)
    columns, codes = data.columns[:, :point_count], data.codes[:, :point_count]
    with np.errstate(all="ignore"):
        values = data.quadrature_weights * trees.evaluate(expression, columns, codes)
    totals = data.fields[RowField.OFFSET] + values.reshape(-1, data.fields.shape[1]).sum(axis=0)
    return totals[data.row_slice]


@jitable
def fit_parameters(
    fit: FitContext,
    candidates: SnapCandidates,
    temperature: float,
    max_steps: int,
    tolerance: float,
    should_snap: bool,
) -> float:
    """Fit a program in place, optionally snap it to `candidates`, and return its NLL in nats."""
    fit.workspace.status.nll = math.inf
    is_fitted = initialize_fit(fit) and estimate_parameters(fit, max_steps, tolerance) < math.inf
    if is_fitted and should_snap and candidates.coefficients.size:
        snap_parameters(fit, candidates, temperature)
        estimate_parameters(fit, max_steps, tolerance)
    return fit.workspace.status.nll


@jitable
def score_program(
    fit: FitContext, prior: StructurePrior, temperature: float, score: Record
) -> bool:
    """Write the `SCORE` record of a fitted program to `score`; return False if it is infeasible."""
    score.description_length, score.nll = math.inf, fit.workspace.status.nll
    if score.nll == math.inf:
        return False
    score.parameter_cost = compute_parameter_cost(fit, temperature)
    score.parameter_count = fit.workspace.status.parameter_count
    score.validity_penalty, score.is_singular = compute_validity_penalty(fit, prior)
    score.structure_cost = structure_prior.compute_structure_cost(fit.nodes, prior, fit.data.inputs)
    score.size = structure_prior.estimate_printed_size(fit.nodes, fit.data.inputs)
    is_feasible = max(score.structure_cost, score.validity_penalty) < INFEASIBLE_COST
    is_feasible &= score.parameter_count <= prior.max_parameter_count
    if is_feasible and score.parameter_cost < math.inf:
        data_cost = temperature * (score.nll + score.validity_penalty)
        score.description_length = data_cost + score.parameter_cost + score.structure_cost
    return score.description_length < math.inf


@kernel
def _fit_and_score(
    context: FitContext,
    candidates: SnapCandidates,
    prior: StructurePrior,
    options: tuple[int, float],
    score: Record,
) -> bool:
    fit = FitContext(context.nodes, as_reference(context.data), as_reference(context.workspace))
    max_steps, tolerance = options
    fit_parameters(fit, as_reference(candidates), 1.0, max_steps, tolerance, True)
    standardize_residuals(fit.data, fit.workspace.noise, fit.workspace.vectors)
    return score_program(fit, as_reference(prior), 1.0, score)


def fit_program(
    program: Program,
    data: FitData,
    prior: StructurePrior,
    initial_noise: Record | None = None,
    snap_candidates: SnapCandidates = NO_SNAP_CANDIDATES,
    max_steps: int = 30,
    tolerance: float = 0.01,
) -> FitResult | None:
    """Fit and score a copy of `program`; return None if the fit fails or is infeasible.

    The rows are independent. `tolerance` is the smallest useful gain, in nats.
    """
    nodes, leaves, row_count = program.copy(), program[program["op"] < 0], data.fields.shape[1]
    factors = leaves["factor_index"][leaves["factor_index"] != NO_INDEX]
    parameter_count = int((leaves["roles"] >= ParameterRole.FREE).sum()) + len(factors)
    level_count = int(data.level_counts[factors].sum())
    workspace = allocate_fit_workspace(len(nodes), parameter_count + 1, level_count, row_count)
    noise, status, system = workspace.noise, workspace.status, workspace.system
    if initial_noise is not None:
        for field in ("variance_model", "allow_outliers"):
            noise[field] = initial_noise[field]
    score, options = np.zeros(1, SCORE)[0], (max_steps, tolerance)
    fit = FitContext(nodes, data, workspace)
    if not _fit_and_score(fit, snap_candidates, prior, options, score):
        return None
    noise["allow_outliers"] = noise["outlier_count"] > 0
    predicted, residuals, derivatives, deviances = workspace.vectors[:, data.row_slice]
    parameters = workspace.parameters[: status["parameter_count"] + status["effect_count"]]
    information = EnvelopeMatrix(system.matrix, system.first_columns[: system.counts[1]])
    gradient = system.matrix[system.counts[1], : system.counts[1]].copy()
    block_shape, random_effects = (0, 1), parameters[status["parameter_count"] :]
    for widest in random_effects[random_effects["start"] == 0]:
        block_shape = data.level_counts[nodes[widest["node"]]["factor_index"]], widest["stride"]
    estimates = parameters, workspace.effects[0], information, gradient, block_shape
    return FitResult(
        nodes, data, score, noise, predicted, residuals, derivatives, deviances, *estimates
    )
