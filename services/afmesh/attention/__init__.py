"""The attention worker: scheduler, KV cache, attention, gating and sampling."""
