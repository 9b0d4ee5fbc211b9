"""The mutation operators of MAP-Elites, and the choice among them.

Each takes a node `u` of the parent and returns its replacement, or `NO_INDEX` if it does not apply.
It sets only the structure and initial values, which are then fitted. In the docstrings, `c` is a
constant, `m` a monomial and `f` a factor.
"""

import math

import numpy as np

from bharal.data.table import Floats
from bharal.formula.search.map_elites import builder as build
from bharal.formula.search.map_elites import generators, score_test
from bharal.formula.search.map_elites.builder import (
    EVOLVED,
    FIXED,
    ProgramBuilder,
    add,
    is_editable,
    make_call,
    make_constant,
    make_power,
    multiply,
    scale,
)
from bharal.formula.search.map_elites.generators import (
    COS,
    LOG,
    SIN,
    MutationContext,
    calibrate,
    draw_choice,
    draw_input,
    draw_sign,
    is_allowed,
)
from bharal.inference.program import ADD, EXP, EXPONENT, LEAF, MUL, NO_INDEX, POW, NodeOrigin
from bharal.inference.workspace import FitContext
from bharal.runtime.kernels import elementary
from bharal.runtime.kernels import rng as random
from bharal.runtime.kernels.jit import jitable, jitable_reduction, make_jump_table
from bharal.runtime.kernels.rng import draw_bernoulli, draw_integer, draw_normal


@jitable
def _get_anchor_value(context: MutationContext, u: int) -> float:
    """Return the value of `u` on the anchor row, or 1 if that is zero or not finite."""
    value = context.parent_values[u, context.state.anchor_row]
    return value if 0 < abs(value) < math.inf else 1.0


@jitable
def _copy_term(builder: ProgramBuilder, u: int) -> tuple[int, int]:
    """Return a copy of the leaf of term `u`, with a free coefficient, and the term's factors."""
    leaf, factors = build.split_term(builder, u)
    if leaf == NO_INDEX:
        return make_constant(builder, 1.0), factors
    leaf = build.copy_node(builder, builder.nodes[leaf])
    builder.nodes[leaf].roles[0], builder.nodes[leaf].is_new = build.FREE, True
    return leaf, factors


@jitable
def _join_term(builder: ProgramBuilder, leaf: int, factors: int) -> int:
    build.compact_leaf(builder.nodes[leaf])
    return leaf if factors == NO_INDEX else make_call(builder, MUL, leaf, factors)


@jitable
def _remove_input(context: MutationContext, leaf: int, slot: int) -> float:
    """Zero the exponent in `slot` and return it. `leaf` keeps its value on the anchor row."""
    node, row = context.builder.nodes[leaf], context.state.anchor_row
    old_magnitude = generators.compute_magnitude(context, leaf, row)
    exponent, node.values[slot] = node.values[slot], 0.0
    node.values[0] *= old_magnitude / generators.compute_magnitude(context, leaf, row)
    node.random_effect_sd = 0.0
    return exponent


@jitable
def toggle_random_effect(context: MutationContext, u: int) -> int:
    """Add or remove a random effect on a coefficient, an exponent or a new intercept."""
    builder, rng, config = context.builder, context.rng, context.config
    factor_index = draw_choice(rng, context.primitives.grouping_factors)
    leaf, factors = _copy_term(builder, u)
    node, effect = builder.nodes[leaf], make_constant(builder, 1.0)
    builder.nodes[effect].factor_index = factor_index
    if node.factor_index != NO_INDEX and draw_bernoulli(rng, config.effect_change_probability):
        is_removed = draw_bernoulli(rng, config.effect_removal_probability)
        node.factor_index, node.random_effect_sd = NO_INDEX if is_removed else factor_index, 0.0
        return _join_term(builder, leaf, factors)
    if node.slot_count > 1 and draw_bernoulli(rng, config.random_exponent_probability):
        slot = 1 + draw_integer(rng, node.slot_count - 1)
        base = build.make_variable(builder, node.inputs[slot])
        builder.nodes[effect].op, builder.nodes[effect].values[0] = EXPONENT, node.values[slot]
        builder.nodes[base].roles[0], node.values[slot] = FIXED, 0.0
        term = _join_term(builder, leaf, factors)
        return multiply(builder, term, make_call(builder, POW, base, effect))
    if draw_bernoulli(rng, config.random_intercept_probability):
        intercept = config.random_intercept_scale * _get_anchor_value(context, u)
        builder.nodes[effect].values[0] = intercept
        if node.factor_index == NO_INDEX or factors == NO_INDEX:
            return add(builder, u, effect)
        effect = scale(builder, effect, 1 / _get_anchor_value(context, factors))
        return multiply(builder, factors, add(builder, leaf, effect))
    return multiply(builder, u, effect)


