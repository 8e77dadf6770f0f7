"""Finds encoder and decode pods through the Kubernetes API."""

import logging
import os
import time
from collections.abc import Callable, Mapping
from http import HTTPStatus
from pathlib import Path
from typing import Any, NoReturn

from kubernetes import client, config
from kubernetes.client.exceptions import ApiException
from kubernetes.watch import Watch

from tectum.runtime.addresses import join_address
from tectum.runtime.errors import StartupError
from tectum.runtime.settings import Settings

logger = logging.getLogger(__name__)

COMPONENT_LABEL = "app.kubernetes.io/component"
_NAMESPACE_FILE = Path("/var/run/secrets/kubernetes.io/serviceaccount/namespace")
# The server ends each watch after this long. If it has not by twice that, the connection is dead.
_WATCH_SECONDS = 30
_CONNECT_SECONDS, _FIRST_RETRY_SECONDS, _LONGEST_RETRY_SECONDS = 5, 0.25, 8

# For each component, each pod's gRPC address and whether it may be given work.
Listing = Mapping[str, Mapping[str, bool]]


class Discovery:
    def __init__(self, settings: Settings, publish: Callable[[Listing], object]) -> None:
        try:
            if os.getenv("KUBERNETES_SERVICE_HOST") and not os.getenv("KUBECONFIG"):
                config.load_incluster_config()
            else:
                config.load_kube_config(os.getenv("KUBECONFIG"))
        except config.ConfigException as error:
            raise StartupError(f"--discovery kubernetes found no cluster: {error}") from None
        own_namespace = _NAMESPACE_FILE.read_text() if _NAMESPACE_FILE.exists() else "default"
        self._scope = {
            "namespace": settings.discovery_namespace or own_namespace,
            "label_selector": settings.discovery_selector,
            "_request_timeout": (_CONNECT_SECONDS, 2 * _WATCH_SECONDS),
        }
        self._list_pods: Any = client.CoreV1Api().list_namespaced_pod
        self._publish = publish
        self._pods: dict[str, tuple[str, str, bool]] = {}
        self._version: str | None = None

    def run(self) -> NoReturn:
        """Blocks. While the API server is away, the last known pods stay in use."""
        retry_seconds = _FIRST_RETRY_SECONDS
        while True:
            try:
                self.follow()
                retry_seconds = _FIRST_RETRY_SECONDS
            except Exception as error:
                reason = (
                    f"{error.status} {error.reason}" if isinstance(error, ApiException) else error
                )
                logger.warning(
                    "cannot list or watch pods, so the known ones stay in use: %s", reason
                )
                retry_seconds = min(2 * retry_seconds, _LONGEST_RETRY_SECONDS)
            time.sleep(retry_seconds)

    def follow(self) -> None:
        """One watch, from where the last one ended, or after a fresh list."""
        if self._version is None:
            listed = self._list_pods(**self._scope)
            self._pods = {}
            for pod in listed.items:
                self._note(pod, exists=True)
            self._version = listed.metadata.resource_version
            self._announce()
        events = Watch().stream(
            self._list_pods,
            **self._scope,
            resource_version=self._version,
            timeout_seconds=_WATCH_SECONDS,
            allow_watch_bookmarks=True,
        )
        try:
            for event in events:
                self._version = event["raw_object"]["metadata"]["resourceVersion"]
                if event["type"] != "BOOKMARK":
                    self._note(event["object"], exists=event["type"] != "DELETED")
                    self._announce()
        except ApiException as error:
            self._version = None  # The server will not go on from there.
            if error.status != HTTPStatus.GONE:
                raise

    def _note(self, pod: Any, *, exists: bool) -> None:
        ports = (
            p.container_port for c in pod.spec.containers for p in c.ports or () if p.name == "grpc"
        )
        port, status = next(ports, None), pod.status
        if not (exists and port and status.pod_ip and status.phase not in ("Succeeded", "Failed")):
            self._pods.pop(pod.metadata.name, None)
            return
        ready = any(c.type == "Ready" and c.status == "True" for c in status.conditions or ())
        component = (pod.metadata.labels or {}).get(COMPONENT_LABEL, "")
        usable = ready and pod.metadata.deletion_timestamp is None
        self._pods[pod.metadata.name] = (component, join_address(status.pod_ip, port), usable)

    def _announce(self) -> None:
        listing: dict[str, dict[str, bool]] = {"encoder": {}, "decode": {}}
        for component, address, usable in self._pods.values():
            if component in listing:  # A new pod can take the address of one that is terminating.
                listing[component][address] = usable or listing[component].get(address, False)
        self._publish(listing)
