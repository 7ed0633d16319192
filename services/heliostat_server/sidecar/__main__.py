"""What `deploy/image/ray` runs."""

import os
import sys

from heliostat.errors import InvalidInputError
from heliostat.observability.ray_logs import ray_folder
from heliostat_server.sidecar import arguments
from heliostat_server.sidecar.output import SidecarOutput
from heliostat_server.sidecar.supervisor import SidecarSupervisor


def main(words: list[str]) -> None:
    # Before `--help` is answered, with which `heliostat adopt` tests the image.
    mode = os.environ.get("HELIOSTAT_SIDECAR", "")
    if mode not in ("", "run", "idle"):
        raise InvalidInputError(f"HELIOSTAT_SIDECAR is {mode!r}; it must be `run` or `idle`")
    arguments.parse(words)
    output = SidecarOutput(ray_folder() / "session_latest" / "logs")
    supervisor = SidecarSupervisor(output)
    if mode == "idle":
        output.log("info", "sidecar_idle", detail="HELIOSTAT_SIDECAR=idle, so nothing runs here")
        supervisor.idle()
        return
    os.environ.setdefault("GRPC_VERBOSITY", "NONE")
    from heliostat_server.sidecar.liveness import Liveness

    command = [sys.executable, "-P", "-m", "heliostat_server.sidecar.launch", *words]
    supervisor.keep_running(command, Liveness().answers)


if __name__ == "__main__":
    try:
        main(sys.argv[1:])
    except InvalidInputError as error:
        print(f"heliostat: {error}", file=sys.stderr)
        sys.exit(2)
