"""Starting Ray so that it talks to this machine alone.

By default Ray asks cloud metadata services about the machine and listens on its public address. The
settings here stop that, and a network namespace with only a loopback device guarantees it (Linux).
"""

import os
import subprocess
import sys
import tempfile
from pathlib import Path

INSIDE = "ROLLBOOK_LOOPBACK_ONLY"


def run(command, **options):
    """Run a command under those settings, in such a namespace."""
    with tempfile.TemporaryDirectory() as home:
        # Ray skips its metadata requests when this file exists.
        Path(home, "ray_bootstrap_config.yaml").write_text("{}")
        settings = {"RAY_USAGE_STATS_ENABLED": "0", "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0"}
        env = {**os.environ, **settings, "HOME": home, INSIDE: "1"}
        namespace = ["unshare", "--net", *(["--map-root-user"] if os.geteuid() else [])]
        script = ["sh", "-c", 'ip link set lo up && exec "$@"', "-"]
        return subprocess.run([*namespace, *script, *command], env=env, check=False, **options)


def enter():
    """Start this script again inside the namespace, unless it is there already."""
    if not os.environ.get(INSIDE):
        sys.exit(run([sys.executable, *sys.argv]).returncode)


def start_ray():
    enter()
    import ray

    ray.init(address="local", include_dashboard=False, resources={"TPU": 0}, num_cpus=4)
