"""Random monomials, factors and whole programs, appended to a `ProgramBuilder`.

Initial parameter values are scaled to suit one row of the data, the anchor row. The donors are the
nodes of the parent and its mate, from which inputs, monomials and factors may be reused.
"""

import math
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from bharal.data.table import Floats
from bharal.expression.primitives import Op
from bharal.formula.config import MapElitesConfig
from bharal.formula.scoring.structure_prior import NodeContext
from bharal.formula.search.map_elites import builder as build
from bharal.formula.search.map_elites.builder import EVOLVED, FIXED, ProgramBuilder, add, scale
from bharal.gep.evaluator import ARITY
from bharal.inference.program import ARGUMENT, EXP, LEAF, NO_INDEX, POW, NodeOrigin, Program
from bharal.runtime.kernels import rng as random
from bharal.runtime.kernels.jit import Record, jitable, to_int64
from bharal.runtime.kernels.rng import RandomState, draw_bernoulli, draw_integer, draw_normal

LOG, MAX, SIN, COS = map(to_int64, (Op.LOG, Op.MAX, Op.SIN, Op.COS))
FIRST_USER_OP = len(Op)  # the opcode of the first user-defined function

MUTATION_STATE = np.dtype(
    [
        ("anchor_row", np.int64),
        ("anchor_residual", np.float64),  # the target minus the parent's value, on the anchor row
        ("row_count", np.int64),  # rows on which the parent has been evaluated
        ("parent_node_count", np.int64),  # the parent's nodes come first in the builder
        ("donor_node_count", np.int64),  # the parent's and the mate's nodes
        ("basis_size", np.int64),  # see `score_test`; `NO_INDEX` until the basis is built
        ("arguments", np.int64, 64),  # scratch for `load_program`
    ]
)


class PrimitiveSet(NamedTuple):
    """What programs are built from. An element that is listed twice is drawn twice as often."""

    inputs: NDArray[np.int64]
    grouping_factors: NDArray[np.int64]  # categorical inputs, for random effects
    functions: NDArray[np.int64]  # opcodes
    function_mask: int  # a bit for each built-in opcode in `functions`
    sum_exponents: Floats
    dimensionless_groups: Floats  # exponents by input, simplest group first
    dimensions: NDArray[np.int64]  # an identifier by input, 0 if dimensionless; empty if unknown
    bodies: Program  # the user-defined functions and then any template, concatenated
    body_offsets: NDArray[np.int64]  # where each body starts, and where the last ends
    has_template: bool
    numeric_feature_count: int
    is_proportion: bool
    is_target_signed: bool  # whether the target takes both signs


class MutationContext(NamedTuple):
    """The buffers, data and random state that generators and mutations use."""

    builder: ProgramBuilder
    primitives: PrimitiveSet
    state: Record  # of type `MUTATION_STATE`
    columns: Floats
    input_statistics: NDArray[np.void]
    parent_values: Floats  # by node and row
    rng: RandomState
    config: MapElitesConfig  # packed by `pack_config`


@jitable
def draw_sign(rng: RandomState) -> float:
    """Return 1 or -1 with equal probability."""
    return 1.0 if draw_bernoulli(rng, 0.5) else -1.0


@jitable
def draw_choice(rng: RandomState, choices: NDArray[Any]) -> Any:
    """Return a uniformly random element of `choices`."""
    return choices[draw_integer(rng, len(choices))]


@jitable
def is_allowed(context: MutationContext, op: int) -> bool:
    """Return whether the function set includes `op`."""
    return bool(context.primitives.function_mask >> op & 1)


@jitable
def draw_input(context: MutationContext) -> int:
    """Return a column index: often one that a donor has nested, or to a fractional power."""
    rng, config, donor_count = context.rng, context.config, context.state.donor_node_count
    if donor_count and draw_bernoulli(rng, config.donor_input_probability):
        for _ in range(config.donor_input_attempts):
            node = context.builder.nodes[draw_integer(rng, donor_count)]
            if node.op == LEAF and node.origin == EVOLVED and node.slot_count > 1:
                slot = 1 + draw_integer(rng, node.slot_count - 1)
                if node.context != NodeContext.TOP or node.values[slot] % 1:
                    return node.inputs[slot]
    return draw_choice(rng, context.primitives.inputs)