@jitable
def add_curve(context: MutationContext, u: int) -> int:
    """Return `u*f` or `u + c*f` for a curve `f`. At the root, `c` is the anchor's residual."""
    builder, rng, config, state = context.builder, context.rng, context.config, context.state
    if draw_bernoulli(rng, config.curve_product_probability):
        return multiply(builder, scale(builder, u, 1.0), generators.draw_curve(context))
    value = state.anchor_residual if u == state.parent_node_count - 1 else 0.0
    value = value or config.new_term_scale * draw_sign(rng) * _get_anchor_value(context, u)
    return add(builder, u, scale(builder, generators.draw_curve(context), value))


@jitable
def add_term(context: MutationContext, u: int) -> int:
    """Return `u` plus `c`, `m`, `c*f` or `m*f`. At the root, that cancels the anchor's residual."""
    builder, rng, config, state = context.builder, context.rng, context.config, context.state
    value = draw_sign(rng) * _get_anchor_value(context, u)
    is_large = draw_bernoulli(rng, config.large_term_probability)
    value *= config.new_term_scale if is_large else config.small_term_scale
    has_residual = u == state.parent_node_count - 1 and state.anchor_residual != 0
    if has_residual and draw_bernoulli(rng, config.residual_term_probability):
        value = state.anchor_residual
    if draw_bernoulli(rng, config.constant_term_probability):
        value = draw_sign(rng) if draw_bernoulli(rng, config.unit_term_probability) else value
        return add(builder, u, make_constant(builder, value))
    if draw_bernoulli(rng, config.factor_term_probability):
        if draw_bernoulli(rng, config.constant_leaf_probability):
            leaf = make_constant(builder, value)
        else:
            leaf = generators.draw_monomial(context)
            calibrate(context, leaf, value, config.term_snap_probability)
        return add(builder, u, multiply(builder, leaf, generators.draw_factor(context)))
    last_term = builder.nodes[u].right if is_editable(builder, u, ADD) else u
    sibling = build.split_term(builder, last_term)[0]
    if sibling != NO_INDEX and draw_bernoulli(rng, config.sibling_term_probability):
        term = multiply(builder, generators.draw_small_monomial(context), sibling)
        builder.nodes[term].factor_index = NO_INDEX
        return add(builder, u, term)
    if draw_bernoulli(rng, config.linear_term_probability):
        leaf = build.make_variable(builder, draw_input(context))
    else:
        leaf = generators.draw_monomial(context)
    return add(builder, u, calibrate(context, leaf, value, config.term_snap_probability))


