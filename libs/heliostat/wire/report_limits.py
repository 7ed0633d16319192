"""How large the parts of a report to a hub can be. Senders keep to this, and the hub checks it."""

MAX_STATUS_BYTES = 64 * 2**10
MAX_SAVINGS_BYTES = 64 * 2**10
MAX_MODELS_BYTES = 256 * 2**10
MAX_EXPLANATIONS_BYTES = 128 * 2**10
MAX_REPORT_STEPS = 100
