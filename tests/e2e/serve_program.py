"""A Ray driver that deploys on Ray Serve and sends it requests. See `ray_program.py`."""

import os
import threading
import time
import urllib.request
from collections import Counter
from pathlib import Path

from ray import serve

from tests.e2e.ray_program import TIMEOUT_S, Orders, take_orders
from tests.support.ports import free_port

# Each of the senders has a request in flight at almost every moment.
REQUEST_S = 0.1
SENDERS_PER_ROUTE = 2


class Model:
    """It does not finish loading while the file `hold` exists."""

    def __init__(self, hold):
        Path(f"{hold}.{os.getpid()}").touch()
        while Path(hold).exists():
            time.sleep(0.05)

    def __call__(self, request=None):
        time.sleep(REQUEST_S)
        return os.environ["RAY_CLOUD_INSTANCE_ID"]


class ServeOrders(Orders):
    def __init__(self, folder):
        super().__init__(folder)
        self._port = None
        self._outcomes = Counter()
        self._counting = threading.Lock()
        self._stopping = threading.Event()
        self._senders = []

    def start_serve(self, proxies="EveryNode", **controller_env):
        self._port = free_port()
        serve.start(
            proxy_location=proxies,
            http_options={"port": self._port},
            controller_options={"runtime_env": {"env_vars": controller_env}},
        )

    def deploy(self, name, wait=True, **options):
        application = serve.deployment(Model, **options).bind(str(self._folder / f"hold-{name}"))
        target = serve.RunTarget(application, name=name, route_prefix=f"/{name}")
        serve.run_many([target], wait_for_applications_running=wait)

    def hold_loading(self, name, held=True):
        hold = self._folder / f"hold-{name}"
        hold.touch() if held else hold.unlink()

    def loading(self, name):
        """How many replicas have begun to load."""
        return len(list(self._folder.glob(f"hold-{name}.*")))

    def delete(self, name):
        serve.delete(name)

    def replica_states(self, name):
        return serve.status().applications[name].deployments["Model"].replica_states

    def start_requests(self, name):
        """Through a handle, and through the head's HTTP proxy. Nothing is sent again."""
        handle = serve.get_app_handle(name)
        direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))

        def by_handle():
            return handle.remote().result(timeout_s=TIMEOUT_S)

        def by_http():
            with direct.open(f"http://127.0.0.1:{self._port}/{name}", timeout=TIMEOUT_S) as reply:
                return reply.read().decode()

        for route in [("handle", by_handle), ("http", by_http)] * SENDERS_PER_ROUTE:
            self._senders.append(
                threading.Thread(target=self._keep_sending, args=route, daemon=True)
            )
            self._senders[-1].start()

    def outcomes(self):
        """By route: how many requests each instance answered, and how many had each error."""
        found = {"handle": {}, "http": {}}
        with self._counting:
            for (route, outcome), count in self._outcomes.items():
                found[route][outcome] = count
        return found

    def stop_requests(self):
        self._stopping.set()
        for sender in self._senders:
            sender.join()
        return self.outcomes()

    def _keep_sending(self, route, send):
        while not self._stopping.is_set():
            try:
                outcome = send()
            except Exception as error:
                outcome = f"failed: {error!r}"
            with self._counting:
                self._outcomes[route, outcome] += 1


if __name__ == "__main__":
    take_orders(ServeOrders)
