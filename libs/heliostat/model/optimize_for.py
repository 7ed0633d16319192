"""What each value of the policy's `optimize_for` stands for."""

from collections.abc import Mapping
from typing import Literal, NamedTuple

OptimizeFor = Literal["cost", "balanced", "speed"]
DEFAULT: OptimizeFor = "balanced"


class TradeOff(NamedTuple):
    wait_worth: float
    """How many seconds of a node are worth paying to spare its work one second of waiting."""
    most_wait_worth: float
    """What that can rise to on a node type whose bill is large beside its waiting."""
    backlog_patience: float
    """For how many boot times short tasks may queue before nodes are bought for all of them."""
    gang_deadline_s: float
    """How long idle nodes are held for a placement group whose other nodes cannot be had."""


TRADE_OFFS: Mapping[OptimizeFor, TradeOff] = {
    "cost": TradeOff(0.6, 2.0, 1.0, 300.0),
    "balanced": TradeOff(5.0, 8.0, 0.15, 900.0),
    "speed": TradeOff(11.0, 20.0, 0.0, 1800.0),
}
