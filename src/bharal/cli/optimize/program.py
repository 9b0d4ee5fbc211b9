"""An external program as an objective: its input templates, its process and its output."""

import json
import math
import os
import re
import shlex
import shutil
import signal
import subprocess
import tempfile
from collections.abc import Iterator
from concurrent.futures import Executor, ThreadPoolExecutor
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from bharal.cli.optimize.formulation import ProblemFormulation
from bharal.cli.terminal import escape_unprintable, notify
from bharal.errors import InputError, make_unknown_name_error, require_positive
from bharal.optimize.scores import Outcome
from bharal.runtime.workers import count_workers

_WORKDIR = "workdir"  # the placeholder for a call's working directory
_MAX_INITIAL_FAILURE_COUNT = 5  # the run stops if this many calls fail before any succeeds
_TAIL_BYTES = 2**24
_TEMPLATE_SUFFIXES = (".template", ".tmpl", ".tpl")
# A name in braces, with an optional format for fixed-width input: {x:8.3f}.
_PLACEHOLDER = re.compile(r"(?<!\$)\{([^\W\d]\w*)(?::([<>^]?[-+ ]?\d*(?:\.\d+)?[deEfgGs]?))?\}")
# Fortran writes D for E, and omits it before an exponent of three digits.
_NUMBER = re.compile(
    r"([-+]?(?:\d+\.?\d*|\.\d+))(?:[ed]([-+]?\d+)|(?<=\.\d{4}|\d{5})([-+]\d{3})(?![\d.]))?|[-+]?(?:nan|inf(?:inity)?)\b",
    re.IGNORECASE,
)
_OUTPUT_OPTION = re.compile(r"\s*([^\W\d]\w*)\s*(?::([^=]+))?=(.+)", re.DOTALL)


class CallFailedError(Exception):
    """A call returned no score. The message continues a sentence that starts with the command."""


class CallOutput(NamedTuple):
    """Named numbers or lists of numbers, and the constraint values that the program reports."""

    outputs: dict[str, Any]
    inequalities: dict[str, float]
    equalities: dict[str, float]


class CommandTemplate:
    """A command line and input files, with a placeholder such as `{x}` for each of `names`.

    A call runs in its own directory if it has `templates` or `copies`, or if `needs_directory`.
    """

    def __init__(
        self,
        command: str,
        templates: list[Path],
        copies: list[Path],
        names: list[str],
        needs_directory: bool,
    ) -> None:
        self.words, self._names = split_command(command), names
        self.needs_directory = needs_directory or bool(templates or copies)
        self.templates = {_strip_suffix(path): _read_template(path) for path in templates}
        self._copies = [path.absolute() for path in copies]
        for path in (path for path in copies if not path.exists()):
            raise InputError(f"Cannot copy {path}: there is no such file or directory.")
        file_names = [*map(_strip_suffix, templates), *(path.name for path in self._copies)]
        for name in {name for name in file_names if file_names.count(name) > 1}:
            raise InputError(f"Two of a call's files would both be named {name}. Rename one.")
        if self.needs_directory:
            for index, word in enumerate(self.words):
                self.words[index] = _resolve_path(word, file_names, is_program=index == 0)
        self.used_names = self._check_placeholders()

    def build_arguments(self, values: dict[str, Any]) -> list[str]:
        """Return the command line, without any word that has an inactive variable or its option."""
        arguments: list[str] = []
        for index, word in enumerate(self.words):
            if not self._has_inactive_variable(word, values):
                arguments.append(_fill_placeholders(word, values))
            elif word[0] != "-" and re.fullmatch(r"--?[^\W\d][\w-]*", self.words[index - 1]):
                arguments.pop()
        return arguments

    def write_files(self, directory: Path, values: dict[str, Any]) -> None:
        """Write the input files to `directory`, without any line that has an inactive variable."""
        try:
            for path in self._copies:
                (shutil.copytree if path.is_dir() else shutil.copy2)(path, directory / path.name)
            for name, (text, mode) in self.templates.items():
                lines = re.split(r"(?<=\n)", text)
                active = (line for line in lines if not self._has_inactive_variable(line, values))
                content = _fill_placeholders("".join(active), values)
                (directory / name).write_bytes(content.encode(errors="surrogateescape"))
                (directory / name).chmod(mode)
        except OSError as error:
            raise InputError(f"Cannot write a call's files in {directory}: {error}.") from error

    def _has_inactive_variable(self, text: str, values: dict[str, Any]) -> bool:
        return any(name in self._names and name not in values for name in _find_placeholders(text))

    def _check_placeholders(self) -> set[str]:
        """Validate the placeholders of the command and the templates, and return their names."""
        valid_names = [*self._names, _WORKDIR]
        used_names = {name for word in self.words for name in _find_placeholders(word)}
        for name in sorted(used_names.difference(valid_names)):
            raise make_unknown_name_error("variable", name, valid_names)
        if _WORKDIR in self._names:
            raise InputError(f"{_WORKDIR} is the name of a call's directory. Rename that variable.")
        for name, (text, _) in self.templates.items():
            if not (template_names := _find_placeholders(text).intersection(valid_names)):
                raise InputError(
                    f"The template {name} has no placeholder, such as {{{self._names[0]}}}."
                    + " Save it as UTF-8, and not UTF-16." * ("\0" in text)
                )
            used_names |= template_names
        return used_names


