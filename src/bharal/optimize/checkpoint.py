"""A study in a checkpoint, in two tiers.

The portable tier holds the spent budget and the trials, and every later release resumes from it,
so its keys must keep their meaning. A trial is its genes, values, violation, constraints and
equalities. A gene is a variable's value, or the index of its option or grid point.

The exact tier holds the state as named arrays, with each object's class name, for one `REVISION`.
"""

import hashlib
import json
import zlib
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path, PurePath
from typing import Any

import numpy as np

from bharal.errors import InputError
from bharal.ga.genes import Genes
from bharal.optimize.cache import EvaluationCache
from bharal.optimize.config import RegionConfig, RepairConfig
from bharal.optimize.context import NoiseState, StageHints
from bharal.optimize.methods.additive_model import ConstraintModel, ObjectiveModel
from bharal.optimize.methods.base import Method, ScoredBatch
from bharal.optimize.methods.constraint_probe import PairSearch
from bharal.optimize.methods.discrete_annealing import Annealer
from bharal.optimize.methods.moves import MoveGenerator
from bharal.optimize.plans import StageSchedule
from bharal.optimize.problem import OptimizationProblem
from bharal.optimize.region import SearchRegion
from bharal.optimize.repair import SecantModel
from bharal.optimize.scores import Scores, compute_sort_keys, pad_columns
from bharal.optimize.study import PendingBatch, Study
from bharal.optimize.tolerances import NOMINAL_TOLERANCE, InteriorDetector, Tolerances
from bharal.optimize.trials import TrialRows
from bharal.runtime.checkpoint import (
    Checkpoint,
    SavedRun,
    State,
    compute_digest,
    decode_value,
    pack_array,
    unpack_array,
)
from bharal.runtime.loop import Progress

REVISION = 5  # raise it when any method, plan or part of the state changes its name or meaning
MAX_SAVED_BYTE_COUNT = 2**27  # of genes; beyond it, only the best trials are added

_RUN_KEY, _TYPE_KEY = "scores", "@"
_SCORE_COLUMNS = ("values", "violations", "constraints", "equalities")
_MAX_RECHECKED_ROW_COUNT = 200
_NOISE_TOLERANCE = 20  # times `NoiseState.scale`

_STUDY_FIELDS = """schedule interior precheck_model outcome_model ready starts rejected_count
    idle_count region precheck_equality_count scaled_key scaled_point""".split()
_CONTEXT_FIELDS = """tolerances noise cache has_outcome_constraints is_repairing is_out_of_order
    pending_count hints""".split()
_TRIALS_FIELDS = """row_count evaluation_count objective_count start_count best_key best_value
    improved_at front_chunks unsorted_count best_location""".split()
_STATE_TYPES = (
    *(EvaluationCache, InteriorDetector, NoiseState, StageSchedule, SearchRegion, SecantModel),
    *(StageHints, Tolerances, PendingBatch, RegionConfig, RepairConfig, ScoredBatch, Scores),
    *(TrialRows, Annealer, ConstraintModel, MoveGenerator, ObjectiveModel, PairSearch),
    *(deque, list, tuple),
)

# The caller's list of pending batches, or None if the study is inconsistent; and untold results.
_Work = tuple[list[Any] | None, list[tuple[PendingBatch, Scores]]]