@jitable
def draw_compatible_input(context: MutationContext, other: int) -> int:
    """Return a column index, preferably with the dimension of `other`, or none for `NO_INDEX`."""
    dimensions, column = context.primitives.dimensions, draw_input(context)
    if len(dimensions):
        expected = 0 if other == NO_INDEX else dimensions[other]
        for _ in range(context.config.compatible_input_attempts):
            if column != other and dimensions[column] == expected:
                break
            column = draw_input(context)
    return column


@jitable
def _draw_dimensionless_variable(context: MutationContext) -> int:
    return build.make_variable(context.builder, draw_compatible_input(context, NO_INDEX))


@jitable
def draw_monomial(context: MutationContext) -> int:
    """Append a leaf with coefficient 1: like a donor's, dimensionless, or of random inputs."""
    builder, rng, config = context.builder, context.rng, context.config
    groups, donor_count = context.primitives.dimensionless_groups, context.state.donor_node_count
    index = build.make_constant(builder, 1.0)
    leaf, donor = builder.nodes[index], builder.nodes[draw_integer(rng, donor_count)]
    if donor_count and donor.op == LEAF and donor.origin == EVOLVED:
        sign, divisor = 1.0 if draw_bernoulli(rng, config.donor_sign_probability) else -1.0, 0.0
        for slot in range(1, donor.slot_count):
            divisor = max(divisor, abs(donor.values[slot]))
        if not (draw_bernoulli(rng, config.donor_normalization_probability) or divisor < 1):
            divisor = 1.0
        for slot in range(1, donor.slot_count):
            exponent = sign * np.rint(donor.values[slot] / divisor)
            build.multiply_leaf(leaf, donor.inputs[slot], exponent, FIXED)
    elif len(groups) and draw_bernoulli(rng, config.dimensionless_group_probability):
        group = groups[int(len(groups) * random.draw_uniform(rng) ** 2)]
        for column in range(len(group)):
            if group[column]:
                build.multiply_leaf(leaf, column, group[column], FIXED)
    build.compact_leaf(leaf)
    while leaf.slot_count == 1:
        input_count = draw_choice(rng, config.monomial_input_counts[:])
        for _ in range(min(input_count, len(context.primitives.inputs))):
            column = draw_input(context)
            build.multiply_leaf(leaf, column, draw_choice(rng, config.input_exponents[:]), FIXED)
        build.compact_leaf(leaf)
    for slot in range(1, leaf.slot_count):
        has_zero = context.input_statistics[leaf.inputs[slot]].has_zero
        if has_zero and draw_bernoulli(rng, config.pole_avoidance_probability):
            leaf.values[slot] = abs(leaf.values[slot])
    return index


@jitable
def compute_magnitude(context: MutationContext, leaf: int, row: int) -> float:
    """Return the absolute monomial of `leaf` on `row`. A zero input counts as its typical size."""
    node, log_magnitude = context.builder.nodes[leaf], 0.0
    for slot in range(1, node.slot_count):
        magnitude = abs(context.columns[node.inputs[slot], row])
        mean_log = context.input_statistics[node.inputs[slot]].mean_log
        log_magnitude += node.values[slot] * (math.log(magnitude) if magnitude else mean_log)
    return math.exp(log_magnitude)


@jitable
def calibrate(context: MutationContext, leaf: int, value: float, snap_probability: float) -> int:
    """Set the coefficient of `leaf` so that it is about `value` on the anchor row. Return `leaf`.

    With `snap_probability`, a moderate coefficient is replaced by a simple one such as 1 or 2.
    """
    rng, config = context.rng, context.config
    coefficient = value / compute_magnitude(context, leaf, context.state.anchor_row)
    should_snap = draw_bernoulli(rng, snap_probability)
    if should_snap and abs(math.log(abs(coefficient))) < config.max_snapped_log_coefficient:
        coefficient = math.copysign(draw_choice(rng, config.simple_coefficients[:]), value)
    context.builder.nodes[leaf].values[0] = coefficient
    return leaf


@jitable
def draw_small_monomial(context: MutationContext) -> int:
    """Append a monomial of either sign whose magnitude is below 1 on every row."""
    leaf, rng, config, max_magnitude = draw_monomial(context), context.rng, context.config, 0.0
    for row in range(min(context.state.row_count, config.small_monomial_row_count)):
        max_magnitude = max(max_magnitude, compute_magnitude(context, leaf, row))
    sign = draw_sign(rng)
    peak = config.small_monomial_min + config.small_monomial_range * random.draw_uniform(rng)
    context.builder.nodes[leaf].values[0] = sign * peak / max_magnitude
    return leaf