@jitable
def add_rescaled_term(context: MutationContext, u: int) -> int:
    """Return `u` plus a copy with its inner coefficients rescaled, as in a sum of exponentials."""
    builder, rng, config = context.builder, context.rng, context.config
    if not is_editable(builder, u, MUL):
        return NO_INDEX
    start = builder.node_count[0]
    clone = build.load_program(builder, builder.nodes[: u + 1], context.state.arguments[:])
    sign = draw_sign(rng)
    ratio = math.exp(sign * (config.rescale_log_mean + config.rescale_log_sd * draw_normal(rng)))
    for index in range(start, clone):
        node, is_outer = builder.nodes[index], index == builder.nodes[clone].left
        if is_editable(builder, index, LEAF) and node.slot_count > 1 and not is_outer:
            node.values[0], node.random_effect_sd = node.values[0] * ratio, 0.0
    return add(builder, u, scale(builder, clone, config.new_term_scale * draw_sign(rng)))


@jitable
def add_mirrored_term(context: MutationContext, u: int) -> int:
    """Return `u` plus a copy with one or two pairs of inputs swapped, as in `x**2 + y**2`."""
    builder, rng, config = context.builder, context.rng, context.config
    start = builder.node_count[0]
    clone = build.load_program(builder, builder.nodes[: u + 1], context.state.arguments[:])
    for _ in range(1 + draw_bernoulli(rng, config.second_swap_probability)):
        x = draw_input(context)
        y = generators.draw_compatible_input(context, x)
        for index in range(start, clone + 1):
            node = builder.nodes[index]
            for slot in range(1, node.slot_count if is_editable(builder, index, LEAF) else 0):
                if node.inputs[slot] in (x, y):
                    node.inputs[slot], node.is_new = x + y - node.inputs[slot], True
    is_symmetric = draw_bernoulli(rng, config.symmetric_term_probability)
    coefficient = 1.0 if is_symmetric else config.new_term_scale * draw_sign(rng)
    return add(builder, u, scale(builder, clone, coefficient))


@jitable
def _attach_factor(context: MutationContext, leaf: int, factors: int) -> int:
    """Return `leaf*factors*f`. The inputs of `f` may leave `leaf`, where they approximated `f`."""
    builder, start = context.builder, context.builder.node_count[0]
    new_factor, leaf_node = generators.draw_factor(context), builder.nodes[leaf]
    if draw_bernoulli(context.rng, context.config.input_transfer_probability):
        for index in range(start, builder.node_count[0]):
            for new_slot in range(1, builder.nodes[index].slot_count):
                for slot in range(1, leaf_node.slot_count):
                    if leaf_node.inputs[slot] == builder.nodes[index].inputs[new_slot]:
                        _remove_input(context, leaf, slot)
    return multiply(builder, _join_term(builder, leaf, factors), new_factor)


@jitable
def multiply_by_factor(context: MutationContext, u: int) -> int:
    """Return `u*f`."""
    leaf, factors = _copy_term(context.builder, u)
    return _attach_factor(context, leaf, factors)


@jitable
def replace_factors(context: MutationContext, u: int) -> int:
    """Return the leaf of term `u` times a new factor, in place of all its old ones."""
    return _attach_factor(context, _copy_term(context.builder, u)[0], NO_INDEX)


@jitable
def wrap_variable_in_function(context: MutationContext, u: int) -> int:
    """Replace a monomial `z` in term `u` by a function like it near 0, such as `1 - exp(-z)`."""
    builder, rng, config = context.builder, context.rng, context.config
    leaf, factors = _copy_term(builder, u)
    node, functions = builder.nodes[leaf], context.primitives.functions
    if node.slot_count == 1:
        return NO_INDEX
    slot = 1 + draw_integer(rng, node.slot_count - 1)
    z, exponent = generators.draw_unit_monomial(context), 1.0
    if not draw_bernoulli(rng, config.wrap_unit_exponent_probability):
        exponent = draw_choice(rng, context.primitives.sum_exponents)
    if draw_bernoulli(rng, config.wrap_single_input_probability):
        z = build.make_variable(builder, node.inputs[slot])
        calibrate(context, z, 1.0, config.argument_snap_probability)
        exponent = np.rint(_remove_input(context, leaf, slot)) or 1.0
    else:
        leaf = multiply(builder, leaf, make_power(builder, z, -np.rint(exponent)))
    op = draw_choice(rng, functions) if len(functions) else NO_INDEX
    if op == NO_INDEX or draw_bernoulli(rng, config.wrap_saturation_probability):
        wrapped = build.invert_one_plus(builder, make_power(builder, z, -1.0))
    elif op == EXP:
        sign = draw_sign(rng)
        z = scale(builder, z, sign)
        negated = scale(builder, make_call(builder, EXP, z, z), -1.0)
        wrapped = scale(builder, build.add_one(builder, negated), -sign)
    else:
        z = build.add_one(builder, z) if op == LOG else z
        wrapped = generators.apply_function(context, op, z)
    term = _join_term(builder, leaf, factors)
    return multiply(builder, term, make_power(builder, wrapped, exponent))


