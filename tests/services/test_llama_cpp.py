"""Real llama.cpp replicas, with a tiny model and a real adapter that the test writes."""

import json
import os
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest

from envpool_mgr import Command, Gateway, HttpProbe
from tests.support import kill, until_replaced
from tests.support.model_servers import call
from tests.support.services import pids, raw

gguf = pytest.importorskip("gguf")

SERVER = Path(os.environ.get("LLAMA_SERVER") or Path(sys.prefix, "llama.cpp/bin/llama-server"))
WIDTH, RANK = 64, 4
TOKENS = ["<unk>", "<s>", "</s>", *(f"<0x{byte:02X}>" for byte in range(256))]

pytestmark = [
    pytest.mark.long,
    pytest.mark.skipif(not SERVER.exists(), reason="`make test-long` installs llama.cpp"),
]


def write(writer, shapes, rng):
    for name, shape in shapes.items():
        values = rng.normal(0, 0.3, shape) if len(shape) > 1 else np.ones(shape)
        writer.add_tensor(name, values.astype(np.float32))
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def write_model(path, rng):
    """A Llama of one layer, with random weights."""
    writer = gguf.GGUFWriter(path, "llama")
    writer.add_context_length(256)
    writer.add_block_count(1)
    writer.add_embedding_length(WIDTH)
    writer.add_feed_forward_length(WIDTH)
    writer.add_head_count(2)
    writer.add_layer_norm_rms_eps(1e-5)
    writer.add_tokenizer_model("llama")
    writer.add_token_list(TOKENS)
    kinds = gguf.TokenType
    writer.add_token_types([kinds.UNKNOWN, kinds.CONTROL, kinds.CONTROL, *[kinds.BYTE] * 256])
    squares = ("attn_q", "attn_k", "attn_v", "attn_output", "ffn_gate", "ffn_up", "ffn_down")
    shapes = {f"blk.0.{name}": (WIDTH, WIDTH) for name in squares}
    shapes |= dict.fromkeys(["blk.0.attn_norm", "blk.0.ffn_norm", "output_norm"], (WIDTH,))
    shapes |= dict.fromkeys(["token_embd", "output"], (len(TOKENS), WIDTH))
    write(writer, {f"{name}.weight": shape for name, shape in shapes.items()}, rng)


def write_adapter(path, rng):
    writer = gguf.GGUFWriter(path, "llama")
    writer.add_type(gguf.GGUFType.ADAPTER)
    writer.add_string(gguf.Keys.Adapter.TYPE, "lora")
    writer.add_float32(gguf.Keys.Adapter.LORA_ALPHA, 8.0 * RANK)
    name = "blk.0.ffn_down.weight"
    write(writer, {f"{name}.lora_a": (RANK, WIDTH), f"{name}.lora_b": (WIDTH, RANK)}, rng)


def completion(url):
    job = {"prompt": [1, 70, 71], "n_predict": 8, "temperature": 0, "cache_prompt": False}
    status, reply = call(url, "/completion", grammar="root ::= [a-z]{8}", **job)
    assert status == 200, reply
    return reply["content"]


def switch(url, scale):
    assert raw(url, "POST", "/lora-adapters", json.dumps([{"id": 0, "scale": scale}]))[0] == 200


def test_every_replica_switches_its_adapter_and_a_killed_one_comes_back_with_it(
    make_pool, tmp_path
):
    rng = np.random.default_rng(0)
    write_model(model := tmp_path / "model.gguf", rng)
    write_adapter(adapter := tmp_path / "adapter.gguf", rng)
    argv = [SERVER, "-m", model, "--lora-scaled", f"{adapter}:0", "-t", "1", "--metrics"]
    backend = Command([*argv, "--host", "{host}", "--port", "{port}"], probe=HttpProbe())
    pool = make_pool(backend, size=2, capacity=4, probe_timeout=30)

    def of_each():
        return [completion(slot.endpoint.url) for slot in pool.status().slots]

    bare = pool.status().slots[0].endpoint.url
    base = completion(bare)
    switch(bare, 1.0)
    tuned = completion(bare)
    switch(bare, 0.0)
    assert of_each() == [base] * 2 != [tuned] * 2

    with Gateway(pool) as gateway, ThreadPoolExecutor(4) as threads:
        switch(gateway.url, 1.0)
        assert of_each() == [tuned] * 2
        kill(pids(pool)[0])
        assert set(threads.map(completion, [gateway.url] * 12)) == {tuned}
        until_replaced(pool)
        assert of_each() == [tuned] * 2
        switch(gateway.url, 0.0)
        assert of_each() == [base] * 2
        assert call(gateway.url, "/set_temperature")[1]["error"]["code"] == "cannot_broadcast"
        page = raw(gateway.url, "GET", "/metrics")[2].decode()
        assert all(f'llamacpp:prompt_tokens_total{{engine="{slot}"}}' in page for slot in "01")
