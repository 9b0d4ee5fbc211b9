"""bharal evolves answers that people can read.

Public names load on first use, so that reading a saved model needs neither Numba nor scikit-learn.
"""

import bharal.runtime  # noqa: F401  (records the time of import for the kernel cache)
lazy import bharal.ga as ga
lazy import bharal.gabil as gabil
lazy import bharal.gep as gep
lazy from bharal.dynamics.api import find_dynamics
lazy from bharal.errors import DataWarning, InputError, WorkerError
lazy from bharal.estimators.regressor import SymbolicRegressor
lazy from bharal.estimators.rule_classifier import RuleClassifier
lazy from bharal.estimators.rule_regressor import RuleRegressor
lazy from bharal.estimators.symbolic_classifier import SymbolicClassifier
lazy from bharal.logic.api import synthesize
lazy from bharal.models.dynamics.model import System
lazy from bharal.models.formula.groups import ClassFormulas, FormulaSet
lazy from bharal.models.formula.model import Formula
lazy from bharal.models.loading import load
lazy from bharal.models.logic.model import Circuit
lazy from bharal.models.result import Result
lazy from bharal.models.rules.means import MeanRuleList
lazy from bharal.models.rules.model import RuleList
lazy from bharal.optimize.api import maximize, minimize
lazy from bharal.optimize.methods.genetic import GeneticAlgorithm
lazy from bharal.optimize.optimizer import Optimizer
lazy from bharal.optimize.scores import Outcome
lazy from bharal.optimize.spaces import (
    Bits,
    Choice,
    Integer,
    Mixture,
    Permutation,
    Real,
    Subset,
    When,
)
lazy from bharal.report import plots

__version__ = "0.1.0"

__all__ = [
    "Bits",
    "Choice",
    "Circuit",
    "ClassFormulas",
    "DataWarning",
    "Formula",
    "FormulaSet",
    "GeneticAlgorithm",
    "InputError",
    "Integer",
    "MeanRuleList",
    "Mixture",
    "Optimizer",
    "Outcome",
    "Permutation",
    "Real",
    "Result",
    "RuleClassifier",
    "RuleList",
    "RuleRegressor",
    "Subset",
    "SymbolicClassifier",
    "SymbolicRegressor",
    "System",
    "When",
    "WorkerError",
    "find_dynamics",
    "ga",
    "gabil",
    "gep",
    "load",
    "maximize",
    "minimize",
    "plots",
    "synthesize",
]
