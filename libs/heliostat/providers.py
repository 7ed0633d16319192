"""The provider types, and what the core has to know about each. The core knows none by name."""

from heliostat.model.spec import ClusterSpec, ProviderTraits

READ_ONLY_PROVIDER = "read-only"
PROCESS_PROVIDER = "process"
KUBERAY_PROVIDER = "kuberay"
VERTEX_PROVIDER = "vertex"
PLUGIN_PROVIDERS = ("aws", "gcp", "azure", "vsphere", "aliyun", "spark", "local", "external")
"""Those that Ray's own `NodeProvider` plugins serve."""

_TRAITS = {
    READ_ONLY_PROVIDER: ProviderTraits(read_only=True),
    KUBERAY_PROVIDER: ProviderTraits(
        "KubeRay", removes_through_group=True, removes_without_group=True, readable_in_shadow=True
    ),
    VERTEX_PROVIDER: ProviderTraits("Vertex AI", removes_through_group=True, removes_by_count=True),
    **dict.fromkeys(PLUGIN_PROVIDERS, ProviderTraits(has_own_addresses=True)),
}


def traits_of(provider_type: str) -> ProviderTraits:
    return _TRAITS.get(provider_type, ProviderTraits())


def empty_spec(name: str, provider_type: str, namespace: str = "") -> ClusterSpec:
    return ClusterSpec(name, provider_type, traits=traits_of(provider_type), namespace=namespace)