@jitable
def combine_variable_pair(context: MutationContext, u: int) -> int:
    """Bring `x + c`, `x - y` or `x**2 + y**2` into term `u` in place of `x`, or into a new term."""
    builder, rng, config = context.builder, context.rng, context.config
    leaf, factors = _copy_term(builder, u)
    primitives, node, x = context.primitives, builder.nodes[leaf], draw_input(context)
    y = generators.draw_compatible_input(context, x)
    if node.slot_count > 1 and draw_bernoulli(rng, config.pair_term_input_probability):
        x = node.inputs[1 + draw_integer(rng, node.slot_count - 1)]
        y = generators.draw_compatible_input(context, x) if len(primitives.dimensions) else y
    degree = 1.0 if draw_bernoulli(rng, config.pair_linear_probability) else 2.0
    exponent, sign = draw_choice(rng, primitives.sum_exponents), draw_sign(rng)
    magnitude = abs(context.columns[x, context.state.anchor_row]) or 1.0
    second = make_power(builder, build.make_variable(builder, y), degree)
    if x == y or draw_bernoulli(rng, config.pair_offset_probability):
        offset = magnitude * math.exp(draw_normal(rng) + config.pair_offset_log_mean)
        y, second = x, make_constant(builder, offset**degree)
        if draw_bernoulli(rng, config.pair_unit_offset_probability):
            second = make_constant(builder, 1.0)
    first = make_power(builder, build.make_variable(builder, x), degree)
    pair, value = add(builder, first, scale(builder, second, sign)), _get_anchor_value(context, u)
    if len(primitives.functions) and draw_bernoulli(rng, config.pair_function_probability):
        call = generators.apply_random_function(context, pair)
        if draw_bernoulli(rng, config.pair_function_term_probability):
            return add(builder, u, scale(builder, call, config.new_term_scale * value))
        return multiply(builder, _join_term(builder, leaf, factors), call)
    if draw_bernoulli(rng, config.pair_quadratic_term_probability):
        term = scale(builder, make_power(builder, pair, 2.0 / degree), 1.0)
        if not draw_bernoulli(rng, config.pair_unscaled_term_probability):
            term = scale(builder, term, value / magnitude**2)
        return add(builder, u, term)
    for slot in range(1, node.slot_count):
        if node.inputs[slot] in (x, y):
            old_exponent = _remove_input(context, leaf, slot) / degree
            if draw_bernoulli(rng, config.pair_old_exponent_probability):
                exponent = np.rint(2 * old_exponent) / 2 or exponent
    exponent = 2.0 if draw_bernoulli(rng, config.pair_square_probability) else exponent
    factor = scale(builder, make_power(builder, pair, exponent), magnitude ** (-degree * exponent))
    return multiply(builder, _join_term(builder, leaf, factors), factor)