@jitable
def draw_unit_monomial(context: MutationContext) -> int:
    """Append a positive monomial that is about 1 on the anchor row."""
    leaf, config = draw_monomial(context), context.config
    value = math.exp(config.unit_monomial_log_sd * draw_normal(context.rng))
    return calibrate(context, leaf, value, config.argument_snap_probability)


@jitable
def _draw_centered_variable(context: MutationContext) -> int:
    """Append `(x - m)/w`: m is near x on the anchor row, and w a signed fraction of x's range."""
    builder, rng, config, column = context.builder, context.rng, context.config, draw_input(context)
    extent = context.input_statistics[column].high - context.input_statistics[column].low
    width = draw_sign(rng) * extent
    width *= math.exp(config.curve_width_log_sd * draw_normal(rng) + config.curve_width_log_mean)
    anchor_value = context.columns[column, context.state.anchor_row]
    center = anchor_value + config.curve_center_sd * width * draw_normal(rng)
    variable = build.make_variable(builder, column)
    builder.nodes[variable].values[0] = 1 / width
    return add(builder, variable, build.make_constant(builder, -center / width))


@jitable
def apply_function(context: MutationContext, op: int, operand: int) -> int:
    """Append the function `op` of `operand`, with random values for any other arguments."""
    builder, offsets = context.builder, context.primitives.body_offsets
    if op < FIRST_USER_OP:
        second = operand
        if ARITY[op] != 1:
            second = build.make_constant(builder, math.exp(draw_normal(context.rng)))
        return build.make_call(builder, op, operand, second)
    body = context.primitives.bodies[offsets[op - FIRST_USER_OP] : offsets[op - FIRST_USER_OP + 1]]
    for index in range(len(body)):
        if body[index].op == ARGUMENT:
            context.state.arguments[body[index].left] = draw_unit_monomial(context)
    context.state.arguments[0] = operand
    return build.load_program(builder, body, context.state.arguments[:])


@jitable
def apply_random_function(context: MutationContext, operand: int) -> int:
    """Append a random function of `operand`."""
    return apply_function(context, draw_choice(context.rng, context.primitives.functions), operand)


@jitable
def _calibrate_angle(context: MutationContext, leaf: int, value: float) -> int:
    """Calibrate `leaf`. If its coefficient is then simple, there is no frequency to fit."""
    calibrate(context, leaf, value, context.config.angle_snap_probability)
    node = context.builder.nodes[leaf]
    if abs(node.values[0]) in (0.5, 1.0, 2.0):
        node.roles[0] = FIXED
    return leaf


@jitable
def _draw_argument(context: MutationContext, op: int) -> int:
    """Append an argument for `op`: an angle in the data's own units, or a value of order 1."""
    builder, rng, config = context.builder, context.rng, context.config
    if Op.SIN <= op <= Op.TAN:
        is_variable = draw_bernoulli(rng, config.variable_angle_probability)
        leaf = _draw_dimensionless_variable(context) if is_variable else draw_monomial(context)
        angle = _calibrate_angle(context, leaf, math.exp(config.angle_log_mean + draw_normal(rng)))
        if draw_bernoulli(rng, config.single_angle_probability):
            return angle
        second = _draw_dimensionless_variable(context)
        return add(builder, angle, _calibrate_angle(context, second, -1.0))
    if op in (Op.ASIN, Op.ACOS):
        return draw_small_monomial(context)
    if draw_bernoulli(rng, config.sum_argument_probability):
        snap_probability = config.sum_argument_snap_probability
        first = calibrate(context, _draw_dimensionless_variable(context), 1.0, snap_probability)
        sign = 1.0 if op == LOG else draw_sign(rng)
        second = calibrate(context, _draw_dimensionless_variable(context), sign, snap_probability)
        return add(builder, first, second)
    if op == LOG:
        if draw_bernoulli(rng, config.log1p_probability):
            return build.add_one(builder, draw_unit_monomial(context))
        return draw_unit_monomial(context)
    is_small = draw_bernoulli(rng, config.small_argument_probability)
    leaf = draw_small_monomial(context) if is_small else draw_unit_monomial(context)
    is_negative = draw_bernoulli(rng, config.negative_argument_probability)
    return scale(builder, leaf, -1.0 if is_negative else 1.0)


