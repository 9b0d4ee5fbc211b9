"""The commands `bharal minimize` and `bharal maximize`."""

from collections.abc import Callable
from contextlib import closing, nullcontext
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated

from typer import Argument, Context, Option

from bharal.cli import options
from bharal.cli.options import OutputOptions, Repeated, make_option
from bharal.cli.terminal import notify, show_progress
from bharal.errors import InputError, format_count
lazy import bharal.cli.optimize.output as output
lazy from bharal.cli.optimize.formulation import ProblemFormulation
lazy from bharal.cli.optimize.program import (
    CommandTemplate,
    ExternalProgram,
    OutputPattern,
    list_input_paths,
)
lazy from bharal.cli.optimize.variables import DecisionVariables
lazy from bharal.models.result import Result
lazy from bharal.optimize.api import maximize, minimize
lazy from bharal.report.contents import render_optimum
lazy from bharal.runtime.workers import connect_cluster

_DEFAULT_PROGRAM_EVALUATIONS = 100
_VAR_HELP = (
    "x=0:9, t=0:9:0.5, rate=1e-4:1:log, n=1:10:int, n=1:999:int:log, kind=a,b,c, "
    "sites=subset:20:3 "
    "or 'y=0:1 if kind=a'. An empty bound, as in x=0:, is infinite and needs --start."
)
_NOISY_HELP = "Whether scores vary from call to call. [default: two repeats find out]"
_OUTPUT_HELP = "The number after a pattern, in the program's output or a file."

Paths = list[Path] | None


@dataclass(frozen=True)
class ProblemOptions:
    """The objectives, variables and constraints."""

    expression: Annotated[
        str | None, Argument(help='Such as "x + 5*sin(5*x)". It may use the outputs of a program.')
    ] = None
    var: Annotated[Repeated, make_option("NAME=RANGE", _VAR_HELP)] = None
    mixture: Annotated[Repeated, make_option("A,B,C", "Shares that sum to 1.")] = None
    minimized: Annotated[
        Repeated, make_option("TEXT", "A further objective, to make small.", "--minimize")
    ] = None
    maximized: Annotated[
        Repeated, make_option("TEXT", "A further objective, to make large.", "--maximize")
    ] = None
    constraint: Annotated[
        Repeated, make_option("TEXT", 'Such as "x + y <= 1" or "x*y == 2". May be repeated.')
    ] = None
    tolerance: Annotated[
        float | None,
        make_option(
            "SIZE", "The absolute miss that an equality allows. [default: follows its scale]"
        ),
    ] = None
    residuals: Annotated[
        bool, Option("--residuals", help="Minimise the sum of the scores' squares.")
    ] = False
    noisy: Annotated[
        bool | None, Option("--noisy/--no-noisy", help=_NOISY_HELP, show_default=False)
    ] = None
    start: Annotated[
        Repeated, make_option("DESIGN", "Such as x=1,kind=a, or a table of them, to score first.")
    ] = None


@dataclass(frozen=True)
class ProgramOptions:
    """The external program that scores a candidate, if there is one."""

    command: Annotated[
        str | None,
        make_option("TEXT", "A program to run, with {NAME} for each variable, and {workdir}."),
    ] = None
    template: Annotated[
        Paths, make_option("FILE", "An input file with {NAME} in it, filled in for each call.")
    ] = None
    copy: Annotated[
        Paths, make_option("PATH", "A file or directory that each call needs beside it.")
    ] = None
    output: Annotated[Repeated, make_option("NAME[:FILE]=PATTERN", _OUTPUT_HELP)] = None
    score: Annotated[
        Repeated, make_option("NAME", "Which of the program's named scores to use.")
    ] = None
    timeout: Annotated[float, make_option("SECONDS", "For one call of the program.")] = 3600


@dataclass(frozen=True)
class OptimizerRunOptions:
    """The budget, seed, workers, checkpoint and log of an optimization."""

    evaluations: Annotated[
        int | None,
        make_option("N", "The budget. [default: 20,000 or more, or 100 calls of a program]", min=1),
    ] = None
    time: options.Time = None
    target: Annotated[float | None, make_option("SCORE", "Stop at this score.")] = None
    seed: options.Seed = 0
    jobs: Annotated[
        int, make_option("N", "Run the program this many times at once, if that is safe.")
    ] = 1
    cluster: options.Cluster = None
    batch: Annotated[
        int, make_option("N", "Candidates at a time; best twice the workers.", min=1)
    ] = 2
    checkpoint: options.CheckpointPath = None
    log: Annotated[Path | None, make_option("FILE.csv", "Add each evaluation here as it ends.")] = (
        None
    )