@jitable
def _take_root(builder: ProgramBuilder, u: int, exponent: float) -> int:
    """Return a term that approximates `u` when raised to `exponent`."""
    leaf, factors = _copy_term(builder, u)
    node = builder.nodes[leaf]
    node.values[0] = math.copysign(abs(node.values[0]) ** (1 / exponent), node.values[0])
    for slot in range(1, node.slot_count):
        node.values[slot] = np.rint(2 * node.values[slot] / exponent) / 2
    node.random_effect_sd = 0.0
    factors = NO_INDEX if factors == NO_INDEX else make_power(builder, factors, 1 / exponent)
    return _join_term(builder, leaf, factors)


@jitable
def wrap_subtree(context: MutationContext, u: int) -> int:
    """Return a function of `u`, or a power of a sum, with about the same values as `u`."""
    builder, rng, config = context.builder, context.rng, context.config
    if len(context.primitives.functions) and draw_bernoulli(rng, config.wrap_function_probability):
        peak = 0.0
        for row in range(context.state.row_count):
            peak = max(peak, abs(context.parent_values[u, row]))
        is_moderate = config.moderate_range[0] < peak < config.moderate_range[1]
        is_unscaled = is_moderate and draw_bernoulli(rng, config.wrap_unscaled_probability)
        coefficient = 1.0 if is_unscaled else peak
        operand = scale(builder, u, 1.0 if peak < coefficient else config.wrap_operand_peak / peak)
        return scale(builder, generators.apply_random_function(context, operand), coefficient)
    exponent = draw_choice(rng, context.primitives.sum_exponents)
    if is_editable(builder, u, ADD) and draw_bernoulli(rng, config.wrap_termwise_probability):
        first = _take_root(builder, builder.nodes[u].left, exponent)
        second = _take_root(builder, builder.nodes[u].right, exponent)
    else:
        first, second = _take_root(builder, u, exponent), generators.draw_monomial(context)
        value = config.new_term_scale * abs(_get_anchor_value(context, u)) ** (1 / exponent)
        calibrate(context, second, value, config.term_snap_probability)
    return scale(builder, make_power(builder, add(builder, first, second), exponent), 1.0)


@jitable
def prune_subtree(context: MutationContext, u: int) -> int:
    """Return one operand of `u`, or a constant with its value on the anchor row."""
    builder, rng, config = context.builder, context.rng, context.config
    node, value = builder.nodes[u], _get_anchor_value(context, u)
    is_atomic = node.op < 0 or node.origin != EVOLVED
    if is_atomic or draw_bernoulli(rng, config.prune_to_constant_probability):
        return make_constant(builder, value)
    operand = node.right if node.op in (ADD, MUL) and draw_bernoulli(rng, 0.5) else node.left
    if node.op == ADD:
        return operand
    return scale(builder, operand, value / _get_anchor_value(context, operand))


@jitable
def _draw_similar_factor(context: MutationContext, factor: int) -> int:
    """Return `exp(v)`, `(1 + v/p)**p` or a function of `v` that is like `factor` for small `v`."""
    builder, rng, config = context.builder, context.rng, context.config
    node, exponent = builder.nodes[factor], draw_choice(rng, context.primitives.sum_exponents)
    if factor == NO_INDEX or node.origin != EVOLVED or node.op == MUL:
        return NO_INDEX
    base, old_exponent = factor, 1.0
    if node.op == POW:
        base, old_exponent = node.left, context.parent_values[node.right, 0]
        if is_allowed(context, LOG) and draw_bernoulli(rng, config.power_to_log_probability):
            return make_call(builder, LOG, base, base)  # the limit of a small power
    can_swap = node.op > POW and len(context.primitives.functions) > 0
    if is_editable(builder, base, ADD) and draw_bernoulli(rng, config.linearization_probability):
        first, second = builder.nodes[base].left, builder.nodes[base].right
        if not is_editable(builder, first, LEAF):
            first, second = second, first
        ratio = multiply(builder, make_power(builder, first, -1.0), second)
        v = scale(builder, ratio, old_exponent)
    elif node.op == EXP and draw_bernoulli(rng, config.linearization_probability):
        v = node.left
    elif can_swap and draw_bernoulli(rng, config.function_swap_probability):
        return generators.apply_random_function(context, node.left)
    else:
        return make_power(builder, base, exponent)
    can_become_exp = node.op != EXP and is_allowed(context, EXP)
    if can_become_exp and draw_bernoulli(rng, config.power_to_exp_probability):
        return make_call(builder, EXP, v, v)
    return make_power(builder, build.add_one(builder, scale(builder, v, 1 / exponent)), exponent)


