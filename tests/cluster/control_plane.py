"""A real etcd, API server and controller manager on loopback, with RBAC on."""

import contextlib
import secrets
import ssl
import subprocess

import httpx
import trustme
import yaml

from tectum.runtime.addresses import free_ports
from tests.support.server import eventually
from tests.support.tools import run, tool

_CONTROLLERS = "deployment,replicaset,serviceaccount,garbagecollector"


class ControlPlane(contextlib.ExitStack):
    def __init__(self, folder):
        super().__init__()
        self.folder = folder
        self._etcd_port, peer_port, self._port = free_ports(3)
        authority, token = trustme.CA(), secrets.token_hex()
        authority.cert_pem.write_to_path(folder / "ca.crt")
        authority.issue_cert("127.0.0.1").private_key_and_cert_chain_pem.write_to_path(
            folder / "api.pem"
        )
        authority.private_key_pem.write_to_path(folder / "accounts.key")
        (folder / "tokens.csv").write_text(f"{token},admin,admin,system:masters\n")
        self.kubeconfig = self.write_kubeconfig(folder / "admin.yaml", token)
        self.api = self.enter_context(
            httpx.Client(
                base_url=f"https://127.0.0.1:{self._port}",
                verify=ssl.create_default_context(cafile=folder / "ca.crt"),
                headers={"authorization": f"Bearer {token}"},
                timeout=60,
                trust_env=False,
            )
        )
        clients, peers = (f"http://127.0.0.1:{port}" for port in (self._etcd_port, peer_port))
        self._start(
            "etcd",
            *(f"--{flag}-client-urls={clients}" for flag in ("listen", "advertise")),
            *(f"--{flag}-peer-urls={peers}" for flag in ("listen", "initial-advertise")),
            f"--initial-cluster=default={peers}",
        )

    def start(self):
        self.start_api_server()
        flags = [f"--kubeconfig={self.kubeconfig}", f"--controllers={_CONTROLLERS}"]
        self._start("kube-controller-manager", *flags, "--secure-port=0", "--leader-elect=false")
        return self

    def start_api_server(self):
        self.api_server = self._start(
            "kube-apiserver",
            f"--etcd-servers=http://127.0.0.1:{self._etcd_port}",
            "--bind-address=127.0.0.1",
            "--advertise-address=127.0.0.1",
            "--endpoint-reconciler-type=none",
            f"--secure-port={self._port}",
            "--tls-cert-file=api.pem",
            "--tls-private-key-file=api.pem",
            "--token-auth-file=tokens.csv",
            "--authorization-mode=RBAC",
            "--service-account-issuer=test",
            "--service-account-key-file=accounts.key",
            "--service-account-signing-key-file=accounts.key",
            "--service-cluster-ip-range=10.0.0.0/24",
        )
        eventually(self._is_ready)

    def write_kubeconfig(self, path, token):
        cluster = {
            "server": f"https://127.0.0.1:{self._port}",
            "certificate-authority": str(self.folder / "ca.crt"),
        }
        config = {
            "clusters": [{"name": "test", "cluster": cluster}],
            "users": [{"name": "test", "user": {"token": token}}],
            "contexts": [{"name": "test", "context": {"cluster": "test", "user": "test"}}],
            "current-context": "test",
        }
        path.touch(0o600)
        path.write_text(yaml.dump(config))
        return path

    def run(self, program, *arguments, **options):
        home = {"KUBECONFIG": str(self.kubeconfig), "HOME": str(self.folder)}
        return run(program, *arguments, env=home, **options)

    def _start(self, program, *flags):
        log = self.enter_context((self.folder / f"{program}.log").open("a"))
        process = subprocess.Popen([tool(program), *flags], cwd=self.folder, stdout=log, stderr=log)
        self.callback(process.wait)
        self.callback(process.kill)
        return process

    def _is_ready(self):
        assert self.api_server.poll() is None, (self.folder / "kube-apiserver.log").read_text()
        try:
            return self.api.get("/readyz").is_success
        except httpx.TransportError:
            return False
