"""Runs inside vLLM's workers, whose Python may not have Espalier. So it imports nothing of ours."""

from typing import Any


class Extension:
    model_runner: Any

    def skipped_lora_layers(self) -> list[str]:
        """vLLM checks only the last part of each name, and passes over those that match no layer."""
        manager = self.model_runner.lora_manager._adapter_manager
        adapted = {name for adapter in manager.list_adapters().values() for name in adapter.loras}
        return sorted(adapted - manager.modules.keys())
