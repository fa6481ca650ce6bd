"""Real database servers, each in a scratch folder on a free port."""

import os
import shutil
import signal
import socket
import subprocess
import sys
import tempfile
import time
from contextlib import closing, contextmanager
from glob import glob
from itertools import count
from pathlib import Path

import psycopg
import pymysql

_PATH = os.pathsep.join([os.environ["PATH"], "/usr/sbin", *glob("/usr/lib/postgresql/*/bin")])


class MissingServerError(Exception):
    pass


def _program(*names):
    for name in names:
        if found := shutil.which(name, path=_PATH):
            return found
    raise MissingServerError(f"{names[0]} is not installed")


class Server:
    """`start` and `stop` can be repeated: the data stays."""

    # A signal that is a crash to the clients, and leaves no child behind.
    crash = signal.SIGKILL

    def __init__(self, folder, port):
        self.folder = folder
        self.port = port
        self._names = (f"db{number}" for number in count())
        self._process = None
        # The servers refuse to run as root.
        self._options = {"cwd": folder, "user": "nobody" if os.geteuid() == 0 else None}
        if os.geteuid() == 0:
            shutil.chown(folder, "nobody")

    def install(self):
        pass

    def _check_call(self, *command):
        subprocess.run(command, check=True, capture_output=True, **self._options)

    def make_certificate(self, name):
        """Write `cert` and `key`, for a subject such as `IP:127.0.0.1`. Return the first's path."""
        request = "req -x509 -newkey rsa:2048 -nodes -subj /CN=test -keyout key -out cert -addext"
        self._check_call(_program("openssl"), *request.split(), f"subjectAltName={name}")
        return self.folder / "cert"

    def start(self):
        with (self.folder / "log").open("ab") as log:
            self._process = subprocess.Popen(
                self.command(), stdout=log, stderr=log, **self._options
            )
        for _ in range(600):
            try:
                return self.ping()
            except (OSError, psycopg.Error, pymysql.Error):
                if self._process.poll() is not None:
                    break
                time.sleep(0.05)
        raise RuntimeError((self.folder / "log").read_text())

    def stop(self):
        if self._process is not None:
            self._process.send_signal(self.crash)
            self._process.wait()


class Postgresql(Server):
    crash = signal.SIGQUIT

    def install(self):
        self._check_call(_program("initdb"), "-N", "-U", "app", "-A", "trust", "-E", "UTF8", "data")

    def command(self):
        # Beside initdb, since a wrapper on PATH may be of another version.
        postgres = Path(_program("initdb")).resolve().with_name("postgres")
        return [postgres, "-D", "data", "-h", "127.0.0.1", "-p", str(self.port), "-k", ""]

    def execute(self, statement, database="postgres"):
        with psycopg.connect(self.url(database), autocommit=True) as connection:
            cursor = connection.execute(statement)
            return cursor.fetchall() if cursor.description else None

    def ping(self):
        self.execute("SELECT 1")

    def url(self, database):
        return f"postgresql://app@127.0.0.1:{self.port}/{database}"

    def new_database(self):
        name = next(self._names)
        # A collation that does not order by bytes, as most hosts have.
        self.execute(
            f"CREATE DATABASE {name} TEMPLATE template0 LOCALE_PROVIDER icu ICU_LOCALE 'en'"
        )
        return self.url(name)


class Pgbouncer(Postgresql):
    """PgBouncer in transaction mode, in front of `behind`. Its clients must use TLS."""

    crash = signal.SIGKILL

    def __init__(self, folder, port, behind):
        super().__init__(folder, port)
        self.behind = behind

    def install(self):
        self.make_certificate("IP:127.0.0.1")
        settings = {
            "listen_addr": "127.0.0.1",
            "listen_port": self.port,
            "unix_socket_dir": "",
            "auth_type": "any",
            "pool_mode": "transaction",
            # Few backends, used in rotation, so that a client seldom gets the same one twice.
            "default_pool_size": 3,
            "server_round_robin": 1,
            "server_idle_timeout": 2,
            "client_tls_sslmode": "require",
            "client_tls_cert_file": "cert",
            "client_tls_key_file": "key",
        }
        lines = [
            "[databases]",
            f"* = host=127.0.0.1 port={self.behind.port} user=app",
            "[pgbouncer]",
            *(f"{name} = {value}" for name, value in settings.items()),
        ]
        (self.folder / "pgbouncer.ini").write_text("\n".join(lines) + "\n")

    def command(self):
        return [_program("pgbouncer"), "pgbouncer.ini"]

    def new_database(self):
        return self.url(self.behind.new_database().rpartition("/")[2])