class StudyStore:
    """Loads `study` from a checkpoint and saves it there, if `fingerprint` matches."""

    def __init__(self, study: Study, fingerprint: ProblemFingerprint) -> None:
        self.study, self.fingerprint = study, fingerprint
        self.history: list[Progress] = []
        self._version1_results: dict[str, Any] = {}  # copied into every later checkpoint

    def load(self, checkpoint: Checkpoint) -> list[Any]:
        """Restore the exact state, or else the portable results. Return the pending batches."""
        study, pending = self.study, []
        saved = checkpoint.load_run(_RUN_KEY, lambda run: _convert_version1(run, study.trials.sign))
        if saved is None:
            return []
        results = saved.portable_results
        with checkpoint.report_damage():
            if not _is_well_formed(study, results):
                raise ValueError("the portable results are incomplete")
        if change := self.fingerprint.describe_change(study, results):
            raise InputError(
                f"{checkpoint.path} is the checkpoint of another problem: {change}. It was left as "
                "it is. Name another file, or delete it."
            )
        with checkpoint.report_damage():
            if saved.revision == REVISION:
                pending = _restore_state(study, saved.state)
                table = results["trials"]
                study.trials.restore_rows(table and _unpack_rows(study, table))
            else:
                _restore_from_results(study, results)
            study.names = tuple(results["names"])
            history = unpack_array(results["history"]).tolist()
            self.history = [Progress(int(n), at, used, best, None) for n, at, used, best in history]
            self._version1_results = {"hashed": results["hashed"]} if "hashed" in results else {}
            budget = study.context.budget
            budget.start_time += budget.get_elapsed_seconds() - results["seconds"]
        return pending

    def save(self, checkpoint: Checkpoint, get_work: Callable[[], _Work], force: bool) -> None:
        """Write `checkpoint`, with the result of `get_work`, if a write is due or with `force`."""

        def build_saved_run() -> SavedRun:
            pending, untold = get_work()
            results = _export_results(self.study, untold, self.history)
            results |= self._version1_results | self.fingerprint.to_json()
            if pending is None:
                return SavedRun(results, 0, {})
            return SavedRun(results, REVISION, _export_state(self.study, pending))

        checkpoint.save_run(_RUN_KEY, build_saved_run, force)


