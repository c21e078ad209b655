"""From the TLS flags to certificates."""

from ..common.errors import StartupError
from ..common.tls import Tls
from .flags import ProcessFlags, RouterFlags


def front_tls(router: RouterFlags) -> Tls | None:
    if not (certificate := router.ssl_certfile):
        if router.ssl_keyfile:
            raise StartupError("--ssl-keyfile needs --ssl-certfile")
        return None
    return Tls("--ssl-certfile", certificate, router.ssl_keyfile or certificate).follow_renewals()


def cluster_tls(process: ProcessFlags) -> Tls | None:
    if not (folder := process.cluster_tls_dir):
        return None
    files = folder / "tls.crt", folder / "tls.key", folder / "ca.crt"
    return Tls("--cluster-tls-dir", *files).follow_renewals()
