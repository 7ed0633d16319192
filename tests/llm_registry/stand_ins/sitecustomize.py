"""Puts our stand-in builders where Ray's are, in every process of the test's Ray head."""

import importlib
import sys
import types


def _builder(name):
    if not name.startswith("build_"):
        raise AttributeError(name)
    return getattr(importlib.import_module("llm_builders"), name)


sys.modules["ray.serve.llm"] = types.ModuleType("ray.serve.llm")
sys.modules["ray.serve.llm"].__getattr__ = _builder
