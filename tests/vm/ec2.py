"""moto on loopback, behind a front that counts calls and injects faults.

Its machines have made-up addresses, to which nothing may connect.
"""

import contextlib
import io
import itertools
import os
import threading
from urllib.parse import parse_qsl, urlencode

import boto3
import pytest
from ray.autoscaler._private.aws import utils as ray_aws
from werkzeug.serving import WSGIRequestHandler, make_server
from werkzeug.wrappers import Request, Response

REGION, IMAGE = "us-west-2", "ami-12345678"
INSTANCE_TYPES = {"head": "m5.large", "small": "m5.large", "large": "m5.xlarge"}
_OFFERED = ("m5.large", "m5.xlarge", "g4dn.xlarge")
_ERROR = "<Response><Errors><Error><Code>{}</Code><Message>{}</Message></Error></Errors></Response>"


class _Quiet(WSGIRequestHandler):
    def log(self, *_):
        pass


class Moto:
    def __init__(self):
        from moto.core import DEFAULT_ACCOUNT_ID
        from moto.ec2.models import ec2_backends
        from moto.server import create_backend_app

        self.app, self.backend = create_backend_app("ec2"), ec2_backends[DEFAULT_ACCOUNT_ID][REGION]
        self.lock, self.serials, self.cluster = threading.Lock(), itertools.count(), None

    def __call__(self, environ, start_response):
        query = dict(parse_qsl(Request(environ).get_data(as_text=True)))
        return self.cluster.answer(query, environ)(environ, start_response)

    def answer(self, query, environ):
        body = urlencode(query).encode()
        fresh = {key: value for key, value in environ.items() if key != "werkzeug.request"}
        fresh |= {"wsgi.input": io.BytesIO(body), "CONTENT_LENGTH": str(len(body))}
        with self.lock:
            return Response.from_app(self.app, fresh, buffered=True)


def _forget_clients():
    boto3.DEFAULT_SESSION = None
    ray_aws.resource_cache.cache_clear()
    ray_aws.client_cache.cache_clear()


@contextlib.contextmanager
def serving():
    with pytest.MonkeyPatch.context() as patch:
        for name in list(os.environ):
            if name.startswith("AWS_") or name.lower().endswith("_proxy"):
                patch.delenv(name)
        patch.setenv("MOTO_EC2_LOAD_DEFAULT_AMIS", "false")
        moto = Moto()
        server = make_server("127.0.0.1", 0, moto, threaded=True, request_handler=_Quiet)
        settings = {
            "AWS_ENDPOINT_URL": f"http://127.0.0.1:{server.port}",
            "AWS_ACCESS_KEY_ID": "testing",
            "AWS_SECRET_ACCESS_KEY": "testing",
            "AWS_EC2_METADATA_DISABLED": "true",
            "AWS_CONFIG_FILE": os.devnull,
            "AWS_SHARED_CREDENTIALS_FILE": os.devnull,
            "BOTO_CONFIG": os.devnull,
        }
        for name, value in settings.items():
            patch.setenv(name, value)
        _forget_clients()
        threading.Thread(target=server.serve_forever, args=[0.05], daemon=True).start()
        try:
            yield moto
        finally:
            server.shutdown()
            server.server_close()
            _forget_clients()


class Ec2:
    """One test's cluster, which begins with a head."""

    section = {"type": "aws", "region": REGION}  # noqa: RUF012
    cpus = {"head": 0, "small": 2, "large": 4}  # noqa: RUF012

    def __init__(self, moto):
        self._moto, moto.cluster = moto, self
        self.name, self.calls = f"cluster-{next(moto.serials)}", []
        self.errors = {}
        """By action, instance type or machine to be tagged: EC2's code and message."""
        self.most_a_call, self.lists_workers = None, True
        self.answers_launches = threading.Event()
        self.answers_launches.set()
        self.client = ray_aws.client_cache("ec2", REGION)
        self._subnet = self.client.describe_subnets()["Subnets"][0]["SubnetId"]
        tags = {
            "ray-cluster-name": self.name,
            "ray-node-type": "head",
            "ray-user-node-type": "head",
        }
        pairs = [{"Key": key, "Value": value} for key, value in tags.items()]
        self.client.run_instances(
            ImageId=IMAGE,
            MinCount=1,
            MaxCount=1,
            TagSpecifications=[{"ResourceType": "instance", "Tags": pairs}],
        )
        self.calls.clear()

    @property
    def listings(self):
        return len(self.sent("DescribeInstances"))

    def sent(self, action):
        return [query for query in self.calls if query["Action"] == action]

    def node_config(self, instance_type):
        return {"InstanceType": instance_type, "ImageId": IMAGE, "SubnetIds": [self._subnet]}

    def entry(self, name):
        resources = {"CPU": self.cpus[name], "memory": 2**30}
        return {"resources": resources, "node_config": self.node_config(INSTANCE_TYPES[name])}

    def running(self):
        with self._moto.lock:
            tagged = [(each, each.get_tags()) for each in self._moto.backend.all_instances()]
            return {
                machine.id: (tags["ray-user-node-type"], machine.private_ip)
                for machine, pairs in tagged
                if (tags := {pair["key"]: pair["value"] for pair in pairs})
                if tags["ray-cluster-name"] == self.name and machine.state == "running"
            }

    def clear(self):
        with self._moto.lock:
            self._moto.backend.reservations.clear()

    def answer(self, query, environ):
        self.calls.append(query)
        action = query["Action"]
        named = [value for key, value in query.items() if key.startswith("ResourceId.")]
        keys = (action, query.get("InstanceType"), *named)
        if error := next(filter(None, map(self.errors.get, keys)), None):
            return Response(_ERROR.format(*error), 500 if "Capacity" in error[0] else 400)
        if action == "RunInstances":
            # EC2 makes as many as it can, and moto only the minimum.
            count = min(int(query["MaxCount"]), self.most_a_call or 1000)
            query = query | {"MinCount": count}
        if action == "DescribeInstances" and not self.lists_workers:
            query = query | {"Filter.3.Name": "tag:ray-node-type", "Filter.3.Value.1": "head"}
        if action == "DescribeInstanceTypes":
            # moto takes seconds to write out all that it knows.
            query = query | {f"InstanceType.{n}": name for n, name in enumerate(_OFFERED, 1)}
        response = self._moto.answer(query, environ)
        if action == "RunInstances":
            self.answers_launches.wait()
        return response
