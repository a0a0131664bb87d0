"""Every setting of this vLLM is judged, and those that nothing else shows reach the namespace."""

import dataclasses
import importlib
import pkgutil
import tomllib
from collections import Counter
from pathlib import Path

import pytest
import vllm.config
from support.made_up import fresh
from support.simulator import make_config
from vllm import envs
from vllm.config import LoRAConfig, MultiModalConfig

from kvd_client.vllm import settings

GROUPS = tomllib.loads(Path(__file__).with_name("vllm-settings.toml").read_text())["groups"]
LISTED = settings.OF_PAGES | settings.OF_PRECISION | settings.OF_MEDIA | settings.OF_ADAPTERS


def members(group):
    return [(owner, name) for owner, names in group["settings"].items() for name in names.split()]


def settings_of_vllm():
    found = {("environment", name) for name in envs.environment_variables}
    for each in pkgutil.iter_modules(vllm.config.__path__, "vllm.config."):
        for kind in vars(importlib.import_module(each.name)).values():
            if (
                isinstance(kind, type)
                and dataclasses.is_dataclass(kind)
                and kind.__module__ == each.name
            ):
                own = [
                    name
                    for name in kind.__annotations__
                    if "ClassVar" not in str(kind.__annotations__[name])
                ]
                found |= {(kind.__name__, name) for name in own}
    return found


def test_every_setting_is_judged_once():
    judged = Counter(member for group in GROUPS for member in members(group))
    found = settings_of_vllm()
    assert {("CacheConfig", "cache_dtype"), ("ModelConfig", "hf_overrides")} <= found
    assert sorted(found - judged.keys()) == [], "say in vllm-settings.toml whether these change KV"
    assert [member for member, count in judged.items() if count > 1] == []


def test_the_connector_lists_exactly_the_first_group():
    assert sorted(name.rpartition(".")[2] for name in LISTED) == sorted(
        name for _, name in members(GROUPS[0])
    )


def test_listed_defaults_are_vllms(tmp_path):
    config = make_config(tmp_path, tmp_path, drafter="ngram")
    config.lora_config = LoRAConfig()
    config.model_config.multimodal_config = MultiModalConfig()
    assert settings.changed(config, LISTED) == {}


@pytest.mark.parametrize("overlap", [False])
@pytest.mark.parametrize(
    ("variable", "value", "is_precision"),
    [
        ("VLLM_FLOAT32_MATMUL_PRECISION", "medium", True),
        ("VLLM_MOE_ROUTING_SIMULATION_STRATEGY", "uniform", False),
    ],
)
def test_listed_setting_splits_the_namespace_and_compat_id_overrides_only_precision(
    engine, monkeypatch, variable, value, is_precision
):
    prompt = fresh(70)
    engine().generate(prompt)
    engine(compat_id="fleet").generate(prompt)
    monkeypatch.setenv(variable, value)
    assert engine().generate(prompt) == 0
    assert engine(compat_id="fleet").generate(prompt) == (64 if is_precision else 0)
