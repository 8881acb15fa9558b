"""Ray Serve in its throughput-optimized mode: three deployments, called through handles."""

import contextlib
import os
import tempfile
from pathlib import Path

from benchmarks.relay.workload import make_tensor, next_token, read_tensor

# Ray reads these when it is imported.
SETTINGS = {
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # On Linux too, this makes its address loopback.
    "RAY_SERVE_THROUGHPUT_OPTIMIZED": "1",
    "RAY_SERVE_ENABLE_DIRECT_INGRESS": "0",  # Nothing comes by HTTP.
}


class Source:
    async def tokens(self, count, start, interval):
        for index in range(count):
            yield await next_token(index, start, interval)

    async def tensor(self, size):
        return make_tensor(size)


class Middle:
    def __init__(self, upstream):
        self.stream = upstream.options(method_name="tokens", stream=True)
        # Through the object store, which is shared memory.
        self.fetch = upstream.options(method_name="tensor", _by_reference=True)

    async def tokens(self, *ask):
        async for token in self.stream.remote(*ask):
            yield token

    async def tensor(self, size):
        return await self.fetch.remote(size)


class Last(Middle):
    async def tensor(self, size):
        return read_tensor(await self.fetch.remote(size))


class Client(Middle):
    async def tokens(self, take, *ask):
        async for token in self.stream.remote(*ask):
            take([token])


@contextlib.asynccontextmanager
async def start():
    with tempfile.TemporaryDirectory() as home:
        # Without this file Ray asks the clouds' metadata services where it is, statistics or not.
        Path(home, "ray_bootstrap_config.yaml").write_text("provider: {type: local}")
        os.environ.update(SETTINGS, HOME=home)
        import ray
        from ray import serve

        ray.init("local", include_dashboard=False, object_store_memory=1 << 30, _temp_dir=home)
        try:
            serve.start(proxy_location="Disabled")
            deployment = serve.deployment(
                max_ongoing_requests=1000,
                ray_actor_options={"num_cpus": 0},
                logging_config={"enable_access_log": False},
                health_check_timeout_s=3600,  # A pause is no failure.
            )
            app = deployment(Last).bind(deployment(Middle).bind(deployment(Source).bind()))
            yield Client(serve.run(app, route_prefix=None))
        finally:
            ray.shutdown()
