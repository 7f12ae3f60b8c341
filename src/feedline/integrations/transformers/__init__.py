"""Hugging Face's `Trainer` on feedline's loader, and packed rows as model inputs. See docs/frameworks.md."""

from feedline.integrations.transformers.packed import format_packed_batch
from feedline.integrations.transformers.trainer import Trainer, TrainerMixin

__all__ = ["Trainer", "TrainerMixin", "format_packed_batch"]
