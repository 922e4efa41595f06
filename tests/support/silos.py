"""Real roles, each started with the real command in a folder of its own, and in a network namespace if asked."""

import json
import shutil
from contextlib import suppress

import fedwitness
from fedwitness.deployment.admission import Enrolment
from fedwitness.deployment.config import CONFIGS, ServerConfig
from fedwitness.deployment.owner import Owner
from fedwitness.network.fabric.plan import free_port
from fedwitness.network.namespaces import Namespace
from tests.support import warm
from tests.support.running import COMMAND, cli, read_metrics, wait_until, write


class Switch:
    """A bridge in a namespace of its own, with no link to this host's network."""

    def __init__(self):
        self._middle, self._ends = Namespace(), []
        self._middle.run("ip", "-batch", "-", script="link add bridge type bridge\nlink set bridge up")

    def plug_in(self):
        self._ends.append(end := Namespace())
        n = len(self._ends)
        cable = f"link add port{n} type veth peer name eth0 netns /proc/self/fd/{end.descriptor}"
        script = f"{cable}\nlink set port{n} master bridge up"
        self._middle.run("ip", "-batch", "-", script=script, shared=[end.descriptor])
        end.run("ip", "-batch", "-", script=f"link set lo up\naddress add 10.7.0.{n}/24 dev eth0\nlink set eth0 up")
        return end, f"10.7.0.{n}:7000"

    def close(self):
        for namespace in self._middle, *self._ends:
            namespace.close()


class Silo:
    def __init__(self, folder, role, namespace, address):
        self.folder, self.role, self.name = folder, role, folder.name
        self.namespace, self.address = namespace, address
        self.config, self.state = folder / "config.yaml", folder / "state"
        self.process = None

    def configure(self, **keys):
        write(self.config, json.dumps({"name": self.name, "address": self.address, "folder": "state"} | keys))
        return self

    def there(self, job):
        return self.namespace.call(job) if self.namespace else job()

    def start(self):
        with (self.folder / "log").open("a") as log:
            command = [*COMMAND, "serve", self.role, self.config]
            self.process = self.there(lambda: warm.popen(command, warm.SILO_MODULES, stdout=log, stderr=log))
        return self

    @property
    def log(self):
        return (self.folder / "log").read_text()

    def says(self, text, times=1):
        wait_until(lambda: self.log.count(text) >= times or self.process.poll() is not None, 180)
        assert self.log.count(text) >= times, self.log

    def ends(self, code=0):
        assert self.process.wait(180) == code, self.log
        assert "Traceback" not in self.log

    def kill(self):
        if self.process:
            self.process.kill()
            self.process.wait()

    def health(self, code=0):
        return json.loads(self.there(lambda: cli("silo", "health", self.role, self.config, code=code)).stdout or "null")


class Consortium:
    """`node_keys` go into the config of the server and of each client."""

    def __init__(self, folder, switch=None, **node_keys):
        self.folder, self._switch, self.silos = folder, switch, []
        self.node_keys = {"data": "mnist-sample"} | node_keys
        self.gateway, self.server = self.add("gateway", "gateway"), self.add("server", "server")

    def add(self, role, name):
        place = self._switch.plug_in() if self._switch else (None, f"127.0.0.1:{free_port()}")
        self.silos.append(silo := Silo(self.folder / name, role, *place))
        return silo

    def serving(self, **keys):
        return self.server.configure(**{"gateway": self.gateway.address} | self.node_keys | keys)

    def client(self, name, **keys):
        return self.add("client", name).configure(**{"gateway": self.gateway.address} | self.node_keys | keys)

    def admit(self, *silos):
        """By post: one file goes to the owner, and one comes back."""
        for silo in silos:
            wait_until((silo.folder / f"{silo.name}.request").exists, 180)
        cli(
            "silo",
            "admit",
            self.server.config,
            *(shutil.copy(s.folder / f"{s.name}.request", self.server.folder) for s in silos),
        )
        for silo in silos:
            shutil.copy(self.server.folder / f"{silo.name}.admission", silo.folder)

    def enrol(self, *silos):
        """Admits in this process, which is quicker than by post."""
        requests = [Enrolment(CONFIGS[silo.role].read(silo.config)).request_file for silo in silos]
        Owner(ServerConfig.read(self.server.config)).admit(requests)

    def start_with(self, *clients):
        self.enrol(self.gateway, *clients)
        for silo in self.server, self.gateway, *clients:
            silo.start()

    def rounds(self):
        with suppress(FileNotFoundError):
            return read_metrics(self.server.state)
        return []

    def run_folder(self):
        """Stops the gateway. The server's folder has its own copy of the ledger."""
        self.gateway.process.terminate()
        self.gateway.ends()
        return self.server.state

    def audit(self, **options):
        """As the docs say to do it. The options are those of `evidence`."""
        out = self.folder / "evidence"
        fedwitness.evidence(self.server.state, out, ledger=self.gateway.state, **options)
        return fedwitness.audit(out, self.gateway.state / "checkpoint.json")

    def close(self):
        for silo in self.silos:
            silo.kill()
