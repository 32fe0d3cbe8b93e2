"""Real Redis servers on loopback."""

import signal
import subprocess
from contextlib import ExitStack, contextmanager

import redis
from redis.backoff import NoBackoff
from redis.retry import Retry

from harness import toolchain
from harness.ports import reserved_port
from tests.run.runner import state, until

HOST = "127.0.0.1"
# A loaded machine must not look like a server that is down.
PATIENT = "socket_timeout=30"


class Redis:
    """Holds its ports while it is stopped, so that nothing else can answer there."""

    def __init__(self, folder, *options, password=None):
        self._folder, self._options, self._password = folder, list(options), password
        self._cleanup = ExitStack()
        self.port = self.reserve_port()
        self.url = f"redis://{HOST}:{self.port}/0?{PATIENT}"
        self.client = redis.Redis(
            HOST,
            self.port,
            password=password,
            protocol=2,
            decode_responses=True,
            socket_timeout=30,
            retry=Retry(NoBackoff(), 1),
        )
        self._cleanup.callback(self.client.close)

    def reserve_port(self):
        return self._cleanup.enter_context(reserved_port())

    def configure(self, *options):
        self._options += map(str, options)

    def __enter__(self):
        self.start()
        return self

    def __exit__(self, *exc):
        self._cleanup.close()

    def start(self):
        self._folder.mkdir(exist_ok=True)
        command = [toolchain.redis_server(), "--bind", HOST, "--port", str(self.port), "--save", ""]
        command += ["--requirepass", self._password] if self._password else []
        self._process = subprocess.Popen(
            [*command, *self._options], cwd=self._folder, stdout=subprocess.DEVNULL
        )
        self._cleanup.callback(self._process.wait)
        self._cleanup.callback(self._process.kill)
        until(self._answers)

    def _answers(self):
        assert self._process.poll() is None, "redis-server did not start"
        try:
            return self.client.ping()
        except redis.ConnectionError:
            return False

    @contextmanager
    def stopped(self):
        """It comes back with its data, but without its connections and scripts."""
        self.client.save()
        self._process.kill()
        self._process.wait()
        yield
        self.start()

    def restart_empty(self):
        self._process.kill()
        self._process.wait()
        self.start()

    @contextmanager
    def full(self):
        self.client.config_set("maxmemory", 1)
        yield
        self.client.config_set("maxmemory", 0)

    @contextmanager
    def replica(self):
        """Of a port where nothing listens, so it keeps its data."""
        self.client.execute_command("REPLICAOF", HOST, self.reserve_port())
        yield
        self.client.execute_command("REPLICAOF", "NO", "ONE")

    @contextmanager
    def paused(self):
        """What is sent to it meanwhile is carried out afterwards."""
        self._process.send_signal(signal.SIGSTOP)
        until(lambda: state(self._process.pid) == "T")
        yield
        self._process.send_signal(signal.SIGCONT)


@contextmanager
def cluster(folder, tls=()):
    """Two nodes, each with half of the slots. With `tls` options, each also has a `tls_port`."""
    with ExitStack() as stack:
        nodes, buses = [], []
        for index in range(2):
            node = Redis(folder / f"node-{index}", "--cluster-enabled", "yes")
            buses.append(node.reserve_port())
            node.configure("--cluster-port", buses[-1])
            if tls:
                node.tls_port = node.reserve_port()
                node.configure("--tls-port", node.tls_port, "--tls-cluster", "yes", *tls)
            nodes.append(stack.enter_context(node))
            slots = range(index * 8192, (index + 1) * 8192)
            node.client.execute_command("CLUSTER", "ADDSLOTS", *slots)
        nodes[0].client.execute_command("CLUSTER", "MEET", HOST, nodes[1].port, buses[1])
        for node in nodes:
            until(lambda n=node: "state:ok" in n.client.execute_command("CLUSTER", "INFO"))
        yield nodes


def certify(folder, name=f"IP:{HOST}"):
    """Returns a self-signed certificate, and the options with which a server uses it."""
    key, certificate = folder / "key.pem", folder / "certificate.pem"
    request = "openssl req -x509 -newkey rsa:2048 -nodes -days 1 -subj /CN=ledger -addext"
    subprocess.run(
        [*request.split(), f"subjectAltName={name}", "-keyout", key, "-out", certificate],
        check=True,
        capture_output=True,
    )
    files = "--tls-cert-file", certificate, "--tls-ca-cert-file", certificate, "--tls-key-file", key
    return certificate, (*files, "--tls-auth-clients", "no")


def with_tls(folder):
    """A server, its TLS port, and its certificate."""
    (certificate, options), server = certify(folder), Redis(folder)
    port = server.reserve_port()
    server.configure("--tls-port", port, *options)
    return server, port, certificate
