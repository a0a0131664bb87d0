"""Hosts in network namespaces of their own, on one bridge, with a hosts file for their DNS."""

import subprocess

from kvd.bench import launch

from . import programs
from .daemons import SECRET, until

PORT = 7471


class Network:
    def __init__(self, daemons):
        programs.require_namespaces()
        self._daemons, self._count = daemons, 0
        self._hosts, self.secret, conf = (
            daemons.directory / name for name in ("hosts", "secret", "host.conf")
        )
        self._hosts.touch()
        self.name()
        self.secret.write_text(SECRET)
        conf.write_text("multi on\n")
        self.hub = self._namespace("unshare", "--map-root-user", "--net", "--mount")
        run(
            self.hub,
            f"mount --bind {self._hosts} /etc/hosts",
            f"mount --bind {conf} /etc/host.conf",
        )
        run(
            self.hub,
            "ip link add hub type bridge",
            "ip address add 10.7.0.254/24 dev hub",
            "ip link set hub up",
        )

    def name(self, **addresses):
        """Rewritten in place, as it is mounted, and at one length, so that it is never empty."""
        addresses["localhost"] = ["127.0.0.1"]
        with self._hosts.open("r+") as file:
            file.write(
                "".join(
                    f"{host} {name}\n" for name, hosts in addresses.items() for host in hosts
                ).ljust(999)
            )

    def host(self, *addresses):
        """The command prefix of a new host. The n-th is 10.7.0.n and fd07::n by default."""
        number = self._count = self._count + 1
        host = self._namespace(*self.hub, "unshare", "--net", "--mount")
        run(host, "mount -t sysfs sysfs /sys")  # where UCX lists the interfaces
        link = (
            f"ip link add port{number} type veth peer name eth0 netns {host[1].partition('=')[2]}"
        )
        run(self.hub, link, f"ip link set port{number} master hub up")
        for each in addresses or (f"10.7.0.{number}/24", f"fd07::{number}/64 nodad"):
            run(host, f"ip address add {each} dev eth0")
        bring_up(host, "eth0")
        return host

    def member(self, *flags, listen="0.0.0.0", **keywords):
        common = f"--listen={listen}:{PORT}", f"--secret-file={self.secret}", "--peer-refresh=500ms"
        return self._daemons.start(*common, *flags, prefix=self.host(), **keywords)

    def cut_off(self, *numbers):
        """They still reach each other."""
        run(self.hub, "ip link add island type bridge", "ip link set island up")
        run(self.hub, *(f"ip link set port{number} master island" for number in numbers))

    def heal(self, *numbers):
        run(
            self.hub,
            *(f"ip link set port{number} master hub" for number in numbers),
            "ip link delete island",
        )

    def _namespace(self, *command):
        log = self._daemons.directory / f"namespace{self._count}.log"
        script = "ip link set lo up && echo ready && exec sleep infinity"
        process = self._daemons.enter_context(launch.child([*command, "sh", "-c", script], log))
        assert until(log.read_text) == "ready\n"
        return (
            "nsenter",
            f"--target={process.pid}",
            "--user",
            "--net",
            "--mount",
            "--preserve-credentials",
            "--wd=.",
        )


def bring_up(host, interface):
    run(
        host,
        f"ip link set {interface} up",
        f"until ip link show {interface} | grep -q 'state UP'; do sleep 0.02; done",
    )


def run(host, *commands):
    subprocess.run([*host, "sh", "-ec", "\n".join(commands)], check=True, timeout=60)
