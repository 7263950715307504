"""Import transformers' model code without the parts that no text model needs."""

import sys

# Where these are installed it imports them, for object detection and assisted decoding. That takes a second or two.
_UNNEEDED = ("scipy", "sklearn")


def import_transformers() -> None:
    is_first = "transformers" not in sys.modules  # it remembers which packages it has found
    hidden = [name for name in _UNNEEDED if is_first and name not in sys.modules]
    sys.modules.update(dict.fromkeys(hidden))  # type: ignore[arg-type]  # None makes a package look absent
    try:
        import transformers

        _ = transformers.GenerationMixin, transformers.PreTrainedModel  # it imports them at first use
    finally:
        for name in hidden:
            del sys.modules[name]
    transformers.logging.set_verbosity_error()
