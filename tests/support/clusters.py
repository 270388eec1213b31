"""Real clusters on this machine, each in network namespaces of its own."""

import json
import shutil
import subprocess
import time
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

import psutil
import pytest

from support.configs import command

SLURM_SCRIPT = Path(__file__).parents[2] / "scripts/local-slurm.sh"


def need(*programs):
    if missing := [name for name in ("unshare", "nsenter", "ip", *programs) if not shutil.which(name)]:
        pytest.skip(f"{', '.join(missing)} not installed")
    if subprocess.run(["unshare", "--net", "--uts", "true"], capture_output=True).returncode:
        pytest.skip("no right to make network namespaces")


def eventually(look, seconds=120):
    deadline = time.monotonic() + seconds
    while not (found := look()):
        assert time.monotonic() < deadline, "it did not happen in time"
        time.sleep(0.05)
    return found


def steps_done(run_dir):
    path = Path(run_dir, "metrics.jsonl")
    return path.read_text().count("\n") if path.exists() else 0


def ranks_writing_to(log):
    found = []
    for process in psutil.process_iter():
        with suppress(OSError):
            found += [process] * (Path(f"/proc/{process.pid}/fd/1").readlink() == log)
    return found


class LoginNode:
    def __init__(self, enter):
        self._enter = enter

    def start(self, *words, **options):
        streams = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
        return subprocess.Popen([*self._enter, *map(str, words)], **streams, **options)

    def run(self, *words, **options):
        process = self.start(*words, **options)
        output, errors = process.communicate(timeout=400)
        assert process.returncode == 0, output + errors
        return output

    def shardsmith(self, *arguments, **options):
        return json.loads(self.run(*command(*arguments, "--json"), **options))


@contextmanager
def _running(*words, **options):
    with subprocess.Popen(words, **options) as process:
        try:
            yield process
        finally:
            process.terminate()


@contextmanager
def slurm_cluster(folder):
    need("slurmctld", "slurmd", "sbatch", "munged")
    with _running(SLURM_SCRIPT, folder, stdout=subprocess.PIPE, text=True) as script:
        assert script.stdout.readline() == "ready\n"
        yield LoginNode([folder / "enter"])


class BareCluster(LoginNode):
    """Hosts on a bridge in the login node, with nothing by which one could start a process on another."""

    def __init__(self, stack):
        self._stack, self._hosts = stack, {}
        self._login = self._new_namespace("login")
        super().__init__(self._login.enter)
        self.run("sh", "-ec", "ip link add switch type bridge; ip addr add 10.0.0.254/24 dev switch")
        self.run("ip", "link", "set", "switch", "up")

    def _new_namespace(self, name):
        start = f"hostname {name}; ip link set lo up; echo; exec sleep infinity"
        holder = self._stack.enter_context(_running("unshare", "--net", "--uts", "sh", "-c", start, stdout=-1))
        holder.stdout.readline()
        holder.enter = ["nsenter", "--target", str(holder.pid), "--net", "--uts"]
        return holder

    def add_host(self, number):
        name = f"host{number}"
        host = self._hosts[name] = self._new_namespace(name)
        self.run("sh", "-ec", f"ip link add {name} type veth peer name eth0 netns {host.pid}")
        self.run("ip", "link", "set", name, "master", "switch", "up")
        self.on(name, "sh", "-ec", f"ip addr add 10.0.0.{number}/24 dev eth0; ip link set eth0 up")
        return host

    def on(self, host, *words):
        return LoginNode(self._hosts[host].enter).run(*words)

    def start_on(self, host, *words, **options):
        return LoginNode(self._hosts[host].enter).start(*words, **options)

    def processes(self, *names):
        """All that a job has on these hosts, or on any."""
        hosts, found = [self._hosts[name] for name in names or self._hosts], []
        spaces = {Path(f"/proc/{host.pid}/ns/net").readlink() for host in hosts}
        for process in psutil.process_iter():
            with suppress(OSError, psutil.Error):
                is_ours = process.name() not in ("sshd", "sleep") and process.status() != psutil.STATUS_ZOMBIE
                found += [process] * (is_ours and Path(f"/proc/{process.pid}/ns/net").readlink() in spaces)
        return found


class SshCluster(BareCluster):
    """host1, host2 and host3, each with a real sshd."""

    def __init__(self, folder, stack):
        super().__init__(stack)
        self._folder = folder
        for key in ("host_key", "user_key"):
            self.run("ssh-keygen", "-q", "-t", "ed25519", "-N", "", "-f", folder / key)
        Path("/run/sshd").mkdir(exist_ok=True)
        names = "".join(f"Host host{n}\n  HostName 10.0.0.{n}\n" for n in (1, 2, 3))
        (folder / "known_hosts").write_text(f"* {(folder / 'host_key.pub').read_text()}")
        trust = f"Host *\n  IdentityFile {folder}/user_key\n  UserKnownHostsFile {folder}/known_hosts\n"
        self.ssh_config = folder / "ssh_config"
        self.ssh_config.write_text(names + trust)
        for number in (1, 2, 3):
            self._add_ssh_host(number)

    def _add_ssh_host(self, number):
        name = f"host{number}"
        host = self.add_host(number)
        settings = [f"HostKey={self._folder}/host_key", f"AuthorizedKeysFile={self._folder}/user_key.pub"]
        settings += ["StrictModes=no", "PidFile=none", "PasswordAuthentication=no"]
        sshd = [shutil.which("sshd"), "-D", "-f", "/dev/null", *(f"-o{one}" for one in settings)]
        host.sshd = self._stack.enter_context(_running(*host.enter, *sshd))
        eventually(lambda: ":22" in self.on(name, "ss", "--listening", "--tcp", "--numeric"))

    def settings(self, folder, *hosts, slots=1):
        (hostfile := folder / "hostfile").write_text("".join(f"{host} slots={slots}\n" for host in hosts))
        return {"cluster": {"hostfile": str(hostfile), "ssh_options": ["-F", str(self.ssh_config)]}}

    @contextmanager
    def throttled(self, host, rate):
        """Both ways."""
        limit = ["root", "tbf", "rate", rate, "burst", "32kb", "latency", "200ms"]
        self.on(host, "tc", "qdisc", "add", "dev", "eth0", *limit)
        self.run("tc", "qdisc", "add", "dev", host, *limit)
        try:
            yield
        finally:
            self.on(host, "tc", "qdisc", "del", "dev", "eth0", "root")
            self.run("tc", "qdisc", "del", "dev", host, "root")


@contextmanager
def bare_cluster(num_hosts):
    need()
    with ExitStack() as stack:
        cluster = BareCluster(stack)
        for number in range(1, num_hosts + 1):
            cluster.add_host(number)
        yield cluster


@contextmanager
def ssh_cluster(folder):
    need("sshd", "ssh", "tc")
    with ExitStack() as stack:
        yield SshCluster(folder, stack)