@jitable
def substitute_factor(context: MutationContext, u: int) -> int:
    """Return the leaf of term `u` times a factor that approximates its old one."""
    builder = context.builder
    factor = _draw_similar_factor(context, build.split_term(builder, u)[1])
    return factor if factor == NO_INDEX else multiply(builder, _copy_term(builder, u)[0], factor)


@jitable
def mutate_monomial(context: MutationContext, u: int) -> int:
    """Multiply or divide term `u` by an input, or round or redraw its exponents, or its sign."""
    builder, rng, config = context.builder, context.rng, context.config
    leaf, factors = _copy_term(builder, u)
    node = builder.nodes[leaf]
    value = node.values[0] * generators.compute_magnitude(context, leaf, context.state.anchor_row)
    edit = random.draw_weighted_index(rng, config.monomial_edit_weights[:])
    if edit == 0:
        build.multiply_leaf(node, draw_input(context), draw_sign(rng), FIXED)
    elif edit == 1:
        for slot in range(1, node.slot_count):
            node.values[slot], node.roles[slot] = np.rint(node.values[slot]), FIXED
    elif edit == 2:
        leaf = generators.draw_monomial(context)
    else:
        value *= draw_sign(rng)
    node.random_effect_sd = 0.0
    calibrate(context, leaf, value, config.term_snap_probability)
    return _join_term(builder, leaf, factors)


@jitable
def expand_product(context: MutationContext, u: int) -> int:
    """Rewrite `m*(v + w)` as `m*v + m*w`."""
    builder, node = context.builder, context.builder.nodes[u]
    if not (is_editable(builder, u, MUL) and is_editable(builder, node.right, ADD)):
        return NO_INDEX
    v, w = builder.nodes[node.right].left, builder.nodes[node.right].right
    return add(builder, multiply(builder, node.left, v), multiply(builder, node.left, w))


@jitable
def factor_sum(context: MutationContext, u: int) -> int:
    """Replace `v + m*f` by `(v + m)*f` or `m*(f + v/m)`."""
    builder, rng = context.builder, context.rng
    if not is_editable(builder, u, ADD):
        return NO_INDEX
    v, term = builder.nodes[u].left, builder.nodes[u].right
    if draw_bernoulli(rng, 0.5):
        v, term = term, v
    leaf, factors = build.split_term(builder, term)
    if leaf == NO_INDEX:
        return NO_INDEX
    if factors != NO_INDEX and draw_bernoulli(rng, context.config.common_factor_probability):
        return scale(builder, multiply(builder, add(builder, v, leaf), factors), 1.0)
    ratio = multiply(builder, make_power(builder, leaf, -1.0), v)
    factors = build.make_fixed(builder, 1.0) if factors == NO_INDEX else factors
    return multiply(builder, leaf, add(builder, factors, ratio))


