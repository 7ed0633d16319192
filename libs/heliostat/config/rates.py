"""The policy's `rates` block, which changes the rate card."""

import re
from typing import Annotated

from pydantic import ConfigDict, Field

from heliostat.config.fields import MAX_RESOURCES, ConfigSection, Name, Price
from heliostat.config.kuberay import tpu
from heliostat.config.parsing.document import Document, did_you_mean
from heliostat.model.accelerators import has_words, model_in
from heliostat.model.prices import accelerators_of
from heliostat.model.rate_card import PER_ACCELERATOR, SPOT_DISCOUNT, UNKNOWN, Rates
from heliostat.model.spec import ClusterSpec


class RatesEntry(ConfigSection):
    model_config = ConfigDict(extra="forbid")

    cpu: Price | None = None
    memory_gib: Price | None = None
    accelerators: dict[Name, Price] = Field(default_factory=dict, max_length=MAX_RESOURCES)
    spot_discount: Annotated[Price, Field(lt=1)] = SPOT_DISCOUNT
    multiplier: Annotated[Price, Field(gt=0)] = 1.0

    def rates(self, part: Document) -> Rates:
        keys: dict[str, str] = {}
        for key in self.accelerators:
            if (other := keys.setdefault(_model(key), key)) != key:
                raise part.error(f"{other!r} names the same model", "accelerators", key)
        accelerators = {model: self.accelerators[key] for model, key in keys.items()}
        # A value that is written wins over a hub's, even if it is the default.
        written = self.model_dump(exclude_unset=True)
        return Rates(**{**written, "accelerators": accelerators})

    def misspelt(self, part: Document, spec: ClusterSpec) -> list[str]:
        """One block serves many clusters, so a model that this cluster lacks is no mistake."""
        in_use = {model for x in spec.node_types.values() for model in accelerators_of(x).models}
        known = {name.upper(): name for name in PER_ACCELERATOR}
        return [
            f"{part.place('accelerators', key)} is not a known accelerator{hint}"
            for key in self.accelerators
            if _model(key) != UNKNOWN and not model_in(_model(key))
            if not any(has_words(each, key) for each in in_use)
            # A word with no digit, such as `default`, is no model that we have yet to hear of.
            if (hint := did_you_mean(key.upper(), known, cutoff=0.75)) or key.isalpha()
        ]


def _model(key: str) -> str:
    """`l4` and `nvidia-l4` both mean `L4`."""
    if key.lower() == UNKNOWN:
        return UNKNOWN
    if model_in(key) == "A100" and re.search(r"\b40(gb?)?\b", key.lower()):
        return "A100-40G"
    return tpu.model_of(key) or model_in(key.lower().replace("v5e", "v5litepod")) or key
