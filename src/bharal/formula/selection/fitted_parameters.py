"""The parameters of a fitted expression: their values, standard errors and significant digits."""

import math
from collections.abc import Sequence
from functools import cached_property

import numpy as np
from numpy.typing import NDArray

from bharal.data.table import Floats
from bharal.expression import tree as trees
from bharal.expression.tree import Expression, Parameter, ParameterKind
from bharal.formula.config import SelectionConfig
from bharal.formula.scoring.description_length import FitResult
from bharal.inference import rounding
from bharal.inference.covariance import BlockCovariance, SparseJacobian
from bharal.inference.program import EXPONENT, ParameterRole
from bharal.models.formula.estimates import MAX_ANCHOR_COUNT, Constant, Estimates, Snap
from bharal.runtime.kernels.jit import Record


class FittedParameters:
    """The parameters of `expression`, whose program `fitted` has fitted without restructuring."""

    def __init__(self, expression: Expression, fitted: FitResult) -> None:
        self.expression, self.fitted = expression, fitted
        self._parameters = trees.list_parameters(expression)
        self._random_effects = fitted.parameters[fitted.score["parameter_count"] :]
        indices = fitted.nodes["parameter_index"].tolist()
        self._node_indices = {p.name: indices.index(i) for i, p in enumerate(self._parameters)}

    def _get_node(self, parameter: Parameter) -> Record:
        return self.fitted.nodes[self._node_indices[parameter.name]]

    def _get_level_indices(self, parameter: Parameter) -> NDArray[np.intp]:
        """Return the indices of the levels of `parameter` among the fit's unknowns."""
        effects = self._random_effects
        [effect] = effects[effects["node"] == self._node_indices[parameter.name]]
        levels = np.arange(int(self.fitted.data.level_counts[parameter.by]))
        return effect["start"] + effect["stride"] * levels

    def _compute_jacobian(self, parameter: Parameter) -> SparseJacobian:
        """Differentiate the value of `parameter`, at each level if it has any, by the unknowns."""
        fitted, node = self.fitted, self._get_node(parameter)
        scalar_count = fitted.score["parameter_count"]
        row_count = 1 if parameter.by is None else fitted.data.level_counts[parameter.by]
        indices, derivatives = np.zeros((row_count, 2), np.intp), np.zeros((row_count, 2))
        for i in np.flatnonzero(fitted.parameters["node"] == self._node_indices[parameter.name]):
            if i < scalar_count:
                indices[:, 1] = len(fitted.information.diagonal) - scalar_count + i
                derivatives[:, 1] = fitted.parameters[i]["step_scale"]
            else:
                indices[:, 0] = self._get_level_indices(parameter)
                derivatives[:, 0] = fitted.parameters[i]["step_scale"]
        if self.is_lognormal(parameter):
            derivatives[:, 0] *= node["values"][0]
            derivatives *= np.exp(fitted.compute_level_offsets(self._node_indices[parameter.name]))[
                :, None
            ]
        return SparseJacobian(indices, derivatives)

    def is_lognormal(self, parameter: Parameter) -> bool:
        """Return whether `parameter` has levels whose logarithms are normally distributed."""
        return parameter.by is not None and bool(self._get_node(parameter)["lognormal"])

    def is_fixed(self, parameter: Parameter) -> bool:
        """Return whether `parameter` was snapped, or is generated and equals 0, 1 or -1."""
        if parameter.by is not None:
            return False
        is_trivial = abs(self.get_unrounded(parameter).value) in (0, 1)
        is_snapped = bool(self._get_node(parameter)["roles"][0] < ParameterRole.FREE)
        return is_snapped or (is_trivial and parameter.kind == ParameterKind.GENERATED)

    def get_unrounded(self, parameter: Parameter) -> Parameter:
        """Return `parameter` with its fitted value and levels at full precision."""
        node = self._get_node(parameter)
        value = rounding.remove_rounding_error(float(node["values"][0]), node["op"] == EXPONENT)
        if parameter.by is None:
            return parameter._replace(value=value)
        levels = self.fitted.compute_level_values(self._node_indices[parameter.name])
        return parameter._replace(value=value, levels=levels)

    def round_expression(
        self, expression: Expression, snaps: Sequence[Snap], config: SelectionConfig
    ) -> Expression:
        """Return `expression` with its fixed parameters as literals, and the others rounded."""

        def convert(parameter: Parameter) -> Expression:
            if self.is_fixed(parameter):
                return self.get_unrounded(parameter).value
            is_named = parameter.kind == ParameterKind.NAMED
            min_digits = config.min_named_digits if is_named else config.min_digits
            return self._round_parameter(parameter, min_digits)

        converted = trees.replace_parameters(expression, convert)
        return rounding.simplify_snapped(converted, {abs(snap.value) for snap in snaps})

    @np.errstate(divide="ignore", invalid="ignore")
    def _round_parameter(self, parameter: Parameter, min_digits: int) -> Parameter:
        """Round to the fewest digits, at least `min_digits`, that leave the fit unchanged."""
        exact, tolerances = self.get_unrounded(parameter), self._compute_tolerances(parameter)
        if not exact.levels:
            value = rounding.round_to_tolerance(exact.value, tolerances.min(), min_digits)
            return exact._replace(value=value)
        values = [*exact.levels, exact.value]
        if self.is_lognormal(parameter):
            ratio = np.nanmin(tolerances / np.abs(exact.levels), initial=math.inf)
            values = [
                rounding.round_to_tolerance(x, ratio * abs(x), min_digits + 1) for x in values
            ]
        else:
            largest = max(map(abs, exact.levels)) or 1.0
            step = min(2 * tolerances.min(), largest * 10.0 ** (1 - min_digits)) or 1e-300
            values = [round(value, -math.floor(math.log10(step))) + 0.0 for value in values]
        return exact._replace(value=values[-1], levels=tuple(values[:-1]))

    def _compute_tolerances(self, parameter: Parameter) -> Floats:
        indices, derivatives = self._compute_jacobian(parameter)
        if not derivatives.any():
            return np.full(len(derivatives), math.inf)
        information, scales = self.fitted.information.diagonal[indices], np.abs(derivatives)
        counts = len(self._parameters), self.fitted.data.weight_sum
        tolerances = scales * rounding.compute_tolerances(information, *counts)
        return tolerances.min(axis=1, where=scales > 0, initial=math.inf)

    @cached_property
    def _covariance(self) -> BlockCovariance:
        covariance = BlockCovariance(self.fitted.information, *self.fitted.block_shape)
        for parameter in self._parameters:  # of two additive random effects, the first has the mean
            is_fixed = self._get_node(parameter)["roles"][0] == ParameterRole.FIXED
            if is_fixed and parameter.by is not None:
                covariance.fix_mean(self._compute_jacobian(parameter))
        return covariance

    @np.errstate(all="ignore")
    def compute_standard_error(self, parameter: Parameter) -> float:
        """Return the standard error of a `parameter` that has no levels."""
        variances = self._covariance.compute_variances(self._compute_jacobian(parameter))
        return math.sqrt(abs(variances[0]))

    @np.errstate(all="ignore")
    def build_estimates(
        self, printed: dict[str, Parameter], labels: Sequence[tuple[str, ...]], inflation: float
    ) -> Estimates:
        """Return the estimates of the `printed` parameters, which are keyed by internal name.

        `labels` has each feature's level names, and `inflation` multiplies the covariance.
        """
        parameters = [parameter for parameter in self._parameters if parameter.name in printed]
        if not parameters:
            return Estimates((), np.zeros((0, 0)), np.zeros(0, np.intp))
        names, values, unrounded, level_counts = [], [], [], []
        for parameter in parameters:
            rounded, exact = printed[parameter.name], self.get_unrounded(parameter)
            suffixes = [""] if rounded.by is None else [f"[{x}]" for x in labels[rounded.by]]
            names += [rounded.name + suffix for suffix in suffixes]
            values += [*(rounded.levels or [rounded.value])]
            unrounded += [*(exact.levels or [exact.value])]
            level_counts += [len(rounded.levels)] * len(suffixes)
        jacobians = map(self._compute_jacobian, parameters)
        jacobian = SparseJacobian(*map(np.vstack, zip(*jacobians, strict=True)))
        anchors = np.sort(np.argsort(level_counts, kind="stable")[:MAX_ANCHOR_COUNT])

        matrix = inflation * self._covariance.compute_covariances(jacobian, jacobian.take(anchors))
        errors = np.sqrt(np.abs(inflation * self._covariance.compute_variances(jacobian)))
        unidentified = self._covariance.find_unidentified(jacobian) | ~np.isfinite(errors)
        errors[unidentified] = np.nan
        matrix[unidentified[:, None] | unidentified[anchors]] = np.nan
        constants = tuple(map(Constant, names, values, errors.tolist(), strict=True))
        sds = {printed[p.name].name: float(self._get_node(p)["prior_sd"]) for p in parameters}
        prior_sds = {name: sd for name, sd in sds.items() if sd}
        by_name = dict(zip(names, unrounded, strict=True))
        return Estimates(constants, matrix, anchors, by_name, prior_sds=prior_sds)
