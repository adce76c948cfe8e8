"""A stand-in for prime-rl's orchestrator, after its `utils/client.py` of August 2026.

It has that client's routes, their order, its time-outs and its retries, and deletes folders as
prime-rl's trainer does. What would end a run there raises here.
"""

import shutil

import httpx
import tenacity

from tests.support.model_servers import weights


class Trainer:
    """`version` is that of the last update which has returned."""

    def __init__(self, url, folder, *, lora):
        self.admin = httpx.Client(base_url=url, trust_env=False)
        self._rollouts = httpx.Client(base_url=url, trust_env=False, timeout=600)
        self._folder, self._lora = folder, lora
        self.version = 0

    def close(self):
        self.admin.close()
        self._rollouts.close()

    def wait_for_ready(self):
        self._ask("GET", "/health", 30, 1800, range(600))
        assert "policy" in [model["id"] for model in self.admin.get("/v1/models").json()["data"]]

    def update(self, version):
        path = weights(self._folder, version)
        shutil.rmtree(self._folder / f"step_{version - 2}", ignore_errors=True)
        if self._lora:
            job = {"lora_name": "policy", "lora_path": path}
            self._ask("POST", "/load_lora_adapter", 30, 120, (404, 500), json=job)
        else:
            errors = range(500, 600)
            self._ask("POST", "/pause?mode=keep&clear_cache=false", 300, 600, errors)
            try:
                self._ask("POST", "/update_weights", 720, 1440, errors, json={"weight_dir": path})
            finally:
                self._ask("POST", "/resume", 300, 600, errors)
        self.version = version

    def generate(self):
        """How many versions behind the reply is. None if the gateway itself was away."""
        least = self.version
        try:
            reply = self._rollouts.post("/inference/v1/generate", json={"seconds": 0.02})
        except httpx.TransportError:
            return None
        made = reply.raise_for_status().json()
        assert made["choices"][0]["finish_reason"] == "stop"
        return max(
            0, least - (made["adapters"].get("policy", 0) if self._lora else made["weights"])
        )

    def _ask(self, method, path, timeout, in_all, statuses, **options):
        def is_passing(error):
            if isinstance(error, httpx.HTTPStatusError):
                return error.response.status_code in statuses
            return isinstance(error, httpx.TransportError)

        retrying = tenacity.Retrying(
            retry=tenacity.retry_if_exception(is_passing),
            stop=tenacity.stop_after_delay(in_all) | tenacity.stop_after_attempt(10),
            wait=tenacity.wait_exponential(min=1, max=10),
            reraise=True,
        )
        retrying(
            lambda: self.admin.request(method, path, timeout=timeout, **options).raise_for_status()
        )