def split_command(command: str, windows: bool = os.name == "nt") -> list[str]:
    """Split `command` into words as a shell would. With `windows`, backslash and ' are literal."""
    lexer = shlex.shlex(command, posix=True)
    lexer.whitespace_split, lexer.commenters = True, ""
    if windows:
        lexer.escape, lexer.quotes = "", '"'
    try:
        words = list(lexer)
    except ValueError as error:
        raise InputError(f"Cannot read --command: {error}.") from error
    if not words:
        raise InputError("--command is empty. Name a program to run.")
    return words


def list_input_paths(command: str, templates: list[Path], copies: list[Path]) -> list[Path]:
    """Return the files that `command` names, the `templates`, and the files in `copies`."""
    words = split_command(command)
    tokens = [*words, *(token for word in words for token in re.split(r"""[\s'"=]+""", word))]
    named = map(Path, filter(os.path.isfile, dict.fromkeys(tokens)))
    copied = [path for root in copies for path in (root, *sorted(root.rglob("*")))]
    return [*named, *templates, *filter(Path.is_file, copied)]


def _find_placeholders(text: str) -> set[str]:
    return {name for name, _ in _PLACEHOLDER.findall(text)}


def _fill_placeholders(text: str, values: dict[str, Any]) -> str:
    def format_value(match: re.Match[str]) -> str:
        if match[1] not in values:  # the braces belong to the file's own syntax
            return match[0]
        try:
            return format(values[match[1]], match[2] or "")
        except (TypeError, ValueError) as error:
            raise InputError(f"Cannot fill in {match[0]}: {error}.") from error

    return _PLACEHOLDER.sub(format_value, text)


def _strip_suffix(path: Path) -> str:
    return path.stem if path.suffix.lower() in _TEMPLATE_SUFFIXES else path.name


def _read_template(path: Path) -> tuple[str, int]:
    """Return the text and the file mode. Line endings and non-UTF-8 bytes are preserved."""
    try:
        return path.read_bytes().decode(errors="surrogateescape"), path.stat().st_mode
    except OSError as error:
        raise InputError(f"Cannot read the template {path}: {error.strerror}.") from error


def _resolve_path(word: str, file_names: list[str], is_program: bool) -> str:
    """Make a file path in `word` absolute, unless the call's `file_names` include its name."""
    option, separator, path = word.rpartition("=") if word.startswith("-") else ("", "", word)
    is_on_search_path = is_program and not os.path.dirname(path)  # noqa: PTH120 (Path drops ./)
    if is_on_search_path or not os.path.isfile(path):  # noqa: PTH113 (never raises)
        return word
    if Path(path).name in file_names:
        return f"{option}{separator}{f'{{{_WORKDIR}}}{os.sep}' * is_program}{Path(path).name}"
    return f"{option}{separator}{Path(path).absolute()}"


class OutputPattern:
    """`NAME=PATTERN` or `NAME:FILE=PATTERN`: the number in the first group, or after the match."""

    def __init__(self, option: str) -> None:
        if not (match := _OUTPUT_OPTION.fullmatch(option)):
            raise InputError(
                f"Cannot read --output {option!r}. Write 'drag=Cd =' for the number after Cd =, "
                "or 'drag:forces.txt=Cd =' to look in a file."
            )
        self.name, path, pattern = match.groups()
        self.file = path and path.strip().removeprefix("{workdir}").lstrip("/\\")
        if self.file and (Path(path.strip()).is_absolute() or ".." in Path(self.file).parts):
            raise InputError(
                f"--output {self.name} must name a file in the call's own directory, so that no "
                f"call reads another's result, but names {path!r}."
            )
        try:
            self._regex = re.compile(pattern, re.MULTILINE)
        except re.error as error:
            raise InputError(
                f"Cannot read the pattern of --output {self.name}: {error}. "
                "Put \\ before a bracket, + or * that stands for itself."
            ) from error

    def extract(self, text: str, all_matches: bool) -> Any:
        """Return the number at the last match in `text`, or with `all_matches` a list of all."""
        pattern, matches = self._regex.pattern, [*self._regex.finditer(text)]
        if not matches:
            hint = " (a bracket needs a \\ before it)" * ("(" in pattern or "[" in pattern)
            raise CallFailedError(f"gave nothing that matches {pattern!r}{hint}")
        return [*map(self._parse_match, matches)] if all_matches else self._parse_match(matches[-1])

    def _parse_match(self, match: re.Match[str]) -> float:
        following = match.string[match.end() : match.end() + 200]
        text = (match[1] or "" if self._regex.groups else following).lstrip(" \t\r\n=:")
        has_decimal_comma = re.match(r"[-+]?\d+,\d", text)
        if has_decimal_comma or not (number := _NUMBER.match(text)):
            excerpt = escape_unprintable(text.partition("\n")[0][:40])
            raise CallFailedError(f"gave {excerpt!r} for {self.name}, which is no plain number")
        return _to_float(number)


