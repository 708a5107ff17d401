"""Database fixtures. Each server runs in a temporary directory, on a free port of the loopback interface."""

import os
import shutil
import socket
import sqlite3
import subprocess
import sys
import tempfile
import time
from contextlib import closing, contextmanager, suppress
from pathlib import Path

import duckdb
import numpy as np
import polars as pl
import pytest

SQL_TYPES = {
    pl.Float64: "DOUBLE PRECISION",
    pl.Int64: "BIGINT",
    pl.String: "TEXT",
    pl.Date: "DATE",
    pl.Boolean: "BOOLEAN",
}
IS_ROOT = hasattr(os, "geteuid") and os.geteuid() == 0


class DbApiDatabase:
    """Evaluates SQL expressions on a Polars frame, through a DB-API connection."""

    def __init__(self, dialect, connection, placeholder="?", quote='"'):
        self.dialect, self.connection, self.placeholder, self.quote = dialect, connection, placeholder, quote

    def select(self, expressions, frame):
        """Return the value of each expression in each row, shape (n_rows, n_expressions). NULL becomes NaN."""
        cursor, quote = self.connection.cursor(), self.quote
        columns = [
            f"{quote}{name.replace(quote, 2 * quote)}{quote} {SQL_TYPES[type(dtype)]}"
            for name, dtype in frame.schema.items()
        ]
        cursor.execute("DROP TABLE IF EXISTS scores")
        cursor.execute(f"CREATE TABLE scores ({', '.join(columns)}, row_index INT)")
        rows = frame.with_columns(pl.col(pl.Date).cast(str), row_index=pl.int_range(len(frame))).rows()
        placeholders = ", ".join([self.placeholder] * (frame.width + 1))
        cursor.executemany(f"INSERT INTO scores VALUES ({placeholders})", rows)
        cursor.execute(f"SELECT {', '.join(expressions)} FROM scores ORDER BY row_index")
        return np.array(cursor.fetchall(), float)


class SparkDatabase:
    dialect = "spark"

    def __init__(self, session):
        self.session = session

    def select(self, expressions, frame):
        self.session.createDataFrame(frame.to_arrow()).coalesce(1).createOrReplaceTempView("scores")
        return np.array(self.session.sql(f"SELECT {', '.join(expressions)} FROM scores").collect(), float)


@contextmanager
def open_memory_database(dialect):
    with closing({"sqlite": sqlite3, "duckdb": duckdb}[dialect].connect(":memory:")) as connection:
        yield DbApiDatabase(dialect, connection)


def find_executable(name):
    path = shutil.which(name) or max(Path("/usr/lib/postgresql").glob(f"*/bin/{name}"), default=None)
    return str(Path(path).resolve()) if path else pytest.skip(f"{name} is not installed")


@contextmanager
def run_server(build_commands, connect):
    """Start a database server, and yield a connection to it.

    Args:
        build_commands: Takes a directory and a port. Yields any setup commands, and then the server's command.
        connect: Takes the port, and returns a connection.
    """
    user = "nobody" if IS_ROOT else None  # neither server runs as root
    with tempfile.TemporaryDirectory() as directory, socket.socket() as port_socket:
        if user:
            shutil.chown(directory, user)
        port_socket.bind(("127.0.0.1", 0))
        port = port_socket.getsockname()[1]
        port_socket.close()
        *setup_commands, server_command = build_commands(directory, port)
        for command in setup_commands:
            subprocess.run(command, user=user, cwd=directory, check=True, capture_output=True)
        with subprocess.Popen(server_command, user=user, cwd=directory, stderr=subprocess.DEVNULL) as process:
            try:
                with closing(wait_for_connection(lambda: connect(port), process)) as connection:
                    yield connection
            finally:
                process.terminate()


def wait_for_connection(connect, process):
    for _ in range(300):
        assert process.poll() is None, "the server has stopped"
        with suppress(Exception):
            return connect()
        time.sleep(0.2)
    return connect()


@pytest.fixture(scope="session")
def postgresql():
    psycopg, initdb, postgres = pytest.importorskip("psycopg"), find_executable("initdb"), find_executable("postgres")

    def build_commands(directory, port):
        yield [initdb, "-D", f"{directory}/data", "-U", "test", "-A", "trust", "-E", "UTF8", "--no-sync"]
        yield [postgres, "-D", f"{directory}/data", "-h", "127.0.0.1", "-p", str(port), "-k", directory]

    def connect(port):
        return psycopg.connect(host="127.0.0.1", port=port, user="test", dbname="postgres", autocommit=True)

    with run_server(build_commands, connect) as connection:
        yield DbApiDatabase("postgresql", connection, "%s")


@pytest.fixture(scope="session")
def mysql():
    pymysql, mysqld = pytest.importorskip("pymysql"), find_executable("mysqld")
    is_mariadb = "MariaDB" in subprocess.run([mysqld, "--version"], capture_output=True, text=True).stdout

    def build_commands(directory, port):
        data_directory = directory if is_mariadb else f"{directory}/data"
        base_command = [mysqld, "--no-defaults", f"--datadir={data_directory}", f"--socket={directory}.sock"]
        if not is_mariadb:
            yield [*base_command, "--initialize-insecure"]
        vendor_option = "--skip-grant-tables" if is_mariadb else "--mysqlx=OFF"
        yield [*base_command, "--bind-address=127.0.0.1", f"--port={port}", vendor_option]

    with run_server(
        build_commands, lambda port: pymysql.connect(host="127.0.0.1", port=port, user="root")
    ) as connection:
        connection.cursor().execute("CREATE DATABASE test CHARACTER SET utf8mb4")
        connection.select_db("test")
        yield DbApiDatabase("mysql", connection, "%s", "`")


@pytest.fixture(scope="session")
def spark_session():
    sql = pytest.importorskip("pyspark.sql")
    os.environ["PYSPARK_PYTHON"] = sys.executable
    builder = sql.SparkSession.builder.master("local[2]").config("spark.ui.enabled", "false")
    builder = builder.config("spark.driver.host", "127.0.0.1").config("spark.driver.bindAddress", "127.0.0.1")
    session = builder.getOrCreate()
    yield session
    session.stop()


@pytest.fixture(params=["sqlite", "duckdb", "postgresql", "mysql", "spark"])
def database(request):
    if request.param in ("sqlite", "duckdb"):
        with open_memory_database(request.param) as database:
            yield database
    elif request.param == "spark":
        yield SparkDatabase(request.getfixturevalue("spark_session"))
    else:
        yield request.getfixturevalue(request.param)
