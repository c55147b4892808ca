"""A real kube-apiserver on etcd. It validates and stores objects, but runs no pods."""

import json
import subprocess
from contextlib import ExitStack, contextmanager
from secrets import token_hex

from harness.processes import find_free_port, wait_until
from tests.deploy.tools import TOOLS, run_tool


class Cluster:
    def __init__(self, directory):
        self.env = {"KUBECONFIG": str(directory / "config"), "KUBECACHEDIR": str(directory / "cache")}

    def run_kubectl(self, *arguments, stdin_json=None, check=True):
        return run_tool("kubectl", *arguments, env=self.env, input=stdin_json and json.dumps(stdin_json), check=check)

    def get_resource(self, name):
        return json.loads(self.run_kubectl("get", name, "--namespace", "dien", "--output", "json").stdout)

    def create_crds(self, group, *kinds):
        """Register `kinds` without schemas, which only the operator's distribution has."""
        schema = {"openAPIV3Schema": {"type": "object", "x-kubernetes-preserve-unknown-fields": True}}
        for kind in kinds:
            plural, versions = f"{kind.lower()}s", [{"name": "v1", "served": True, "storage": True, "schema": schema}]
            spec = {"group": group, "scope": "Namespaced", "names": {"kind": kind, "plural": plural}}
            header = {"apiVersion": "apiextensions.k8s.io/v1", "kind": "CustomResourceDefinition"}
            definition = header | {"metadata": {"name": f"{plural}.{group}"}, "spec": spec | {"versions": versions}}
            self.run_kubectl("create", "--filename", "-", stdin_json=definition)
        self.run_kubectl("wait", "crd", "--all", "--for", "condition=Established")


@contextmanager
def start_api_server(directory):
    etcd, peer_port, port, token = (
        f"http://127.0.0.1:{find_free_port()}",
        find_free_port(),
        find_free_port(),
        token_hex(),
    )
    (directory / "tokens").write_text(f"{token},admin,1,system:masters\n")
    run_tool("openssl", "genrsa", "-out", key := directory / "key", 2048)
    commands = {
        "etcd": {
            "data-dir": directory / "etcd",
            "listen-client-urls": etcd,
            "advertise-client-urls": etcd,
            "listen-peer-urls": f"http://127.0.0.1:{peer_port}",
        },
        "kube-apiserver": {
            "etcd-servers": etcd,
            "bind-address": "127.0.0.1",
            "advertise-address": "127.0.0.1",
            "secure-port": port,
            "endpoint-reconciler-type": "none",
            "cert-dir": directory,
            "token-auth-file": directory / "tokens",
            "service-account-key-file": key,
            "service-account-signing-key-file": key,
            "service-account-issuer": "https://localhost",
            "service-cluster-ip-range": "10.0.0.0/24",
            "disable-admission-plugins": "ServiceAccount",  # no controller creates the default ServiceAccount
        },
    }
    cluster = Cluster(directory)
    authority = f"--certificate-authority={directory}/apiserver.crt"
    cluster.run_kubectl("config", "set-cluster", "test", f"--server=https://127.0.0.1:{port}", authority)
    cluster.run_kubectl("config", "set-credentials", "test", f"--token={token}")
    cluster.run_kubectl("config", "set-context", "test", "--cluster=test", "--user=test")
    cluster.run_kubectl("config", "use-context", "test")
    with ExitStack() as stack, (directory / "log").open("w") as log:
        for program, options in commands.items():
            arguments = [TOOLS / "bin" / program, *(f"--{name}={value}" for name, value in options.items())]
            stack.callback(stack.enter_context(subprocess.Popen(arguments, stderr=log)).kill)
        wait_until(lambda: not cluster.run_kubectl("get", "--raw", "/readyz", check=False).returncode, 120)
        yield cluster
