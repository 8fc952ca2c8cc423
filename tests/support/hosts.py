"""Several hosts on one machine: network namespaces on a bridge that leads nowhere else."""

import os
import shutil
import socket
import subprocess

from support.mesh import AFMESH, HandMadeMesh

AVAILABLE = bool(os.geteuid() == 0 and shutil.which("ip") and shutil.which("unshare"))
HUB = "10.77.0.1"


def _ip(words):
    subprocess.run(["ip", *words.split()], check=True)


class Hosts(HandMadeMesh):
    """The registry and the router live on the hub, and each worker on a host of its own."""

    def __init__(self, model, *registry_flags):
        super().__init__(model, *registry_flags, "--host", HUB, env={"AFMESH_MESH_TOKEN": "a-test-token"})
        self.registry_host = HUB
        self._ports = {}
        self._hub = self._namespace("hub")
        for words in ("link add bridge type bridge", f"addr add {HUB}/24 dev bridge", "link set bridge up"):
            _ip(f"-n {self._hub} {words}")
        self.start("registry", command=self._inside(self._hub))
        # Made here and handed in, so that the tests reach the router over loopback.
        with socket.create_server(("127.0.0.1", self.http_port)) as listener:
            fd = listener.fileno()
            self.start("router", "--http-fd", fd, command=self._inside(self._hub), pass_fds=[fd])

    def _namespace(self, name):
        name = f"afmesh-{os.getpid()}-{name}"
        _ip(f"netns add {name}")
        self.callback(_ip, f"netns delete {name}")
        _ip(f"-n {name} link set lo up")
        return name

    @staticmethod
    def _inside(namespace):
        return ["ip", "netns", "exec", namespace, "unshare", "--ipc", *AFMESH]  # no shared memory between hosts

    def start_worker(self, role, *flags):
        number = len(self._ports) + 2
        namespace, port = self._namespace(number), f"port{number}"
        _ip(f"-n {self._hub} link add {port} type veth peer name eth0 netns {namespace}")
        _ip(f"-n {self._hub} link set {port} master bridge up")
        _ip(f"-n {namespace} addr add 10.77.0.{number}/24 dev eth0")
        _ip(f"-n {namespace} link set eth0 up")
        worker = self.start(role, *flags, command=self._inside(namespace))
        self._ports[worker.pid] = port
        return worker

    def cut(self, worker):
        """Its packets vanish, with no error to either side."""
        _ip(f"-n {self._hub} link set {self._ports[worker.pid]} nomaster")

    def mend(self, worker):
        _ip(f"-n {self._hub} link set {self._ports[worker.pid]} master bridge")
