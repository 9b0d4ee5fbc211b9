"""Databases to run the SQL exports in. Each server starts on loopback, in a temporary directory."""

import contextlib
import csv
import os
import shutil
import socket
import sqlite3
import subprocess
import tempfile
import time
from pathlib import Path


class Database:
    """A connection that loads a CSV file as text, or with column types if `infer_types`."""

    language, quote, placeholder = "sql", '"', "%s"
    number_type, text_type = "DOUBLE PRECISION", "TEXT"

    def __init__(self, connection):
        self.connection = connection

    def run(self, query):
        cursor = self.connection.cursor()
        cursor.execute(query)
        return cursor

    def load(self, path, infer_types):
        with path.open(newline="", encoding="utf-8") as file:
            names, *rows = csv.reader(file)
        column_types = [
            self.infer_type(column) if infer_types else self.text_type
            for column in zip(*rows, strict=True)
        ]
        quoted = [
            self.quote + name.replace(self.quote, self.quote * 2) + self.quote for name in names
        ]
        columns = ", ".join(map(" ".join, zip(quoted, column_types, strict=True)))
        self.run("DROP TABLE IF EXISTS data")
        self.run(f"CREATE TABLE data ({columns})")
        placeholders = ", ".join([self.placeholder] * len(names))
        rows = [
            [self.convert_cell(*pair, infer_types) for pair in zip(row, column_types, strict=True)]
            for row in rows
        ]
        self.connection.cursor().executemany(f"INSERT INTO data VALUES ({placeholders})", rows)

    def infer_type(self, cells):
        if set(cells) <= {"TRUE", "FALSE"}:
            return "BOOLEAN"
        try:
            numbers = [float(cell) for cell in cells if cell]
        except ValueError:
            return self.text_type
        return (
            "INTEGER"
            if all(cell.lstrip("-").isdigit() for cell in cells) and numbers
            else self.number_type
        )

    def convert_cell(self, text, column_type, infer_types):
        return text == "TRUE" if column_type == "BOOLEAN" else text or (None if infer_types else "")

    def predict(self, model):
        cursor = self.run(model.export(self.language))
        assert cursor.description[0][0] == model.target
        return [value for [value] in cursor.fetchall()]


class SQLite(Database):
    placeholder = "?"


class DuckDB(Database):
    def load(self, path, infer_types):
        self.run(
            f"CREATE OR REPLACE TABLE data AS FROM read_csv('{path}', header = true, "
            f"all_varchar = {not infer_types})"
        )


class PostgreSQL(Database):
    language = "postgresql"


class MariaDB(Database):
    language, quote = "mysql", "`"


@contextlib.contextmanager
def open_sqlite():
    with contextlib.closing(sqlite3.connect(":memory:")) as connection:
        yield SQLite(connection)


@contextlib.contextmanager
def open_duckdb():
    import duckdb

    with duckdb.connect() as connection:
        yield DuckDB(connection)


@contextlib.contextmanager
def open_postgresql():
    import psycopg

    search_path = os.pathsep.join(
        [os.environ["PATH"], *map(str, Path("/usr/lib/postgresql").glob("*/bin"))]
    )
    initdb, postgres = (shutil.which(name, path=search_path) for name in ("initdb", "postgres"))
    with _run_server(
        lambda directory: [
            initdb,
            "-D",
            directory,
            "-U",
            "tests",
            "-E",
            "UTF8",
            "--locale=C.UTF-8",
            "-N",
        ],
        lambda directory, port: [
            postgres,
            "-D",
            directory,
            "-h",
            "127.0.0.1",
            "-p",
            str(port),
            "-k",
            "",
        ],
        lambda port: psycopg.connect(
            host="127.0.0.1", port=port, user="tests", dbname="postgres", autocommit=True
        ),
    ) as connection:
        yield PostgreSQL(connection)


@contextlib.contextmanager
def open_mariadb():
    import pymysql

    def make_server_command(directory, port):
        options = ["--no-defaults", "--skip-grant-tables", "--bind-address=127.0.0.1"]
        program = shutil.which("mariadbd") or "/usr/sbin/mariadbd"
        return [
            program,
            *options,
            f"--datadir={directory}",
            f"--port={port}",
            f"--socket={directory}/s",
        ]

    with _run_server(
        lambda directory: ["mkdir", f"{directory}/tests"],
        make_server_command,
        lambda port: pymysql.connect(host="127.0.0.1", port=port, database="tests"),
    ) as connection:
        connection.cursor().execute("ALTER DATABASE tests CHARACTER SET utf8mb4")
        yield MariaDB(connection)


@contextlib.contextmanager
def _run_server(make_setup_command, make_server_command, connect):
    user = "nobody" if os.geteuid() == 0 else None  # neither server runs as root
    with tempfile.TemporaryDirectory() as directory, socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
        probe.close()
        if user:
            shutil.chown(directory, user)
        options = {"user": user, "cwd": directory, "stdout": subprocess.DEVNULL}
        subprocess.run(make_setup_command(directory), check=True, **options)
        with subprocess.Popen(make_server_command(directory, port), **options) as process:
            try:
                with contextlib.closing(
                    _wait_for_connection(process, lambda: connect(port))
                ) as connection:
                    yield connection
            finally:
                process.terminate()


def _wait_for_connection(process, connect):
    for _ in range(600):
        assert process.poll() is None, "the server ended"
        with contextlib.suppress(Exception):
            return connect()
        time.sleep(0.1)
    return connect()