class ProblemFingerprint:
    """Digests of the user's functions, and of the values and files in `depends_on`."""

    def __init__(
        self, problem: OptimizationProblem, objective: Any, depends_on: Iterable[Any]
    ) -> None:
        self.problem, self.objective = problem, objective
        items = [depends_on] if isinstance(depends_on, str | PurePath) else list(depends_on)
        functions = objective, problem.constraints, *filter(None, [problem.equalities])
        self.function_digest = compute_digest(*functions)
        self.value_digest = compute_digest([x for x in items if not isinstance(x, PurePath)])
        paths = [Path(item) for item in items if isinstance(item, PurePath)]
        self._files = {str(path): (_get_file_stamp(path), _hash_file(path)) for path in paths}

    def to_json(self) -> dict[str, Any]:
        """Return the digests. A file that has changed may be an output of the run, and has none."""
        files = {
            name: digest if _get_file_stamp(Path(name)) == stamp else None
            for name, (stamp, digest) in self._files.items()
        }
        functions = all(files.values()) and self.function_digest
        return {"functions": functions, "given": self.value_digest, "files": files}

    def describe_change(self, study: Study, results: Any) -> str | None:
        """Return what has changed since the portable `results` were saved, if anything."""
        if "files" in results:  # ignore a file that the run itself has created since
            self._files = {k: entry for k, entry in self._files.items() if k in results["files"]}
            for name, digest in results["files"].items():
                if digest and self._files.get(name, (None, None))[1] != digest:
                    return f"{name} has changed"
        if results.get("given", self.value_digest) != self.value_digest:
            return "the objective or the constraints are stated otherwise"
        has_unchecked_files = self._files and "files" not in results
        is_same_code = results["functions"] == self.function_digest and not has_unchecked_files
        if is_same_code or not results["leaders"]:
            return None
        # Code may be edited, or capture a counter. So evaluate the best and the median trial again.
        table, best = (_unpack_rows(study, results[key]) for key in ("trials", "leaders"))
        rechecked = best, table.take(slice(_MAX_RECHECKED_ROW_COUNT))
        if study.context.has_prechecks and not all(map(self._has_same_prechecks, rechecked)):
            return "the constraints give other values"
        scored = np.flatnonzero(np.isfinite(table.scores.values[:, 0]))
        median = scored[table.sort_keys[scored, 0].argsort(kind="stable")][len(scored) // 2 :][:1]
        probes = [best.take([0]), table.take(median)][: 1 + (len(scored) > 1)]
        for genes, _, saved in probes if self.objective else ():
            if not (np.isnan(saved.values).all() or self._has_same_scores(genes, saved, results)):
                return "the objective gives other values"
        return None

    def _has_same_prechecks(self, rows: TrialRows) -> bool:
        actual, saved = self.problem.evaluate_prechecks(rows.genes), rows.scores
        if not saved.constraints.size and not saved.equalities.size:  # only the total was stored
            is_rejected = (actual.violations > 0) | np.isnan(saved.values[:, 0])
            return not (is_rejected & (saved.violations != actual.violations)).any()
        is_known = ~np.isnan(np.c_[saved.constraints, saved.equalities]).all(axis=1)
        pairs = (actual.constraints, saved.constraints), (actual.equalities, saved.equalities)
        return all(
            _are_close(new[is_known], pad_columns(old, new.shape[1])[is_known, : new.shape[1]])
            for new, old in pairs
        )

    def _has_same_scores(self, genes: Genes, saved: Scores, results: Any) -> bool:
        problem, genome, is_version1 = self.problem, self.problem.genome, "files" not in results
        if problem.vectorized:
            actual = problem.parser.parse_batch(self.objective(genome.decode_batch(genes)), 1)
        else:
            actual = problem.parser.parse_list([self.objective(genome.decode(genes)[0])])
        # Version 1 stored the slack of only one kind of constraint.
        has_both_kinds = is_version1 and problem.constraints and actual.constraints.size
        if problem.constraints or problem.equalities:
            actual = actual.merge_prechecks(problem.evaluate_prechecks(genes))
        if results["noise"] is not False:
            return _are_close(actual.values, saved.values, _NOISE_TOLERANCE * results["noise"])
        if not _are_close(actual.values, saved.values):
            return False
        is_start = not saved.constraints.size and not is_version1  # whose score has no slack
        if saved.equalities.size or ("tolerances" in results and not is_start):
            # Violations depend on the tolerances, so compare the constraints themselves.
            pairs = (actual.constraints, saved.constraints), (actual.equalities, saved.equalities)
            return bool(np.isnan(np.c_[saved.constraints, saved.equalities]).all()) or all(
                _are_close(pad_columns(new, old.shape[1]), pad_columns(old, new.shape[1]))
                for new, old in pairs
            )
        return bool(has_both_kinds or is_start or _are_close(actual.violations, saved.violations))


def _are_close(actual: Any, saved: Any, atol: float = 0.0) -> bool:
    return actual.shape == saved.shape and np.allclose(actual, saved, 1e-12, atol, equal_nan=True)


def _get_file_stamp(path: Path) -> tuple[int, int] | None:
    return (path.stat().st_mtime_ns, path.stat().st_size) if path.is_file() else None


def _hash_file(path: Path) -> str:
    try:
        with path.open("rb") as file:
            return hashlib.file_digest(file, "sha256").hexdigest()
    except OSError as error:
        message = f"Cannot read {path}, which the scores depend on: {error.strerror}."
        raise InputError(message) from error


# The portable tier


def _export_results(study: Study, untold: list[Any], history: list[Progress]) -> dict[str, Any]:
    trials, noise = study.trials, study.context.noise
    table = best = estimate = None
    if trials.row_count:
        rows, optimal = trials.get_stored_rows(), trials.get_optimal_rows()
        max_count = max(MAX_SAVED_BYTE_COUNT // rows.genes[0].nbytes, trials.readable_count)
        table = _pack_rows(rows.genes[:max_count], rows.scores.take(slice(max_count)))
        best = _pack_rows(optimal.genes, optimal.scores)
    if noise.estimate and noise.standard_errors is not None:
        estimate = _pack_rows(noise.estimate.genes, noise.estimate.scores)
        estimate |= {
            "errors": pack_array(noise.standard_errors),
            "settled": noise.is_estimate_complete,
        }
    return {
        "calls": trials.evaluation_count,
        "seconds": study.context.budget.get_elapsed_seconds(),
        "history": pack_array(np.array([entry[:4] for entry in history], np.float64)),
        "names": study.names,
        "trials": table,
        "leaders": best,
        "held": [_pack_rows(b.genes, scores.merge_prechecks(b.prechecks)) for b, scores in untold],
        "noise": noise.is_present and noise.scale,
        "estimate": estimate,
        "roomy": not study.interior.is_missing,
        "tolerances": study.context.tolerances.to_json(),
    }


def _restore_from_results(study: Study, results: Any) -> None:
    context, trials, noise = study.context, study.trials, study.context.noise
    study.discard_starts()
    if "tolerances" in results:
        context.tolerances.load_json(results["tolerances"])
    elif context.tolerances.absolute is None:  # its trials were judged by this absolute default
        context.tolerances.absolute = NOMINAL_TOLERANCE
    for table in filter(None, [results["trials"], *results["held"]]):
        genes, _, scores = _unpack_rows(study, table)
        study.record(genes, scores)
    if results["leaders"]:
        trials.update_best(best := _unpack_rows(study, results["leaders"]))
        trials.front_chunks += [best] * (best.sort_keys.shape[1] > 1)
    untold_count = sum(len(unpack_array(table["violations"])) for table in results["held"])
    trials.evaluation_count = results["calls"] + untold_count
    study.interior.is_confirmed |= bool(results["roomy"] and not np.isnan(trials.best_value))
    context.hints.has_warm_start = True
    if context.cache and (hashed := results.get("hashed")):
        scores = _unpack_scores(hashed)
        keys, hashes = compute_sort_keys(scores, trials.sign), unpack_array(hashed["hashes"])
        rows = keys[:, 0] >= trials.best_key  # a better one has no genes, so must be found again
        context.cache.insert(hashes[rows], keys[rows], scores.violations[rows])
    if results["noise"] is not False:
        noise.is_present, noise.needs_check, noise.scale = True, False, results["noise"]
        context.cache = None
    if estimate := results["estimate"]:
        noise.estimate = _unpack_rows(study, estimate)
        noise.standard_errors = unpack_array(estimate["errors"])
        noise.finalists, noise.is_estimate_complete = noise.estimate.genes, estimate["settled"]


def _is_well_formed(study: Study, results: Any) -> bool:
    """Validate the parts of `results` that are read before the study is restored."""
    try:
        checks = [
            isinstance(results["functions"], str | bool),
            isinstance(results["noise"], int | float),
            isinstance(results.get("files", {}), dict),
        ]
        if results["trials"] is not None or results["leaders"] is not None:
            table, best = (_unpack_rows(study, results[k]).sort_keys for k in ("trials", "leaders"))
            checks += [len(table) > 0, len(best) > 0, best.shape[1] <= table.shape[1]]
    except AttributeError, LookupError, TypeError, ValueError, zlib.error:
        return False
    return all(checks)


def _pack_rows(genes: Genes, scores: Scores) -> dict[str, Any]:
    columns = {"genes": genes} | {name: getattr(scores, name) for name in _SCORE_COLUMNS}
    return {name: pack_array(column) for name, column in columns.items()}


def _unpack_rows(study: Study, table: dict[str, Any]) -> TrialRows:
    scores, genome = _unpack_scores(table), study.genome
    genes: Genes = unpack_array(table["genes"]).astype(genome.dtype).reshape(-1, genome.width)
    if len(genes) != len(scores.values):
        raise ValueError(f"there are {len(genes)} saved candidates but {len(scores.values)} scores")
    return TrialRows(genes, compute_sort_keys(scores, study.trials.sign), scores)


def _unpack_scores(table: dict[str, Any]) -> Scores:
    """Validate the types and shapes, which kernels trust."""
    columns = {name: unpack_array(table[name]) for name in _SCORE_COLUMNS if name in table}
    for name, column in columns.items():
        if column.dtype != np.float64 or column.ndim != (1 if name == "violations" else 2):
            raise ValueError(f"the saved {name} have type {column.dtype} and shape {column.shape}")
    scores = Scores.from_values(columns["values"])._replace(**columns)
    if len({*map(len, scores)}) > 1 or not scores.values.shape[1]:
        raise ValueError("the saved scores are of the wrong shape")
    return scores


def _convert_version1(saved: Any, sign: float) -> dict[str, Any]:
    """Return the portable tier for format 1: the best trials, and each score by its hash."""
    run, best = decode_value(saved), None
    hashes, table, _ = run["journal"].fields
    hashes, table = hashes[hashes != 0], table[hashes != 0]  # calls on workers left empty rows
    if run["leaders"]:
        genes, _, values, violations = run["leaders"].fields
        columns = {"genes": genes, "values": values, "violations": violations}
        best = {name: pack_array(column) for name, column in columns.items()}
    best_values = sign * np.fmin.accumulate(np.where(table[:, -1] <= 0, sign * table[:, 0], np.nan))
    evaluation_counts = np.arange(1, len(hashes) + 1)
    fractions = evaluation_counts / max(len(hashes), 1)
    history = np.c_[evaluation_counts, fractions * run["seconds"], fractions, best_values]
    hashed = {"hashes": hashes, "values": table[:, :-1], "violations": table[:, -1]}
    return {name: run[name] for name in ("seconds", "names", "functions")} | {
        "calls": len(hashes),
        "history": pack_array(history[np.diff(best_values, append=np.nan) != 0]),
        "trials": best,
        "leaders": best,
        "held": [],
        "hashed": {name: pack_array(column) for name, column in hashed.items()},
        "noise": False,
        "estimate": None,
        "roomy": True,
    }


# The exact tier


def _export_state(study: Study, pending: list[Any]) -> State:
    fields = {name: getattr(owner, name) for owner, name in _list_state_fields(study)}
    fields |= {"pending": pending, "rng": json.dumps(study.context.rng.bit_generator.state)}
    return dict(_flatten_object("study", fields))


def _restore_state(study: Study, state: State) -> list[Any]:
    """Restore `state` into a new `study` of the same problem. Return the pending batches."""
    tree: dict[str, Any] = {}
    for path, array in state.items():
        node, (*branches, leaf) = tree, path.split(".")
        for branch in branches:
            node = node.setdefault(branch, {})
        node[leaf] = array if array.ndim else array.item()
    types = {cls.__name__: cls for cls in (*_STATE_TYPES, *_iterate_subclasses(Method))}
    fields = _rebuild_object(tree["study"], types)
    for owner, name in _list_state_fields(study):
        setattr(owner, name, fields[name])
    study.region.apply_to(study.genome)
    study.context.rng.bit_generator.state = json.loads(fields["rng"])
    return fields["pending"]


def _list_state_fields(study: Study) -> list[tuple[Any, str]]:
    owners = study, study.context, study.trials
    pairs = zip(owners, (_STUDY_FIELDS, _CONTEXT_FIELDS, _TRIALS_FIELDS), strict=True)
    return [(owner, name) for owner, names in pairs for name in names]


def _flatten_object(path: str, value: Any) -> Iterator[tuple[str, Any]]:
    if isinstance(value, np.ndarray | np.generic | int | float | str):
        yield path, np.asarray(value)
        return
    yield f"{path}.{_TYPE_KEY}", np.asarray(type(value).__name__)
    if isinstance(value, list | tuple | deque):
        value = dict(enumerate(value))
    children = value if isinstance(value, dict) else getattr(value, "__dict__", {})
    for name, child in children.items():
        if not str(name).startswith("_"):
            yield from _flatten_object(f"{path}.{name}", child)


def _rebuild_object(node: Any, types: dict[str, Any]) -> Any:
    if not isinstance(node, dict):
        return node
    name = node.pop(_TYPE_KEY)
    children = {int(k) if k.isdigit() else k: _rebuild_object(v, types) for k, v in node.items()}
    if name in ("dict", "NoneType"):
        return children if name == "dict" else None
    if issubclass(cls := types[name], list | tuple | deque):
        return getattr(cls, "_make", cls)(children.values())
    instance = cls.__new__(cls)
    vars(instance).update(children)
    return instance


def _iterate_subclasses(cls: Any) -> Iterator[type]:
    for subclass in cls.__subclasses__():
        yield from (subclass, *_iterate_subclasses(subclass))