@jitable
def add_periodic_term(context: MutationContext, root: int, residuals: Floats) -> tuple[int, int]:
    """Return a node and a replacement with a sinusoid at a harmonic or a peak of the periodogram.

    `root` is the parent's editable root, and `residuals` are the parent's.
    """
    builder, rng, config, state = context.builder, context.rng, context.config, context.state
    op = SIN if is_allowed(context, SIN) else COS
    if not is_allowed(context, op):
        return root, NO_INDEX
    first, second = _select_sinusoid(context), _select_sinusoid(context)
    if first != NO_INDEX and draw_bernoulli(rng, config.harmonic_probability):
        # The sum of two angles shares their nodes, so that the frequencies stay tied.
        angle = make_call(builder, ADD, _strip_phase(builder, first), _strip_phase(builder, second))
        phase = config.harmonic_phase_sd * draw_normal(rng)
    else:
        column, other = draw_input(context), draw_input(context)
        column = other if context.input_statistics[other].is_shifted else column
        frequency, phase = _find_periodogram_peak(context, column, residuals)
        angle = build.make_variable(builder, column)
        builder.nodes[angle].values[0] = frequency
    phase -= math.pi / 2 if op == COS else 0.0
    angle = make_call(builder, ADD, angle, make_constant(builder, phase))
    sinusoid = make_call(builder, op, angle, angle)
    if first != NO_INDEX and draw_bernoulli(rng, config.sibling_sinusoid_probability):
        for term in range(first, state.parent_node_count):
            if builder.nodes[term].op == MUL and builder.nodes[term].right == first:
                amplitude = context.parent_values[builder.nodes[term].left, state.anchor_row]
                sinusoid = scale(builder, sinusoid, config.new_term_scale * amplitude)
                return term, add(builder, term, sinusoid)
    if draw_bernoulli(rng, config.additive_sinusoid_probability):
        return root, add(builder, root, scale(builder, sinusoid, abs(state.anchor_residual) or 1.0))
    sinusoid = scale(builder, sinusoid, config.seasonal_amplitude)
    if is_allowed(context, EXP) and draw_bernoulli(rng, config.seasonal_exp_probability):
        return root, multiply(builder, root, make_call(builder, EXP, sinusoid, sinusoid))
    return root, multiply(builder, root, build.add_one(builder, sinusoid))


@jitable
def _select_sinusoid(context: MutationContext) -> int:
    """Return a random sine or cosine of the parent by reservoir sampling, or `NO_INDEX`."""
    selected, sinusoid_count = NO_INDEX, 0
    for index in range(context.state.parent_node_count):
        if is_editable(context.builder, index, SIN) or is_editable(context.builder, index, COS):
            sinusoid_count += 1
            selected = selected if draw_integer(context.rng, sinusoid_count) else index
    return selected


@jitable
def _strip_phase(builder: ProgramBuilder, sinusoid: int) -> int:
    """Return the argument of `sinusoid` without its constant term."""
    angle = builder.nodes[sinusoid].left
    node = builder.nodes[angle]
    for operand, other in ((node.left, node.right), (node.right, node.left)):
        if is_editable(builder, angle, ADD) and build.is_constant(builder, other):
            return operand
    return angle


@jitable
def _find_periodogram_peak(
    context: MutationContext, column: int, residuals: Floats
) -> tuple[float, float]:
    """Return the angular frequency and phase of the best sine in a random band below Nyquist."""
    statistics = context.input_statistics[column]
    oversampling, band_size = context.config.frequency_oversampling, context.config.frequency_count
    spacing = math.tau / (statistics.high - statistics.low) / oversampling
    nyquist = oversampling * statistics.unique_count / 2
    start = oversampling + max(nyquist - band_size, 0.0) * random.draw_uniform(context.rng) ** 3
    best_power, best_frequency, phase = -1.0, spacing, 1.0
    for step in range(int(min(band_size, nyquist))):
        frequency = spacing * (start + step)
        sine_sum, cosine_sum = _compute_fourier_sums(context.columns[column], residuals, frequency)
        power = sine_sum * sine_sum + cosine_sum * cosine_sum
        if power > best_power:
            best_power, best_frequency, phase = power, frequency, math.atan2(cosine_sum, sine_sum)
    return best_frequency, phase