def parse_last_line(path: Path, residuals: bool) -> CallOutput:
    """Parse the last line of `path`: a number, a JSON object, or with `residuals` a list."""
    line = "".join(_read_tail(path).strip().splitlines()[-1:]).strip()
    hint = "To look elsewhere, use --output"
    with suppress(ValueError, RecursionError):
        if line.startswith("{"):
            return _parse_json_output(json.loads(line, parse_int=float), residuals)
        matches = [*map(_NUMBER.fullmatch, re.split(r"\s*[,;\s]\s*", line.strip("[] ")))]
        if all(matches):
            values = [_to_float(match) for match in matches if match]
            if residuals or len(values) == 1:
                return CallOutput({"score": values if residuals else values[0]}, {}, {})
            hint = "For several numbers, use --residuals"
    raise CallFailedError(
        'gave no score: its last line must be one number, or a JSON object such as {"drag": 0.3, '
        f'"constraints": [-0.1]}}, but is {escape_unprintable(line[:200])!r}. {hint}'
    )


def _read_tail(path: Path) -> str:
    with path.open("rb") as file:
        file.seek(max(0, file.seek(0, os.SEEK_END) - _TAIL_BYTES))
        return file.read().decode(errors="replace").replace("\r\n", "\n")


def _parse_json_output(outputs: dict[str, Any], residuals: bool) -> CallOutput:
    def pop_constraints(key: str) -> dict[str, Any]:
        if isinstance(values := outputs.pop(key, []), dict):
            return values
        values = values if isinstance(values, list) else [values]
        return {f"{key}[{index}]": value for index, value in enumerate(values)}

    inequalities, equalities = pop_constraints("constraints"), pop_constraints("equalities")
    if list(outputs) == ["scores"] and isinstance(outputs["scores"], dict):
        outputs = outputs["scores"]
    numbers = [*inequalities.values(), *equalities.values()]
    for value in outputs.values():
        numbers += value if residuals and isinstance(value, list) else [value]
    if not outputs or not all(isinstance(number, float) for number in numbers):
        raise ValueError("not all numbers")
    return CallOutput(outputs, inequalities, equalities)


def _to_float(match: re.Match[str]) -> float:
    return float(f"{match[1]}e{match[2] or match[3] or 0}" if match[1] else match[0])