@jitable
def _draw_function_factor(context: MutationContext) -> int:
    op = draw_choice(context.rng, context.primitives.functions)
    call = apply_function(context, op, _draw_argument(context, op))
    exponent = draw_choice(context.rng, context.config.function_exponents[:])
    return call if op == EXP else build.make_power(context.builder, call, exponent)


@jitable
def _draw_periodic_factor(context: MutationContext) -> int:
    """Append a tangent, or a power of `w` or `1 + c*w`, where `w` is a sine or a cosine."""
    builder, rng, config = context.builder, context.rng, context.config
    op = SIN if draw_bernoulli(rng, config.sine_probability) else COS
    angle = _draw_argument(context, op)
    sinusoid = build.make_call(builder, op, angle, angle)
    if draw_bernoulli(rng, config.tangent_probability):
        cofunction = build.make_call(builder, SIN + COS - op, angle, angle)
        return build.multiply(builder, sinusoid, build.make_power(builder, cofunction, -1.0))
    if draw_bernoulli(rng, config.sinusoid_power_probability):
        return build.make_power(builder, sinusoid, draw_choice(rng, config.function_exponents[:]))
    if draw_bernoulli(rng, config.monomial_depth_probability):
        depth = draw_small_monomial(context)
    else:
        depth = build.make_constant(builder, config.modulation_depth * draw_sign(rng))
    modulation = build.add_one(builder, build.multiply(builder, depth, sinusoid))
    if draw_bernoulli(rng, config.plain_modulation_probability):
        return modulation
    return build.make_power(builder, modulation, draw_choice(rng, context.primitives.sum_exponents))


@jitable
def draw_curve(context: MutationContext) -> int:
    """Append a saturation, peak, sigmoid, hinge or other curve in one input, near the anchor."""
    builder, rng, thresholds = context.builder, context.rng, context.config.curve_thresholds
    z, quantile = _draw_centered_variable(context), random.draw_uniform(rng)
    if draw_bernoulli(rng, context.config.saturation_curve_probability):
        x = calibrate(context, build.make_variable(builder, draw_input(context)), 1.0, 0.0)
        return build.invert_one_plus(builder, build.make_power(builder, x, -1.0))
    if quantile < thresholds[0] and is_allowed(context, EXP):
        exponent = scale(builder, build.make_power(builder, z, 2.0), -1.0)
        return build.make_call(builder, EXP, exponent, exponent)
    if quantile < thresholds[1] and is_allowed(context, EXP):
        return build.invert_one_plus(builder, build.make_call(builder, EXP, z, z))
    if quantile < thresholds[2] and is_allowed(context, MAX):
        return build.make_call(builder, MAX, z, build.make_fixed(builder, 0.0))
    if quantile < thresholds[3] or not len(context.primitives.functions):
        return build.invert_one_plus(builder, build.make_power(builder, z, 2.0))
    return apply_random_function(context, z)


@jitable
def draw_factor(context: MutationContext) -> int:
    """Return a donor's factor, or append a curve, a function call or a power of `1 + u`."""
    builder, rng, config = context.builder, context.rng, context.config
    primitives, donor_count = context.primitives, context.state.donor_node_count
    donor, has_functions = draw_integer(rng, donor_count), len(primitives.functions) > 0
    is_factor = builder.nodes[donor].op >= POW and builder.nodes[donor].origin == EVOLVED
    if donor_count and is_factor and draw_bernoulli(rng, config.donor_factor_probability):
        return donor
    feature_count = primitives.numeric_feature_count
    if draw_bernoulli(rng, config.curve_factor_probability / math.sqrt(feature_count)):
        return draw_curve(context)
    has_sinusoids = is_allowed(context, COS) and is_allowed(context, SIN)
    if has_sinusoids and draw_bernoulli(rng, config.periodic_factor_probability):
        return _draw_periodic_factor(context)
    if has_functions and draw_bernoulli(rng, config.function_factor_probability):
        return _draw_function_factor(context)
    if has_functions and draw_bernoulli(rng, config.function_summand_probability):
        value = draw_sign(rng)
        value *= 1.0 if draw_bernoulli(rng, config.unit_coefficient_probability) else 0.5
        leaf = build.make_constant(builder, value)
        if draw_bernoulli(rng, config.monomial_coefficient_probability):
            leaf = draw_monomial(context)
            calibrate(context, leaf, value, config.argument_snap_probability)
        u = build.multiply(builder, leaf, _draw_function_factor(context))
    elif draw_bernoulli(rng, config.small_summand_probability):
        u = draw_small_monomial(context)
    else:
        u = draw_unit_monomial(context)
        is_positive = draw_bernoulli(rng, config.positive_summand_probability)
        u = scale(builder, u, 1.0 if is_positive else -1.0)
    base = build.add_one(builder, u)
    return build.make_power(builder, base, draw_choice(rng, primitives.sum_exponents))