@jitable_reduction
def _compute_fourier_sums(x: Floats, residuals: Floats, frequency: float) -> tuple[float, float]:
    sine_sum, cosine_sum = 0.0, 0.0
    for i in range(len(residuals)):
        sine_sum += residuals[i] * elementary.sin(frequency * x[i])
        cosine_sum += residuals[i] * elementary.cos(frequency * x[i])
    return sine_sum, cosine_sum


# In the order of `MutationWeights`. A score test can rank the trials of the screened ones.
_SCREENED = [add_curve, add_term, add_rescaled_term, add_mirrored_term, multiply_by_factor]
_SCREENED += [replace_factors, wrap_variable_in_function, combine_variable_pair]
MUTATIONS = [toggle_random_effect, *_SCREENED, wrap_subtree, prune_subtree, substitute_factor]
MUTATIONS += [mutate_monomial, expand_product, factor_sum]

_TOGGLE_RANDOM_EFFECT, _ADD_CURVE = range(2)
_IS_SCREENED = np.array([mutation in _SCREENED for mutation in MUTATIONS])
_call_mutation = make_jump_table(MUTATIONS)


@jitable
def mutate(fit: FitContext, context: MutationContext, root: int) -> tuple[int, int]:
    """Return a node of the parent at or below `root`, and its replacement or `NO_INDEX`."""
    builder, rng, config, state = context.builder, context.rng, context.config, context.state
    mutation = _select_mutation(context)
    can_screen = _IS_SCREENED[mutation] and len(fit.data.quadrature_weights) == state.row_count
    if not can_screen or draw_bernoulli(rng, config.unscreened_probability):
        return _apply_mutation(context, mutation, root)

    if state.basis_size == NO_INDEX:
        score_test.build_basis(fit, context, draw_bernoulli(rng, config.power_basis_probability))
    best_gain, best_rng_state, best_step = 0.0, rng[0], 1.0
    for _ in range(config.min_trial_count + draw_integer(rng, config.trial_count_range)):
        rng_state = rng[0]
        old, new = _apply_mutation(context, mutation, root)
        if new != NO_INDEX:
            gain, step = score_test.estimate_gain(fit, context, old, new)
            if gain > best_gain:
                best_gain, best_rng_state, best_step = gain, rng_state, step
        builder.node_count[0] = state.donor_node_count
    if not best_gain:
        return root, NO_INDEX
    rng[0], rng_state = best_rng_state, rng[0]  # replaying its draws rebuilds the best trial
    old, new = _apply_mutation(context, mutation, root)
    rng[0] = rng_state
    if is_editable(builder, new, ADD) and builder.nodes[new].left == old:
        sign = math.copysign(1.0, best_step)
        return old, add(builder, old, scale(builder, builder.nodes[new].right, sign))
    if draw_bernoulli(rng, config.blend_probability):
        new = add(builder, scale(builder, old, 1 - best_step), scale(builder, new, best_step))
    return old, new


@jitable
def _select_mutation(context: MutationContext) -> int:
    primitives, rng, config = context.primitives, context.rng, context.config
    if not len(primitives.inputs):
        return _TOGGLE_RANDOM_EFFECT
    if draw_bernoulli(rng, config.add_curve_probability / primitives.numeric_feature_count):
        return _ADD_CURVE
    start = _TOGGLE_RANDOM_EFFECT if len(primitives.grouping_factors) else _ADD_CURVE
    return start + random.draw_weighted_index(rng, config.mutation_weights[start:])


@jitable
def _apply_mutation(context: MutationContext, mutation: int, root: int) -> tuple[int, int]:
    rng, config, nodes = context.rng, context.config, context.builder.nodes
    is_curve = mutation == _ADD_CURVE
    probability = config.root_curve_probability if is_curve else config.root_probability
    u = root if draw_bernoulli(rng, probability) else draw_integer(rng, root + 1)
    if nodes[u].origin > NodeOrigin.FUNCTION_ROOT or nodes[u].op == EXPONENT:
        u = root
    return u, _call_mutation(mutation, (context, u))
