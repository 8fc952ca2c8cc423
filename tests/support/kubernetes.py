"""A real Kubernetes API server on loopback. It has no nodes: it checks and stores objects, and runs none."""

import contextlib
import json
import secrets
import subprocess

import httpx

from support.mesh import Process, free_port, wait_until


@contextlib.contextmanager
def api_server(folder):
    """Gives a client for it. `folder / "kubeconfig"` is for Helm."""
    store, peers, port = f"http://127.0.0.1:{free_port()}", f"http://127.0.0.1:{free_port()}", free_port()
    url, token, key = f"https://127.0.0.1:{port}", secrets.token_hex(), folder / "accounts.key"
    subprocess.run(["openssl", "genrsa", "-out", key, "2048"], check=True, capture_output=True)
    (folder / "tokens.csv").write_text(f"{token},admin,1,system:masters\n")
    config = {
        "current-context": "test",
        "contexts": [{"name": "test", "context": {"cluster": "test", "user": "admin"}}],
        "clusters": [{"name": "test", "cluster": {"server": url, "insecure-skip-tls-verify": True}}],
        "users": [{"name": "admin", "user": {"token": token}}],
    }
    (folder / "kubeconfig").touch(0o600)
    (folder / "kubeconfig").write_text(json.dumps(config))
    etcd = {
        "data-dir": folder / "etcd",
        "listen-client-urls": store,
        "advertise-client-urls": store,
        "listen-peer-urls": peers,
    }
    server = {
        "etcd-servers": store,
        "bind-address": "127.0.0.1",
        "advertise-address": "127.0.0.1",
        "endpoint-reconciler-type": "none",  # the others refuse a loopback address
        "secure-port": port,
        "cert-dir": folder,
        "token-auth-file": folder / "tokens.csv",
        "service-account-key-file": key,
        "service-account-signing-key-file": key,
        "service-account-issuer": url,
        "service-cluster-ip-range": "10.96.0.0/16",
        "disable-admission-plugins": "ServiceAccount",  # no controller makes the default account
    }
    with contextlib.ExitStack() as stack:
        for program, flags in (("etcd", etcd), ("kube-apiserver", server)):
            process = Process(*(f"--{name}={value}" for name, value in flags.items()), command=[program])
            stack.enter_context(process)
            stack.callback(process.popen.kill)
        headers = {"Authorization": f"Bearer {token}"}
        client = httpx.Client(base_url=url, headers=headers, verify=False, trust_env=False, timeout=30)

        def ready():
            assert process.popen.poll() is None, "the API server exited"
            with contextlib.suppress(httpx.TransportError):
                return client.get("/readyz").is_success

        wait_until(ready, "the API server", 120)
        yield stack.enter_context(contextlib.closing(client))