@options.flatten_option_groups
def run_optimization(
    context: Context,
    *,
    problem_options: ProblemOptions,
    program_options: ProgramOptions,
    run_options: OptimizerRunOptions,
    report: options.ReportPath = None,
    as_json: options.Json = False,
) -> None:
    """Run `minimize` or `maximize`, according to the command name in `context`."""
    sign = -1.0 if context.info_name == "maximize" else 1.0
    problem = _ParsedProblem(sign, problem_options, program_options)
    objectives, formulation, program = problem.objectives, problem.formulation, problem.program
    outputs = OutputOptions(report=report)
    tables = [Path(text) for text in problem_options.start or [] if "=" not in text]
    outputs.check_paths([*problem.input_paths, *tables], run_options.checkpoint, run_options.log)
    is_minimizing = (objectives[0][1] if objectives else sign) > 0
    try:
        result = problem.solve(minimize if is_minimizing else maximize, run_options)
    except InputError as error:
        if (partial_result := getattr(error, "result", None)) and partial_result.success:
            best = output.restore_names(partial_result, formulation, problem_options.residuals)
            notify(f"The best so far scored {best.fun}, at {best.x}.")
        raise
    if program and output.count_failures(result) == result.nfev > 0:
        raise program.make_failure_error(result.nfev)
    result = output.restore_names(result, formulation, problem_options.residuals)
    output.print_result(result, formulation, as_json)

    # The title omits the program's arguments, which may contain secrets.
    subject = " and ".join(text for text, _ in objectives) or (program and program.name)
    extremum = "minimum" if is_minimizing else "maximum"
    title = f"The {'best trade-offs' if len({*formulation.signs}) > 1 else extremum} of {subject}"
    draw = output.make_landscape_plot(formulation, result, program is not None)
    outputs.write_report(title, lambda: render_optimum(result, draw))


class _ParsedProblem:
    """The problem that the options define. `sign` is 1 to minimize and -1 to maximize."""

    def __init__(self, sign: float, problem: ProblemOptions, external: ProgramOptions) -> None:
        self.options, self.objectives = problem, _list_objectives(sign, problem, external)
        variables = DecisionVariables(problem.var or [], problem.mixture or [])
        patterns = [*map(OutputPattern, external.output or [])]
        names, command = [pattern.name for pattern in patterns], external.command
        for name in {name for name in names if [*variables.names, *names].count(name) > 1}:
            raise InputError(f"The name {name!r} is given twice. Rename the --output.")
        self.formulation = ProblemFormulation(
            variables, self.objectives, problem.constraint or [], None if command is None else names
        )
        # With the search space and `input_paths`, this identifies the problem in a checkpoint.
        self.identity = [self.objectives, problem.constraint, command, external.output]
        self.identity += [external.score, *variables.mixture_constraints]
        self.program, self.input_paths = None, []
        if command is not None:
            reads_files = any(pattern.file for pattern in patterns)
            files = external.template or [], external.copy or []
            template = CommandTemplate(command, *files, variables.names, reads_files)
            scoring = patterns, external.score or [], problem.residuals
            self.program = ExternalProgram(template, self.formulation, *scoring, external.timeout)
            self.input_paths = list_input_paths(command, *files)

    def solve(self, optimize: Callable[..., Result], run: OptimizerRunOptions) -> Result:
        """Call `optimize` on this problem, with the log, workers and progress bar of `run`."""
        problem, formulation, program = self.options, self.formulation, self.program
        evaluations = run.evaluations
        if program and evaluations is None and run.time is None:
            evaluations = _DEFAULT_PROGRAM_EVALUATIONS
        inequalities, equalities = formulation.variable_constraints
        log = None
        if run.log:
            log = output.EvaluationLog(run.log, formulation, problem.residuals, problem.tolerance)
        progress = show_progress(
            lambda now: f"best {now.best:.6g} after {format_count(now.evaluations, 'evaluation')}"
        )
        with (
            closing(log) if log else nullcontext(),
            connect_cluster(run.cluster) as client,
            program.start_threads(run.jobs) if program else nullcontext() as threads,
            progress as observer,
        ):
            return optimize(
                program or formulation.evaluate_objectives,
                formulation.variables.space,
                formulation.evaluate_inequalities if inequalities else None,
                equalities=formulation.evaluate_equalities if equalities else None,
                tolerance=problem.tolerance,
                noisy=problem.noisy if program else bool(problem.noisy),
                residuals=problem.residuals,
                vectorized=program is None,
                max_evaluations=evaluations,
                max_time=run.time,
                target=run.target,
                seed=run.seed,
                executor=client or threads,
                checkpoint=run.checkpoint,
                depends_on=[*self.identity, *self.input_paths],
                batch_size=run.batch,
                start=formulation.variables.parse_start_points(problem.start or []),
                keep_evaluations=program is not None,
                on_evaluation=log,
                callback=log.update_tolerances if log and program else None,
                observer=observer,
            )


def _list_objectives(
    sign: float, problem: ProblemOptions, external: ProgramOptions
) -> list[tuple[str, float]]:
    """Return each objective's text, with 1 if it is minimized and -1 if it is maximized."""
    objectives = [] if problem.expression is None else [(problem.expression, sign)]
    objectives += [(text, 1.0) for text in problem.minimized or []]
    objectives += [(text, -1.0) for text in problem.maximized or []]
    needs_command = external.score or external.output or external.template or external.copy
    if external.command is None and (needs_command or not objectives):
        raise InputError("Give an expression, or a --command with the options that go with it.")
    if external.score and objectives:
        raise InputError("--score and an expression both name the objective. Leave one out.")
    if problem.residuals and problem.maximized:
        raise InputError("A sum of squared residuals can only be minimised. Leave out --maximize.")
    return objectives