class ExternalProgram:
    """An objective that runs a command, without a shell, once per candidate.

    `scores` names the outputs that are objectives if no expression is. `timeout` is in seconds.
    A checkpoint digests the attributes, so their initial values must not differ on resumption.
    """

    def __init__(
        self,
        template: CommandTemplate,
        formulation: ProblemFormulation,
        patterns: list[OutputPattern],
        scores: list[str],
        residuals: bool,
        timeout: float,
    ) -> None:
        require_positive("--timeout", timeout)
        # A choice variable may act only through the variables that depend on it.
        used = template.used_names | formulation.used_names
        used.update(formulation.variables.parents.values())
        for name in (name for name in formulation.variables.names if name not in used):
            raise InputError(f"--command, or a --template, needs {{{name}}} in it.")
        self.name = Path(template.words[0]).name
        self._template, self._formulation, self._patterns = template, formulation, patterns
        self._requested_scores, self._residuals, self._timeout = scores, residuals, timeout
        self._score_names: list[str] | None = None  # set by the first successful call
        self._failure_count, self._last_error_output = 0, "(none)"
        self._processes: set[subprocess.Popen[bytes]] = set()
        self._is_closed = False

    @contextmanager
    def start_threads(self, jobs: int) -> Iterator[Executor | None]:
        """Yield an executor for `jobs` concurrent calls, or None for one. Exit kills any calls."""
        thread_count = count_workers(jobs)
        with ThreadPoolExecutor(thread_count) as executor:
            try:
                yield executor if thread_count > 1 else None
            finally:
                self._is_closed = True
                for process in [*self._processes]:
                    _stop_process_group(process)

    def __call__(self, candidate: dict[str, Any]) -> Outcome:
        values = self._formulation.variables.expand_mixtures(candidate)
        with tempfile.TemporaryDirectory(prefix="bharal-", ignore_cleanup_errors=True) as root:
            directory, stdout, stderr = (Path(root, name) for name in ("call", "out", "err"))
            directory.mkdir()
            arguments = self._template.build_arguments(values | {_WORKDIR: directory})
            self._template.write_files(directory, values | {_WORKDIR: directory})
            try:
                self._run_process(arguments, directory, stdout, stderr)
                return self._make_outcome(values, self._read_output(stdout, directory))
            except CallFailedError as failure:
                if self._is_closed:
                    return Outcome(math.nan)
                self._failure_count += 1
                call = shlex.join(arguments)
                if self._template.templates:  # the command line may not show the values
                    call += " with " + ", ".join(f"{name}={values[name]}" for name in values)
                notify(f"{call} {failure}. It ranks last.")
                lines = _read_tail(stderr).strip().splitlines()[-20:]
                self._last_error_output = "\n".join(map(escape_unprintable, lines)) or "(none)"
                outputs = {"failure": str(failure)}
        if self._failure_count >= _MAX_INITIAL_FAILURE_COUNT and self._score_names is None:
            raise self.make_failure_error(self._failure_count)
        return Outcome(math.nan, outputs=outputs)

    def make_failure_error(self, call_count: int) -> InputError:
        """Return the error for a command that has failed in all of its `call_count` calls."""
        message = f"The first {call_count} calls all failed. The last one's error output:"
        return InputError(f"{message}\n{self._last_error_output}")

    def _run_process(self, arguments: list[str], cwd: Path, stdout: Path, stderr: Path) -> None:
        with stdout.open("wb") as output_file, stderr.open("wb") as error_file:
            try:
                process = subprocess.Popen(
                    arguments,
                    cwd=cwd if self._template.needs_directory else None,
                    stdin=subprocess.DEVNULL,
                    stdout=output_file,
                    stderr=error_file,
                    start_new_session=True,
                )
            except OSError as error:
                raise InputError(f"Cannot run {arguments[0]!r}: {error.strerror}.") from error
        try:
            self._processes.add(process)
            status = process.wait(0 if self._is_closed else self._timeout)
        except subprocess.TimeoutExpired:
            raise CallFailedError(f"took over {self._timeout:g} s") from None
        finally:
            _stop_process_group(process)
            process.wait()
            self._processes.discard(process)
        if status:
            raise CallFailedError(f"exited with status {status}")

    def _read_output(self, stdout: Path, directory: Path) -> CallOutput:
        if not self._patterns:
            return parse_last_line(stdout, self._residuals)
        texts = {}
        for name in {pattern.file for pattern in self._patterns}:
            try:
                texts[name] = _read_tail(directory / name if name else stdout)
            except OSError as error:
                raise CallFailedError(f"left no file {name} to read ({error.strerror})") from error
        as_list = self._residuals and not self._formulation.objectives
        outputs = {item.name: item.extract(texts[item.file], as_list) for item in self._patterns}
        return CallOutput(outputs, {}, {})

    def _make_outcome(self, values: dict[str, Any], call: CallOutput) -> Outcome:
        formulation, outputs = self._formulation, call.outputs
        inequalities, equalities = formulation.output_constraints
        constrained = formulation.list_outputs([*inequalities, *equalities])
        scores: list[str] = []  # the outputs that are objectives themselves
        if not formulation.objectives:
            unconstrained = [name for name in outputs if name not in constrained] or [*outputs]
            scores = self._requested_scores or self._score_names or unconstrained
        for name in (*formulation.list_outputs(formulation.objectives), *constrained, *scores):
            if name not in outputs and self._score_names is None:
                kind = "score" if name in scores else "variable or output"
                raise make_unknown_name_error(kind, name, [*outputs, *values])
            if name not in outputs:
                raise CallFailedError(f"gave no {name}")
        self._score_names = [*formulation.objective_names] or scores
        bindings, evaluate = outputs | values, formulation.evaluate_constraints
        if scores:
            fun = np.hstack([outputs[name] for name in scores])
        else:
            fun = formulation.evaluate_objectives(bindings)
        return Outcome(
            fun,
            [*evaluate(inequalities, bindings, -math.inf), *call.inequalities.values()],
            [*evaluate(equalities, bindings, 0.0), *call.equalities.values()],
            () if self._residuals else tuple(self._score_names),
            outputs | call.inequalities | call.equalities,
        )


def _stop_process_group(process: subprocess.Popen[bytes]) -> None:
    """Kill `process` and its descendants, even if `process` itself has exited."""
    with suppress(ProcessLookupError, PermissionError):  # all of them have exited
        if os.name == "posix":
            os.killpg(process.pid, signal.SIGKILL)
        else:
            process.kill()