class Mariadb(Server):
    def _settings(self):
        return ["--no-defaults", f"--datadir={self.folder}/data", "--innodb-log-file-size=16M"]

    def install(self):
        installer = _program("mariadb-install-db")
        self._check_call(installer, *self._settings(), "--auth-root-authentication-method=normal")

    def _address(self):
        return ["--bind-address=127.0.0.1", f"--port={self.port}", f"--socket={self.folder}/s"]

    def command(self):
        return [_program("mariadbd"), *self._settings(), *self._address()]

    def execute(self, statement, database=None):
        connection = pymysql.connect(
            host="127.0.0.1", port=self.port, user="root", database=database, autocommit=True
        )
        with closing(connection), connection.cursor() as cursor:
            cursor.execute(statement)
            return cursor.fetchall()

    def ping(self):
        self.execute("SELECT 1")

    def new_database(self):
        name = next(self._names)
        # The worst case: it ignores case, accents and trailing spaces, and cannot hold emoji.
        self.execute(f"CREATE DATABASE {name} COLLATE latin1_swedish_ci")
        return f"mysql://root@127.0.0.1:{self.port}/{name}"


class Mysql(Mariadb):
    """MySQL itself. `MYSQLD` names its program, since MariaDB installs a `mysqld` too."""

    def __init__(self, folder, port):
        super().__init__(folder, port)
        # It runs as root if asked to, and `nobody` may be unable to reach the program.
        self._options["user"] = None

    def _mysqld(self):
        if not (program := os.environ.get("MYSQLD")):
            raise MissingServerError("MYSQLD does not name MySQL's server")
        as_root = ["--user=root"] if os.geteuid() == 0 else []
        small = ["--innodb-redo-log-capacity=16M", "--performance-schema=OFF", "--skip-log-bin"]
        return [program, "--no-defaults", f"--datadir={self.folder}/data", *as_root, *small]

    def install(self):
        self._check_call(*self._mysqld(), "--initialize-insecure")

    def command(self):
        return [*self._mysqld(), *self._address(), "--mysqlx=OFF"]


class Redis(Server):
    def command(self):
        durable = ["--appendonly", "yes", "--appendfsync", "always", "--databases", "4096"]
        return [_program("redis-server"), "--bind", "127.0.0.1", "--port", str(self.port), *durable]

    def execute(self, command):
        with socket.create_connection(("127.0.0.1", self.port)) as connection:
            connection.sendall(f"{command}\r\n".encode())
            return connection.recv(65536).decode()

    def ping(self):
        if not self.execute("PING").startswith("+"):
            raise ConnectionError("Still loading.")

    def new_database(self):
        return f"redis://127.0.0.1:{self.port}/{next(self._names).removeprefix('db')}"


KINDS = {"postgresql": Postgresql, "mysql": Mariadb, "redis": Redis}
# These run the conformance suite and tests of their own, but not every test of a database.
VARIANTS = {"mysql9": Mysql, "pgbouncer": Pgbouncer}


@contextmanager
def reserved_port():
    """Give a free port, and keep parallel tests from being handed it while its server is down."""
    with socket.socket() as holder:
        holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        holder.bind(("127.0.0.1", 0))
        port = holder.getsockname()[1]
        # Only Linux lets a server listen on an address that another socket is bound to.
        if sys.platform != "linux":
            holder.close()
        yield port


@contextmanager
def running(kind, *arguments):
    with tempfile.TemporaryDirectory(prefix=f"runtime-{kind}-") as folder, reserved_port() as port:
        server = (KINDS | VARIANTS)[kind](Path(folder), port, *arguments)
        try:
            server.install()
            server.start()
            yield server
        finally:
            server.stop()
