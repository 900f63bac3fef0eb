"""Starts a Ray of one node on 127.0.0.1. Import this before anything imports Ray.

Ray's API server asks the cloud providers' metadata addresses where it is running, even with usage
statistics and the dashboard off. So it is never started. Code that calls `ray.init` in another
process must find this Ray running already.
"""

import contextlib
import os
import tempfile
from unittest import mock

os.environ.update(
    RAY_USAGE_STATS_ENABLED="0",
    # On Linux too, this makes Ray use loopback, and not find its address by way of a public one.
    RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER="0",
    GLOO_SOCKET_IFNAME="lo",
)

import ray
from ray._private import node, ray_constants

if ray_constants.ENABLE_RAY_CLUSTER:
    raise ImportError("Ray was imported before `ray_cpu`, so it would listen beyond loopback")
if not hasattr(node.Node, "start_api_server"):
    raise ImportError(f"Ray {ray.__version__} starts its API server in some other way")


def _skip_api_server(head, **_):
    head._webui_url = ""


node.Node.start_api_server = _skip_api_server


@contextlib.contextmanager
def running(**options):
    """Ray runs until the end of the block. The options are those of `ray.init`."""
    defaults = {"num_cpus": 2, "num_gpus": 0, "object_store_memory": 100 * 2**20}
    # Under /tmp, because the paths of Ray's sockets must be short.
    temporary = tempfile.TemporaryDirectory(dir="/tmp", ignore_cleanup_errors=True)
    # Ray writes a token under the home folder.
    with temporary as folder, mock.patch.dict(os.environ, HOME=folder):
        try:
            ray.init(
                address="local",
                include_dashboard=False,
                _node_ip_address="127.0.0.1",
                _temp_dir=folder,
                **defaults | options,
            )
            yield
        finally:
            ray.shutdown()