@jitable
def create_random_individual(context: MutationContext, target: float) -> int:
    """Append a monomial, line or curve of about `target` on the anchor row, inside any template."""
    builder, rng, config = context.builder, context.rng, context.config
    primitives, value = context.primitives, target or 1.0
    has_inputs, grouping_factors = len(primitives.inputs) > 0, primitives.grouping_factors
    if primitives.has_template and draw_bernoulli(rng, config.initial_rescale_probability):
        value = _draw_parameter_value(context, value)
    root = build.make_constant(builder, value)
    if has_inputs and draw_bernoulli(rng, config.initial_monomial_probability):
        root = calibrate(context, draw_monomial(context), value, 0.0)
    elif has_inputs and draw_bernoulli(rng, config.initial_line_probability):
        x = build.make_variable(builder, draw_input(context))
        root = add(builder, root, calibrate(context, x, config.initial_slope_scale * value, 0.0))
    elif has_inputs and draw_bernoulli(rng, config.initial_factor_probability):
        root = build.multiply(builder, root, draw_factor(context))
    if len(grouping_factors) and draw_bernoulli(rng, config.initial_random_effect_probability):
        random_effect = build.make_constant(builder, 1.0)
        builder.nodes[random_effect].factor_index = draw_choice(rng, grouping_factors)
        root = build.multiply(builder, root, random_effect)
    if primitives.has_template:
        context.state.arguments[0] = root
        template = primitives.bodies[primitives.body_offsets[-2] :]
        return build.load_program(builder, template, context.state.arguments[:])
    can_be_logistic = primitives.is_proportion and is_allowed(context, EXP)
    if can_be_logistic and draw_bernoulli(rng, config.initial_logistic_probability):
        if has_inputs and draw_bernoulli(rng, config.centered_logistic_probability):
            root = _draw_centered_variable(context)
        return build.invert_one_plus(builder, build.make_call(builder, EXP, root, root))
    return root


@jitable
def resample_template_parameters(
    context: MutationContext, nodes: Program, target: float, probability: float
) -> None:
    """Redraw each template parameter in `nodes` with `probability`, and always if it is NaN."""
    for index in range(len(nodes)):
        node = nodes[index]
        if node.op >= 0 or node.origin != NodeOrigin.TEMPLATE or node.parameter_index < 0:
            continue
        if math.isnan(node.values[0]) or draw_bernoulli(context.rng, probability):
            if node.op == LEAF:
                value = _draw_parameter_value(context, target or 1.0)
            else:
                value = draw_normal(context.rng) + 1
            if not node.low < value < node.high:
                bound, width = node.low if node.low > -math.inf else node.high, node.high - node.low
                offset = math.copysign(value, 1.0 if bound == node.low else -1.0)
                value = bound + (offset % width if width < math.inf else offset)
            node.values[0], node.random_effect_sd = value, 0.0


@jitable
def _draw_parameter_value(context: MutationContext, target: float) -> float:
    """Return about 1 or `target`, multiplied or divided by some random input values."""
    rng, config, columns = context.rng, context.config, context.columns
    value = target if draw_bernoulli(rng, config.target_scale_probability) else 1.0
    while len(columns) and draw_bernoulli(rng, config.input_scale_probability):
        column = draw_integer(rng, len(columns))
        input_value = columns[column, draw_integer(rng, context.state.row_count)] or 1.0
        if context.input_statistics[column].size:
            is_product = draw_bernoulli(rng, config.input_product_probability)
            value = value * input_value if is_product else value / input_value
    if draw_bernoulli(rng, config.jitter_probability):
        value *= math.exp(config.jitter_log_sd * draw_normal(rng) + config.jitter_log_mean)
    return value if draw_bernoulli(rng, config.same_sign_probability) else -value
