"""NIXL for prefill/decode and kvd for reuse, inside MultiConnector, on real vLLM servers."""

import pytest
from support import models
from support.daemons import free_port, until
from support.http import metric, post
from support.made_up import fresh

from kvd.bench import vllm_server

NIXL = {"kv_connector": "NixlConnector", "kv_role": "kv_both", "kv_buffer_device": "cpu"}


@pytest.mark.timeout(900)
def test_nixl_hands_off_and_kvd_serves_the_prefix_again(daemons, tmp_path):
    model, daemon = models.make("llama", tmp_path / "model"), daemons.start(pool="64MiB")
    connectors = [NIXL, vllm_server.connector(daemon.run_dir, lookup_timeout=30)]
    multi = {
        "kv_connector": "MultiConnector",
        "kv_role": "kv_both",
        "kv_connector_extra_config": {"connectors": connectors},
    }
    flags = "--skip-tokenizer-init", "--max-model-len=1024", "--no-enable-prefix-caching"

    def start(name):
        variables = {
            "VLLM_NIXL_SIDE_CHANNEL_HOST": "127.0.0.1",
            "VLLM_NIXL_SIDE_CHANNEL_PORT": str(free_port()),
        }
        variables |= {"UCX_TLS": "tcp", "UCX_NET_DEVICES": "lo", "UCX_MODULES": "^ib"}
        return daemons.enter_context(
            vllm_server.launch(multi, tmp_path / name, *flags, model=model, variables=variables)
        )

    def tokens(server, **body):
        response = post(server, "/v1/completions", return_token_ids=True, ignore_eos=True, **body)
        return response["choices"][0]["token_ids"], response["kv_transfer_params"]

    prefill, decode, stem = start("prefill"), start("decode"), fresh(400)
    prefill.wait()
    decode.wait()
    for turn, prompt in enumerate([stem, stem + fresh(100)]):
        right, _ = tokens(decode, prompt=prompt, cache_salt=f"reference {turn}")
        _, params = tokens(
            prefill, prompt=prompt, max_tokens=1, kv_transfer_params={"do_remote_decode": True}
        )
        assert params["remote_block_ids"] and "kvd_ticket" not in params
        assert tokens(decode, prompt=prompt, kv_transfer_params=params)[0] == right
        until(daemon.is_quiet)
    until(lambda: metric(prefill, "vllm:kvd_hit_tokens_total", source="host") == 384)
    until(lambda: metric(decode, "vllm:nixl_bytes_transferred_count") == 2)
    assert metric(decode, "vllm:kvd_hit_tokens_total") == 0
    assert 'kvd set kv_load_failure_policy to "recompute"' in prefill.log.read_text()
