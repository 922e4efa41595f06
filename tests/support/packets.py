import importlib.util
import shutil
import subprocess

import pytest


def _can(*command):
    return bool(shutil.which(command[0])) and subprocess.run(command, capture_output=True).returncode == 0


_has_extra = importlib.util.find_spec("netfilterqueue") is not None
_is_privileged = _can("unshare", "--net", "true")
has_user_namespaces = _can("unshare", "--map-root-user", "--net", "true")

needs_packets = pytest.mark.skipif(
    not (_has_extra and (_is_privileged or has_user_namespaces)),
    reason="the extra `packets` is not installed, or this system allows no namespaces",
)
needs_privilege = pytest.mark.skipif(
    not (_has_extra and _is_privileged), reason="it needs the extra `packets`, and root or `unshare --map-root-user`"
)
